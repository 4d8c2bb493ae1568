"""A real autoscaler with Ray's fake provider, whose nodes are processes on loopback and whose GPUs are only counted."""

import json
import os
import subprocess
import sys

import pytest

from tests.cluster import PATIENCE, Cluster

pytestmark = pytest.mark.cluster

DRIVER = """
import json, pathlib, sys, time, ray
from raytune_ft.core.errors import InputError
from raytune_ft.launch.capacity import find_room
from raytune_ft.launch.runtime import Runtime
from raytune_ft.config.job import Resources

with Runtime(pathlib.Path("log")) as runtime:
    runtime.connect()
    for asked in json.loads(sys.argv[1]):
        said = []
        if asked.pop("busy", False):
            ray.util.placement_group([{"GPU": 1}]).wait(60)
            while ray.available_resources().get("GPU", 0) > 1:
                time.sleep(0.1)
        try:
            found = find_room(Resources(**asked), is_private=False, on_wait=said.append)
            outcome = [found.device, found.cpus, found.gpus]
        except InputError as error:
            outcome = str(error)
        print("found", json.dumps([outcome, said]))
"""


def answers(folder, node_types, *asked):
    with Cluster(node_types=node_types) as cluster:
        environment = os.environ | cluster.driver_env | {"HOME": str(cluster.head.folder / "home")}
        command = [sys.executable, "-c", DRIVER, json.dumps(asked)]
        ended = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=PATIENCE)
        assert ended.returncode == 0, (
            ended.stderr + (cluster.head.folder / "session_latest/logs/monitor.log").read_text()
        )
    return [json.loads(line.removeprefix("found ")) for line in ended.stdout.splitlines() if line.startswith("found ")]


def test_gpus_that_are_not_started_yet_are_waited_for_and_too_many_are_refused(tmp_path):
    types = {
        "cpu": {"resources": {"CPU": 4}, "max_workers": 4},
        "gpu": {"resources": {"CPU": 2, "GPU": 1}, "max_workers": 2},
    }
    too_large, too_many, both, busy = answers(
        tmp_path, types, {"device": "cpu", "cpus": 5}, {"workers": 3}, {"workers": 2}, {"workers": 2, "busy": True}
    )
    assert too_large == [
        "resources asks for 1 worker(s) with 5 CPU(s) each, but the cluster has 0 CPU(s), "
        "and its autoscaler can't add enough",
        [],
    ]
    assert too_many[0].startswith("resources asks for 3 GPU(s)")  # though three would fit on CPUs
    assert both[0] == busy[0] == ["cuda", 2, 1]
    assert both[1][0] == "Waiting for the autoscaler to start nodes for 2 worker(s) with 1 CPU(s) and 1 GPU(s) each"
    assert busy[1][0].startswith("Other jobs are using the cluster")


def test_a_cluster_that_can_have_no_gpu_trains_on_its_cpus(tmp_path):
    [(found, _)] = answers(tmp_path, {"cpu": {"resources": {"CPU": 3}, "max_workers": 1}}, {})
    assert found == ["cpu", 3, 0]

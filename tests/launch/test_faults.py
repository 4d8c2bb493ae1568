"""Runs on a real cluster of several nodes that share no folder, with results on a real S3 server, and their faults."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from raytune_ft.config.job import load_job
from raytune_ft.core.errors import InputError, Interrupted
from raytune_ft.core.files import read_rows
from raytune_ft.pipeline.status import run_status
from raytune_ft.pipeline.store import RunStore
from raytune_ft.storage.remote import Remote
from tests.cluster import PATIENCE, Cluster
from tests.command import Command
from tests.jobs import run_here, run_on_nodes, sums, write_job, write_rows
from tests.s3 import SECRET, s3_server

pytestmark = pytest.mark.cluster

# The test holds training back through a folder of its own, which is no part of the job.
REWARD = """
import os, pathlib, time
from letters import KINDS

def letters(completion_ids, trainer_state, **_):
    while pathlib.Path(os.environ.get("HOLDS", ""), f"hold-{trainer_state.global_step}").exists():
        time.sleep(0.05)
    return [sum(ids) % KINDS for ids in completion_ids]
"""
GRPO = {"max_steps": 6, "batch_size": 4, "num_generations": 2, "max_completion_length": 6, "learning_rate": 1e-2}


def own_mount(folder, size="1m"):
    """The start of a command that finds a small, empty disk in the folder's place."""
    script = f'mount -t tmpfs -o size={size} none "$0" && exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, str(folder)]


def require_mounts(folder):
    if not shutil.which("unshare") or subprocess.run([*own_mount(folder), "true"], capture_output=True).returncode:
        pytest.skip("needs unshare, and leave to mount a tmpfs")


@pytest.fixture(scope="module")
def new_bucket():
    with s3_server() as new_bucket:
        yield new_bucket


@pytest.fixture(scope="module")
def holds(tmp_path_factory):
    return tmp_path_factory.mktemp("holds")


@pytest.fixture(scope="module")
def head(new_bucket, holds):
    with Cluster(jobs=True, env={"HOLDS": str(holds), "OMP_NUM_THREADS": "1"}) as cluster:
        yield cluster


@pytest.fixture
def cluster(head, holds):
    """A head without CPUs. Each test adds its own nodes."""
    yield head
    for node in head.workers:
        node.kill()
    for hold in holds.iterdir():
        hold.unlink()


@pytest.fixture
def project(tmp_path, tiny_llama):
    """Its job files go in jobs/, and name the rest by relative paths."""
    shutil.copytree(tiny_llama, (project := tmp_path / "project") / "tiny")
    (project / "jobs").mkdir()
    write_rows(project / "rows.jsonl", sums(8))
    (project / "mine.py").write_text(REWARD)
    (project / "letters.py").write_text("KINDS = 97\n")
    return project


def tune(**settings):
    rewards = {"letters": "../mine.py:letters"}
    stage = {"kind": "grpo", "data": "../rows.jsonl", "rewards": rewards, "audit": False}
    return stage | {"train": GRPO | {"save_steps": 2}} | settings


@contextmanager
def submitted(cluster, project, *arguments, **variables):
    """Ray's own `ray job submit`. Its output is in project.parent / "output"."""
    command = [
        *(sys.executable, "-m", "ray.scripts.scripts", "job", "submit", f"--address={cluster.jobs_url}"),
        *("--working-dir", ".", "--runtime-env-json", json.dumps({"env_vars": variables})),
        *("--", "python", "-m", "raytune_ft", *arguments),
    ]
    (home := project.parent / "home").mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    with (project.parent / "output").open("w") as output:
        client = subprocess.Popen(
            command,
            cwd=project,
            env=environment | cluster.client_env | {"HOME": str(home)},
            stdout=output,
            stderr=output,
        )
    client.output = (project.parent / "output").read_text
    try:
        yield client
    finally:
        client.kill()


def wait_until(holds, process=None):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert process is None or process.poll() is None, (getattr(process, "output", None) or process.stderr.read)()
        assert time.monotonic() < deadline
        time.sleep(1.5)


def stage_at(remote, name="tune"):
    return run_status(RunStore.open(remote.uri))["stages"][name] if remote.entry("run.json") else {}


def rows_at(remote, stage):
    return [json.loads(line) for line in remote.read(stage["log"].removeprefix(f"{remote}/")).splitlines()]


def assert_alike(rows, unbroken):
    assert all(row["grad_norm"] for row in unbroken)
    for name in ("step", "loss", "reward", "grad_norm"):
        assert [row[name] for row in rows] == pytest.approx([row[name] for row in unbroken], rel=1e-4, abs=1e-5)


def test_a_submitted_run_outlives_a_lost_node_a_killed_driver_and_a_damaged_checkpoint(
    cluster, project, new_bucket, holds, tmp_path
):
    warmup = {"kind": "sft", "data": "../rows.jsonl", "train": {"max_steps": 2}}
    stages = {"warmup": warmup, "tune": tune(data={"env": "rover", "episodes": 3, "per_episode": 2})}
    job = write_job(project / "jobs", "../tiny", stages, resources={"simulators": 2, "scorers": 2})
    unbroken = read_rows(run_here(job, out=tmp_path / "here")["tune"].metrics)
    remote = Remote(f"{new_bucket()}/runs/test")
    with pytest.raises(Interrupted):  # begun on a machine with other paths
        run_on_nodes(job, out=remote.uri, stop_requested=lambda task: task.name == "tune")
    command = ("run", "jobs/job.yaml", "--out", remote.uri)
    (holds / "hold-3").touch()
    (holds / "hold-5").touch()

    lost = cluster.add_node()
    with submitted(cluster, project, *command) as client:
        wait_until(lambda: lost.runs("RayTrainWorker"), client)
        wait_until(lambda: stage_at(remote)["steps"] == 3, client)
        assert stage_at(remote)["state"] == "running"
        with (
            pytest.raises(InputError, match="another run is using"),
            RunStore.for_job(load_job(job), remote.uri).locked(),
        ):
            pass
        assert lost.runs("RayTrainWorker") and lost.runs("PoolActor")
        lost.kill()
        (holds / "hold-3").unlink()
        spare = cluster.add_node()
        wait_until(lambda: spare.runs("RayTrainWorker"), client)
        wait_until(lambda: stage_at(remote)["steps"] == 5, client)
        assert stage_at(remote)["resumed_from"] == 2
        [driver] = [each for each in cluster.head.runs("-m raytune_ft run") if "python" in each.cmdline()[0]]
        driver.kill()
        wait_until(lambda: not spare.runs("RayTrainWorker") and not spare.runs("PoolActor"))
        assert client.wait(PATIENCE) == 1
        assert "warmup: already done" in client.output()
        assert "tune: lost a worker (1 so far)" in client.output()

    (holds / "hold-5").unlink()
    checkpoints = stage_at(remote)["folder"].removeprefix(f"{remote}/") + "/checkpoints"
    remote.write(f"{checkpoints}/checkpoint-4/adapter_model.safetensors", b"damaged")
    (project / "notes.txt").write_text("so that Ray unpacks the job at a new path")
    with submitted(cluster, project, *command) as client:
        wait_until(lambda: spare.runs("RayTrainWorker"), client)
        wait_until(lambda: "the checkpoint of step 4 is damaged" in client.output(), client)
        assert client.wait(PATIENCE) == 0, client.output()
        assert "warmup: already done" in client.output()

    assert_alike(rows_at(remote, stage_at(remote)), unbroken)
    assert {"report.html", "run.log"} <= (stored := remote.files(".")).keys()
    assert not any(SECRET.encode() in remote.read(name) for name in stored)
    assert not remote.files("leases")


def test_a_submitted_sweep_runs_its_trials_on_other_nodes(cluster, project, new_bucket):
    stage = {"kind": "sft", "data": "../rows.jsonl", "validation": 0.5, "train": {"max_steps": 4, "batch_size": 2}}
    sweep = {"metric": "eval.loss", "trials": 1, "space": {"stages.tune.train.learning_rate": {"grid": [1e-2]}}}
    write_job(project / "jobs", "../tiny", {"tune": stage}, sweep=sweep)
    node = cluster.add_node()
    remote = Remote(f"{(bucket := new_bucket())}/test")
    with submitted(cluster, project, "sweep", "jobs/job.yaml", RAYTUNE_FT_STORAGE=bucket) as client:
        wait_until(lambda: remote.entry("sweep.json"), client)
        wait_until(lambda: node.runs("RayTrainWorker"), client)
        assert client.wait(PATIENCE) == 0, client.output()

    status = Command(project.parent, "status", remote.uri, "--json").json()
    best = status["sweep"]["best"]
    assert (best["state"], best["steps"], best["rungs"].keys()) == ("done", 4, {"1"})
    assert best["folder"].startswith(f"{remote}/stages/")
    assert status["stages"]["tune"]["model"] == f"{best['folder']}/model"
    assert {"best.yaml", "trials.csv", "report.html"} <= set(remote.children("."))


def test_two_nodes_that_see_nothing_of_the_drivers_disk_resume_together_and_obey_sighup(
    cluster, project, new_bucket, holds
):
    require_mounts(project)
    job = write_job(project / "jobs", "../tiny", {"tune": tune()}, resources={"workers": 2, "scorers": 2})
    nodes = [cluster.add_node(prefix=own_mount(project), wait=False) for _ in range(2)]
    for node in nodes:
        node.wait_until_up()
    refused = Command(project.parent, "run", job, "--out", project / "run", **cluster.driver_env).finish(2)
    assert "on the driver's own disk: node node-" in refused.err and "and 1 more can't see it" in refused.err

    remote = Remote(f"{new_bucket()}/run")
    (holds / "hold-3").touch()
    with Command(project.parent, "run", job, "--out", remote.uri, **cluster.driver_env) as command:
        wait_until(lambda: remote.children("inputs"), command.process)
        wait_until(lambda: stage_at(remote)["steps"] == 3, command.process)
        first = rows_at(remote, stage_at(remote))
        nodes[1].runs("RayTrainWorker")[0].kill()
        wait_until(lambda: stage_at(remote).get("resumed_from") == 2, command.process)
        (holds / "hold-4").touch()
        (holds / "hold-3").unlink()
        wait_until(lambda: stage_at(remote)["steps"] == 4, command.process)
        command.process.send_signal(signal.SIGHUP)
        wait_until(lambda: b"asked stage tune to stop" in remote.read("run.log"), command.process)
        (holds / "hold-4").unlink()
        command.finish(143)

    stage = stage_at(remote)
    rows = rows_at(remote, stage)
    assert (stage["state"], [row["step"] for row in rows]) == ("interrupted", [1, 2, 3, 4, 5])
    assert rows[2]["step_time"] != first[2]["step_time"]  # it was made again, from both ranks' random states
    assert_alike(rows[:3], first)
    checkpoint = stage["folder"].removeprefix(f"{remote}/") + "/checkpoints/checkpoint-5"
    listed = json.loads(remote.read(f"{checkpoint}/manifest.json"))["files"].keys()
    assert {"rng_state_0.pth", "rng_state_1.pth"} <= listed == remote.files(checkpoint).keys() - {"manifest.json"}
    assert {Path(name).name for name in remote.files("inputs")} >= {"rows.jsonl", "model.safetensors"}


def test_a_slow_rank_is_waited_for_and_a_draining_node_is_left_after_a_checkpoint(cluster, project, holds, tmp_path):
    stage = tune(train=GRPO | {"max_steps": 4, "save_steps": 100, "ddp_timeout": (timeout := 15)})
    job = write_job(project / "jobs", "../tiny", {"tune": stage}, resources={"workers": 2, "max_failures": 0})
    spot = cluster.add_node(env={"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "600"})
    cluster.add_node()
    (holds / "hold-2").touch()  # rank 0 then waits for the reward, and rank 1 for rank 0
    with Command(tmp_path, "run", job, "--out", tmp_path / "run", **cluster.driver_env) as command:
        command.wait_until(lambda status: status["stages"]["tune"]["steps"] == 2)
        spot.process.terminate()  # as Kubernetes gives notice
        time.sleep(timeout + 2)
        command.wait_until(lambda _: "node is being drained" in (tmp_path / "run/run.log").read_text())
        (holds / "hold-2").unlink()
        wait_until(lambda: not spot.runs("RayTrainWorker"), command.process)
        spot.kill()
        cluster.add_node()
        command.finish()

    stage = run_status(RunStore(tmp_path / "run"))["stages"]["tune"]
    assert "resuming from step 3" in (tmp_path / "run/run.log").read_text()
    assert [row["step"] for row in read_rows(Path(stage["log"]))] == [1, 2, 3, 4]
    assert "node is being taken away" in command.err and "lost a worker" not in command.err


def test_a_full_disk_is_a_clear_error_and_costs_no_earlier_checkpoint(project, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    require_mounts(disk)
    job = write_job(project / "jobs", "../tiny", {"tune": tune()}, resources={"scorers": 1})
    unbroken = read_rows(run_here(job, out=tmp_path / "here")["tune"].metrics)
    (tmp_path / "hold-3").touch()
    mount = subprocess.Popen([*own_mount(disk, "8m"), "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with mount:
        mount.stdin.write(b"\n")
        mount.stdin.flush()
        mount.stdout.readline()
        enter = ["nsenter", f"--target={mount.pid}", "--user", "--mount", "--preserve-credentials", f"--wd={tmp_path}"]
        seen = Path(f"/proc/{mount.pid}/root{disk}")
        with Command(tmp_path, "run", job, "--out", disk / "run", prefix=enter, HOLDS=str(tmp_path)) as command:
            command.wait_until(lambda status: status["stages"]["tune"]["steps"] == 3, run=seen / "run")
            with pytest.raises(OSError, match="No space left"):
                (seen / "filler").write_bytes(bytes(8 << 20))
            (tmp_path / "hold-3").unlink()
            assert "stage tune failed: the disk is full" in command.finish(1).err
        shutil.copytree(seen / "run", tmp_path / "roomier")

    folder = run_here(job, out=tmp_path / "roomier")["tune"]
    assert folder.progress()["resumed_from"] == 2
    assert_alike(read_rows(folder.metrics), unbroken)

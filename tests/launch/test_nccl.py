"""Where NCCL may listen, and when gloo joins it. Nothing is started."""

import os
from types import SimpleNamespace

import pytest

from raytune_ft.config.job import load_job
from raytune_ft.launch.runtime import Runtime
from tests.algorithms.recipes import job_of

SERVER = {"use_vllm": True, "vllm_mode": "server"}


@pytest.mark.parametrize(
    ("train", "interface"),
    [
        ({}, "lo"),
        ({"use_vllm": True}, "lo"),
        (SERVER, "lo"),
        (SERVER | {"vllm_server_host": "0.0.0.0"}, "lo"),
        (SERVER | {"vllm_server_base_url": "http://127.0.0.1:8000"}, "lo"),
        (SERVER | {"vllm_server_host": "sampler.invalid"}, "eth7"),
        (SERVER | {"vllm_server_base_url": "http://sampler.invalid:8000"}, "eth7"),
    ],
)
def test_nccl_leaves_loopback_only_for_a_vllm_server_elsewhere(tmp_path, monkeypatch, train, interface):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "eth7")
    monkeypatch.setattr(Runtime, "_start_host", lambda self: None)
    job = load_job(job_of(tmp_path, "a/b", "distill", train=train, teacher="a/c"))
    with Runtime(tmp_path / "log", jobs=[job]):
        assert os.environ["NCCL_SOCKET_IFNAME"].startswith(interface)
        assert os.environ["GLOO_SOCKET_IFNAME"].startswith("lo")


@pytest.mark.parametrize(
    ("train", "backend"),
    [({}, None), ({"fsdp": True}, "cuda:nccl,cpu:gloo"), ({"fsdp": True, "ddp_backend": "gloo"}, "gloo")],
)
def test_fsdp_on_gpus_has_gloo_for_what_it_offloads(train, backend):
    pytest.importorskip("ray")
    from raytune_ft.launch.rendezvous import torch_config
    from raytune_ft.launch.worker_group import ProcessGroup

    group = ProcessGroup.of(SimpleNamespace(settings={"train": train}, task=SimpleNamespace(workers=2)))
    assert torch_config(group.backend, group.timeout, shards_on_gpus=group.shards).backend == backend

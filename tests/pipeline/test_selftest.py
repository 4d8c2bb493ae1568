"""`selftest`: that it finds what is broken, and that our code for each device passes it."""

import json
import sys

import pytest
import torch
import typer

from raytune_ft.cli.selftest import selftest
from raytune_ft.core.errors import InputError, RunError
from raytune_ft.models.devices import Device
from raytune_ft.pipeline.selftest import suite
from raytune_ft.pipeline.selftest.checks import CHECKS
from raytune_ft.pipeline.selftest.runs import Runs, Size
from raytune_ft.speed import checks as start_up
from raytune_ft.speed import projections
from raytune_ft.speed.sampling.forward import TreeModel
from tests.devices import as_cuda, as_mps


@pytest.fixture
def check(tmp_path):
    return lambda name, device="cpu": CHECKS[name](Runs(tmp_path, Device(device), Size()))


@pytest.fixture
def only(monkeypatch):
    return lambda *names: monkeypatch.setattr(suite, "CHECKS", {name: CHECKS[name] for name in names})


@pytest.fixture
def wrong_gradients(monkeypatch):
    """Those of the fused layers are 2% too large."""
    right = projections._gradients
    monkeypatch.setattr(projections, "_gradients", lambda *args: [g if g is None else g * 1.02 for g in right(*args)])


@pytest.mark.parametrize("name", [name for name in CHECKS if name not in ("fast path, sft", "fast path, dpo")])
def test_the_code_for_a_gpu(check, name):
    with as_cuda():
        assert check(name, "cuda")


@pytest.mark.parametrize("name", ["16 bits", "sampler", "grpo"])
def test_the_code_for_a_gpu_without_bf16(check, name):
    with as_cuda(torch.float16):
        assert "bf16" not in check(name, "cuda")


@pytest.mark.parametrize("name", ["mcq", "grpo"])
def test_the_code_for_mps(check, name):
    with as_mps():
        assert check(name, "mps")


@pytest.mark.skipif(Device.best().kind == "cpu", reason="needs a GPU")
def test_this_machines_gpu():
    assert [found for found in suite.run_checks(Device.best(), print) if found["ok"] is False] == []


def test_a_part_that_falls_back_fails_and_the_rest_go_on(wrong_gradients, only, capfd, monkeypatch):
    for name in ["ray", *(name for name in sys.modules if name.startswith(("ray.", "raytune_ft.launch")))]:
        monkeypatch.setitem(sys.modules, name, None)
    only("fast path, sft", "sampler")
    with pytest.raises(typer.Exit) as stop:
        selftest("CPU", as_json=True)
    found = json.loads(capfd.readouterr().out)
    assert (stop.value.exit_code, found["device"]) == (1, "cpu")
    assert [(each["name"], each["ok"]) for each in found["checks"]] == [("fast path, sft", False), ("sampler", True)]
    assert "the fused layers failed their check" in found["checks"][0]["detail"]


def test_wrong_gradients_are_found_where_the_start_up_check_misses_them(wrong_gradients, check, monkeypatch):
    monkeypatch.setattr(start_up, "disagreement", lambda *_: None)
    with pytest.raises(RunError, match=r"against the plain path, .* the limits are"):
        check("fast path, sft")


def test_wrong_answers_are_found_where_the_start_up_check_misses_them(check, monkeypatch):
    right = TreeModel.run
    monkeypatch.setattr(start_up, "disagreement", lambda *_: None)
    monkeypatch.setattr(TreeModel, "run", lambda *args: right(*args).roll(1, -1))
    with pytest.raises(RunError, match="not those of `generate`"):
        check("sampler")


def test_a_resume_that_forgets_the_random_state_is_found(check, monkeypatch):
    monkeypatch.setattr("transformers.Trainer._load_rng_state", lambda *_: None)
    with pytest.raises(RunError, match="differ from an unbroken run's"):
        check("resume")


def test_what_does_not_apply_is_skipped_and_not_passed(only, capfd):
    only("16 bits", "8-bit optimizer")
    with as_mps():
        selftest("mps")
    printed = capfd.readouterr().out
    assert "MPS trains in float32" in printed
    assert "0 passed, 0 failed, 2 skipped" in printed


def test_the_benchmark_prints_a_block_to_paste(only, capfd, monkeypatch, tmp_path):
    only()
    monkeypatch.setitem(suite._BENCH_SIZES, "cpu", Size(hidden=32, layers=1, vocabulary=8192, batch=2))
    monkeypatch.setattr(suite, "_TIMED_STEPS", 1)
    monkeypatch.setattr(suite, "_WARM_UP_STEPS", 0)
    selftest("cpu", bench=True)
    block = capfd.readouterr().out.split("```")[1]
    assert [line.split()[0] for line in block.splitlines() if line.endswith("×")] == ["sft", "dpo", "grpo"]
    assert f"torch {torch.__version__.partition('+')[0]}" in block


def test_a_device_that_is_not_there_is_refused(monkeypatch):
    monkeypatch.setattr(Device, "best", lambda: Device("cpu"))
    with pytest.raises(InputError, match="torch finds no cuda"):
        selftest("cuda")
    with pytest.raises(InputError, match="unknown device 'gpu'"):
        selftest("gpu")

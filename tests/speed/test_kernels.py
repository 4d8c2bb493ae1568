import time

import pytest
import torch

from raytune_ft.speed import kernels
from raytune_ft.stage.folder import StageFolder
from raytune_ft.training.checkpoints import matmul_kernels
from tests.speed.families import model_of

OTHER = dict.fromkeys(kernels.PRODUCTS, "other") | {"attention_gradient": "torch"}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Two kernels on a made-up clock. A test sets the seconds that each takes, and `calls` lists those that ran."""

    class Machine:
        seconds, calls, now = {"torch": 1.0, "other": 0.5}, [], 0.0

    def kernel(name):
        def run(x, weight):
            Machine.calls.append(name)
            Machine.now += Machine.seconds[name]

        return run

    monkeypatch.setenv("RAYTUNE_FT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(kernels, "KERNELS", {name: kernel(name) for name in Machine.seconds})
    monkeypatch.setattr(kernels, "_in_use", {})
    monkeypatch.setattr(kernels, "_WIDTH", 8)
    monkeypatch.setattr(time, "thread_time", lambda: Machine.now)
    return Machine


@pytest.fixture(scope="module")
def wide_model():
    return model_of("llama", hidden_size=256, num_hidden_layers=1)


@pytest.mark.parametrize(("seconds", "expected"), [(0.5, OTHER), (0.95, kernels.DEFAULT), (2.0, kernels.DEFAULT)])
def test_a_clearly_quicker_kernel_is_chosen_and_measured_once(machine, wide_model, seconds, expected):
    machine.seconds["other"] = seconds
    state = torch.get_rng_state()
    assert kernels.best_for(wide_model) == expected
    assert torch.equal(torch.get_rng_state(), state)
    machine.calls.clear()
    assert kernels.best_for(wide_model) == expected
    assert not machine.calls


def test_a_kernel_is_not_judged_by_its_first_calls(machine, wide_model, monkeypatch):
    def cold_at_first(x, weight):
        machine.now += 5.0 if machine.calls.count("torch") <= 5 else 0.5

    monkeypatch.setitem(kernels.KERNELS, "other", cold_at_first)
    assert kernels.best_for(wide_model) == OTHER


@pytest.mark.parametrize(("seconds", "expected"), [(2.0, torch.float32), (0.5, torch.bfloat16)])
def test_16_bit_attention_takes_its_gradient_in_float32_where_that_is_quicker(
    machine, wide_model, monkeypatch, seconds, expected
):
    def backward(gradient, *_):
        machine.now += seconds if gradient.dtype == torch.bfloat16 else 1.0

    monkeypatch.setattr(kernels, "FLASH_BACKWARD", backward)
    kernels.use(kernels.best_for(wide_model))
    assert kernels.attention_gradient_dtype(torch.ones(1).bfloat16()) == expected
    assert kernels.attention_gradient_dtype(torch.ones(1).double()) == torch.float64


def test_a_damaged_cache_is_measured_again(machine, wide_model, tmp_path):
    kernels.best_for(wide_model)
    [file] = (tmp_path / "cache").rglob("*.json")
    file.write_text("{")
    assert kernels.best_for(wide_model) == OTHER


def test_a_tiny_model_measures_nothing(machine):
    assert kernels.best_for(model_of("llama")) == kernels.DEFAULT
    assert not machine.calls


def test_the_choice_serves_only_float32_and_only_kernels_that_exist(machine):
    kernels.use({"few_rows": "other", "forward": "of another build"})
    kernels.product(torch.ones(2, 4), torch.ones(3, 4))
    kernels.product(torch.ones(64, 4), torch.ones(3, 4))
    assert kernels.product(torch.ones(2, 4).double(), torch.ones(3, 4).double()).sum() == 24
    assert machine.calls == ["other", "torch"]


def test_a_resumed_stage_keeps_its_kernels_on_another_machine(machine, wide_model, tmp_path, monkeypatch):
    folder = StageFolder(tmp_path / "stage")
    assert matmul_kernels(folder, wide_model, resumes=True) == kernels.DEFAULT  # an earlier release began it
    assert matmul_kernels(folder, wide_model, resumes=False) == OTHER
    monkeypatch.setenv("RAYTUNE_FT_CACHE", str(tmp_path / "another"))
    machine.seconds["other"] = 2.0
    assert matmul_kernels(folder, wide_model, resumes=True) == OTHER
    assert matmul_kernels(folder, wide_model, resumes=False) == kernels.DEFAULT

"""What training takes from a GPU: kernel launches and waits, which bound a small model's step, and memory left over."""

import gc
import weakref
from unittest import mock

import pytest
from transformers import Trainer

from raytune_ft.models import kept_base, loading
from raytune_ft.models.devices import Device
from raytune_ft.pipeline.selftest.runs import Runs, Size
from tests.devices import Operators, as_cuda, as_mps


def counted(folder, kind, layers):
    """The operators and the syncs of the second step's forward and backward pass."""
    steps, training_step = [], Trainer.training_step

    def counting(*arguments, **options):
        with Operators() as seen:
            steps.append(seen)
            return training_step(*arguments, **options)

    with as_cuda(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "training_step", counting)
        runs = Runs(folder / str(layers), Device("cuda"), Size(hidden=32, layers=layers))
        runs.folder.mkdir()
        runs.run(runs.job(kind, {"save_strategy": "no"}))
    return steps[-1].counts.total(), steps[-1].syncs


# About a tenth above what they take, with activation checkpointing. TRL's own logging is half of the syncs.
@pytest.mark.parametrize(("kind", "for_a_layer", "beside", "syncs"), [("sft", 290, 190, 14), ("dpo", 360, 360, 35)])
def test_a_step_keeps_to_its_budget(tmp_path, kind, for_a_layer, beside, syncs):
    (one, waits), (two, waits_of_two) = (counted(tmp_path, kind, layers) for layers in (1, 2))
    assert 0 < two - one <= for_a_layer
    assert one - (two - one) <= beside
    assert waits == waits_of_two  # no layer waits
    assert 0 < waits.total() <= syncs


@pytest.mark.parametrize(("kind", "quantize"), [("grpo", None), ("sft", "nf4")])
def test_a_warm_worker_keeps_only_the_base_and_trains_as_a_new_one(tmp_path, monkeypatch, kind, quantize):
    adapters, runs = [], Runs(tmp_path, Device("cuda"), Size(layers=1))

    def note_adapter(trainer):
        adapters.extend(weakref.ref(weight) for weight in trainer.model.parameters() if weight.requires_grad)

    monkeypatch.setattr("raytune_ft.training.fitting.shard", note_adapter)
    job = runs.job(kind, {}, model={"path": runs.model, "quantize": quantize})
    with as_cuda(), kept_base.keeping(), mock.patch.object(loading, "_load", wraps=loading._load) as load:
        first, second = ((runs.run(job).model / "adapter_model.safetensors").read_bytes() for _ in range(2))
        gc.collect()
        assert adapters
        assert not any(weight() is not None for weight in adapters)
    assert (load.call_count, first) == (1, second)


@pytest.mark.parametrize("code", ["torch.ones(2).double()", "torch.linalg.eig(torch.eye(2))"])
def test_the_stand_in_for_mps_has_its_limits(code):
    with as_mps(), pytest.raises(NotImplementedError, match="MPS has no"):
        exec(f"import torch; {code}", {"__name__": "raytune_ft.anything"})

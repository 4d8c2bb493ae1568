"""A warm worker's base model: loaded once, and never carrying anything over from the stage before."""

import gc
import weakref
from unittest import mock

import pytest

from raytune_ft.models import kept_base, loading
from raytune_ft.models.devices import Device
from raytune_ft.models.tokenizers import load_tokenizer
from raytune_ft.speed import fused, sharing
from raytune_ft.stage.model_settings import ModelSpec
from tests.jobs import logged, run_here, sums, write_job, write_rows

CPU = Device("cpu")


@pytest.fixture
def loads(monkeypatch):
    """A weak reference to each model that was read from its files."""
    seen, load = [], loading._load

    def noting(*arguments, **options):
        seen.append(weakref.ref(model := load(*arguments, **options)))
        return model

    monkeypatch.setattr(loading, "_load", noting)
    return seen


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_stages_on_a_kept_base_train_as_on_a_fresh_one(tmp_path, tiny_llama, loads, quantize):
    stage = {"kind": "sft", "data": write_rows(tmp_path / "rows.jsonl", sums(4)), "train": {"max_steps": 2}}
    job = write_job(tmp_path, {"path": tiny_llama, "quantize": quantize}, {"first": stage, "second": stage})
    with kept_base.keeping():
        warm = run_here(job, out=tmp_path / "warm")
        gc.collect()
        assert [model() for model in loads] == [None]  # read once, and nothing holds on to a finished stage's model
        assert kept_base.size() > 0
    assert kept_base.size() == 0
    cold = run_here(job, out=tmp_path / "cold")
    assert len(loads) == 3
    for name in ("loss", "grad_norm"):
        assert logged(warm["second"], name) == logged(cold["second"], name)


@pytest.mark.parametrize("part", [sharing, fused])
def test_a_kept_base_is_checked_again_only_at_another_precision(tmp_path, tiny_llama, part):
    rows, counts = write_rows(tmp_path / "rows.jsonl", sums(2)), []
    with kept_base.keeping(), mock.patch.object(part, "_self_check", wraps=part._self_check) as check:
        for number, settings in enumerate([{}, {"learning_rate": 1e-3}, {"bf16": True}]):
            stage = {"kind": "sft", "data": rows, "train": {"max_steps": 1} | settings}
            run_here(write_job(tmp_path, tiny_llama, {"only": stage}), out=tmp_path / str(number))
            counts.append(check.call_count)
    assert counts == [1, 1, 2]


def test_weights_that_a_stage_changed_are_read_again(tiny_llama, loads):
    spec = ModelSpec(path=tiny_llama)
    with kept_base.keeping():
        weight = loading.load_base(spec, CPU).model.layers[0].mlp.up_proj.weight
        original = weight.detach().clone()
        weight.data += 0.01  # as a merge does
        assert loading.load_base(spec, CPU).model.layers[0].mlp.up_proj.weight.equal(original)
    assert len(loads) == 2


def test_loading_another_model_frees_the_kept_one(tiny_llama):
    with kept_base.keeping():
        loading.load_base(ModelSpec(path=tiny_llama), CPU)
        loading.load_model(ModelSpec(path=tiny_llama), CPU, trainable=True)
        assert kept_base.size() == 0


def test_each_stage_gets_its_own_settings_of_a_tokenizer_that_was_read_once(tiny_llama):
    read = mock.Mock(side_effect=lambda: load_tokenizer(ModelSpec(path=tiny_llama)))
    with kept_base.keeping():
        first = kept_base.tokenizer("one", read)
        settings = (first.pad_token, first.padding_side, first.chat_template)
        first.pad_token, first.padding_side, first.chat_template = "a", "neither", "{{ messages }}"
        second = kept_base.tokenizer("one", read)
        assert (second.pad_token, second.padding_side, second.chat_template) == settings
        assert second.backend_tokenizer is first.backend_tokenizer
        assert read.call_count == 1
        kept_base.tokenizer("another", read)
    kept_base.tokenizer("another", read)
    assert read.call_count == 3


@pytest.mark.parametrize(
    "change", [lambda t: t.add_tokens(["<new>"]), lambda t: t("a b c", truncation=True, max_length=1)]
)
def test_a_tokenizer_whose_backend_a_stage_changed_is_read_again(tiny_llama, change):
    def read():
        return load_tokenizer(ModelSpec(path=tiny_llama))

    with kept_base.keeping():
        change(kept_base.tokenizer("one", read))
        assert kept_base.tokenizer("one", read).backend_tokenizer.to_str() == read().backend_tokenizer.to_str()

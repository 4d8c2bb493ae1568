import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from raytune_ft.core.errors import InputError, Interrupted, RunError
from raytune_ft.models import merging, weights
from raytune_ft.models.devices import Device
from raytune_ft.models.loading import load_model
from raytune_ft.models.lora import target_names
from raytune_ft.models.merging import merge_to_folder
from raytune_ft.stage.model_settings import Lora, ModelSpec
from tests.tiny import save_tiny, tiny_tokenizer

CPU = Device("cpu")
IDS = torch.arange(3, 23)[None]
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "gpt2": {},  # its layers are stored transposed
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"], "num_local_experts": 2},
    "nemotron_h": {"hybrid_override_pattern": "M*", "mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 1},
}


def logits(spec):
    with torch.no_grad():
        return load_model(spec, CPU)(IDS).logits


def adapter_on(base, folder, quantize=None, **lora):
    model = load_model(ModelSpec(path=str(base), quantize=quantize), CPU)
    settings = {"r": 4, "lora_alpha": 12, "target_modules": target_names(model, Lora())} | lora
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **settings))
    torch.manual_seed(1)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.03 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return ModelSpec(path=str(folder), quantize=quantize)


def merged(spec, tmp_path, *arguments, **options):
    merge_to_folder(spec, tmp_path / "merged", *arguments, **options)
    return ModelSpec(path=str(tmp_path / "merged"))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"), tie_word_embeddings=True)


@pytest.mark.parametrize("quantize", [None, "nf4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_merged_model_answers_like_the_adapter_and_is_never_loaded(tmp_path, monkeypatch, family, quantize):
    monkeypatch.delattr(merging, "_merge_with_peft")
    dropouts = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0} if family == "gpt2" else {}
    base = save_tiny(tmp_path / "base", family, **FAMILIES[family], **dropouts)
    adapter = adapter_on(base, tmp_path / "adapter", quantize)
    result = logits(merged(adapter, tmp_path))
    torch.testing.assert_close(result, logits(adapter), atol=1e-4, rtol=0)
    assert (result - logits(ModelSpec(path=str(base)))).abs().max() > 0.02


def test_a_base_that_was_saved_in_nf4_is_dequantised(base, tmp_path):
    load_model(ModelSpec(path=str(base), quantize="nf4"), CPU).save_pretrained(tmp_path / "nf4")
    adapter = adapter_on(tmp_path / "nf4", tmp_path / "adapter")
    result = merged(adapter, tmp_path)
    assert "quantization_config" not in json.loads((result.folder / "config.json").read_text())
    torch.testing.assert_close(
        logits(result), logits(adapter.model_copy(update={"quantize": "nf4"})), atol=1e-4, rtol=0
    )


def test_a_qlora_adapter_can_go_on_the_original_weights(base, tmp_path):
    adapter = adapter_on(base, tmp_path / "adapter", "nf4")
    on_original = logits(adapter.model_copy(update={"quantize": None}))
    torch.testing.assert_close(logits(merged(adapter, tmp_path, qlora_base="original")), on_original, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("lora", "still_tied"),
    [
        ({"use_rslora": True}, True),
        ({"use_dora": True}, True),
        ({"alpha_pattern": {"q_proj": 100}}, True),
        ({"target_modules": ["q_proj", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"modules_to_save": ["lm_head"]}, False),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_other_kinds_of_lora_are_merged_too(base, tmp_path, lora, still_tied):
    adapter = adapter_on(base, tmp_path / "adapter", **lora)
    result = merged(adapter, tmp_path)
    torch.testing.assert_close(logits(result), logits(adapter), atol=1e-4, rtol=0)
    assert json.loads((result.folder / "config.json").read_text())["tie_word_embeddings"] is still_tied


def test_a_whole_model_is_saved_in_16_bits_with_all_that_it_needs(base, tmp_path):
    folder = merged(ModelSpec(path=str(base)), tmp_path, "bfloat16", tokenizer=tiny_tokenizer()).folder
    saved, original = load_file(folder / "model.safetensors"), load_file(base / "model.safetensors")
    assert saved.keys() == original.keys()
    assert all(torch.equal(saved[name], original[name].bfloat16()) for name in saved)
    assert json.loads((folder / "config.json").read_text())["dtype"] == "bfloat16"
    assert {"generation_config.json", "tokenizer.json", "chat_template.jinja"} <= {f.name for f in folder.iterdir()}


def test_shards_and_pickled_weights_are_read_and_large_models_are_sharded(tmp_path, monkeypatch):
    base = save_tiny(tmp_path / "base")
    expected = logits(ModelSpec(path=str(base)))
    torch.save(load_file(base / "model.safetensors"), base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    monkeypatch.setattr(weights, "SHARD_BYTES", 200_000)
    sharded = merged(ModelSpec(path=str(base)), tmp_path)
    assert len(list(sharded.folder.glob("model-*-of-*.safetensors"))) > 1
    assert torch.equal(logits(sharded), expected)
    assert torch.equal(logits(merged(sharded, tmp_path / "again")), expected)


def test_an_interrupted_merge_leaves_nothing(base, tmp_path):
    calls = iter(range(5))

    def stop_soon():
        if next(calls, None) is None:
            raise Interrupted

    with pytest.raises(Interrupted):
        merged(ModelSpec(path=str(base)), tmp_path, on_tensor=stop_soon)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("value", "message"), [(float("nan"), "NaN"), (1e9, "too large for float16")])
def test_weights_that_are_not_finite_are_refused(base, tmp_path, value, message):
    adapter = adapter_on(base, tmp_path / "adapter")
    tensors = load_file(adapter.folder / "adapter_model.safetensors")
    next(iter(tensors.values()))[0, 0] = value
    save_file(tensors, adapter.folder / "adapter_model.safetensors")
    with pytest.raises(RunError, match=message):
        merged(adapter, tmp_path, "float16")


@pytest.mark.parametrize("change", [{"num_hidden_layers": 1}, {"intermediate_size": 32}])
def test_an_adapter_for_another_base_is_refused(tmp_path, change):
    adapter = adapter_on(save_tiny(tmp_path / "base"), tmp_path / "adapter")
    save_tiny(tmp_path / "base", **change)
    with pytest.raises(InputError, match="does not fit its base"):
        merged(adapter, tmp_path)

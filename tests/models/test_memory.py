from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from raytune_ft.models.lora import adapter_size, add_adapter
from raytune_ft.models.memory import Training, estimate_gb
from raytune_ft.speed.layers import fuse_layers
from raytune_ft.stage.model_settings import Lora
from raytune_ft.training.memory import _distinct
from tests.algorithms.recipes import checked, job_of
from tests.tiny import tiny_model, tiny_tokenizer

QLORA = Training(
    device="cuda",
    weight_bytes=2,
    compute_bytes=2,
    quantized=True,
    lora=Lora(r=32),
    freeze_embeddings=False,
    optimizer_bits=8,
    has_reference=False,
    checkpointing=True,
    micro_tokens=2048,
    sampled_tokens=0,
)


@pytest.fixture(scope="module")
def llama_8b():
    config = LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def test_weights_gradients_and_state_are_counted(llama_8b):
    # 6.98 billion weights in its linear layers, 0.525 billion each in embedding and head, 83.9 million in the adapter.
    parts = estimate_gb(llama_8b, QLORA)
    assert parts["weights"] == pytest.approx(6.98 * 0.52 + 1.05 * 2 + 0.0839 * 4, abs=0.01)
    assert parts["gradients and optimizer"] == pytest.approx(0.0839 * (4 + 2), abs=0.001)
    full = replace(QLORA, quantized=False, lora=None, freeze_embeddings=True, optimizer_bits=32, has_reference=True)
    parts = estimate_gb(llama_8b, full)
    assert parts["weights"] == pytest.approx(2 * 8.03 * 2, abs=0.01)
    assert parts["gradients and optimizer"] == pytest.approx((8.03 - 0.525) * (2 + 8), abs=0.01)


def test_sampling_counts_its_keys_and_values(llama_8b):
    parts = estimate_gb(llama_8b, replace(QLORA, sampled_tokens=100_000))
    assert parts["activations"] == pytest.approx(100_000 * 32 * 2 * 1024 * 2 / 1e9)


def test_the_adapters_size_is_pefts():
    lora = Lora(r=3, targets=("q_proj", "down_proj"))
    assert adapter_size(tiny_model(), lora) == add_adapter(tiny_model(), lora).get_nb_trainable_parameters()[0]


def test_check_warns_when_a_stage_will_not_fit(tmp_path, tiny_llama):
    job = job_of(tmp_path, tiny_llama, "dpo")
    report = checked(job, "resources.device=cpu")["it"]
    assert report["memory"]["needed_gb"] < report["memory"]["capacity_gb"]
    assert not report["warnings"]
    report = checked(job, "resources.device=cuda", "resources.gpu_memory_gb=0.5")["it"]
    assert "of 0.5 GB in resources.gpu_memory_gb" in report["memory"]["summary"]
    assert "unlikely to fit" in report["warnings"][0]
    assert "No setting would make it fit" in report["warnings"][0]


def test_check_names_the_settings_that_fit_a_card(tmp_path, llama_8b):
    llama_8b.config.save_pretrained(tmp_path / "8b")
    tiny_tokenizer().save_pretrained(tmp_path / "8b")
    job, card = job_of(tmp_path, str(tmp_path / "8b"), "sft", job={"lora": None}), ["resources.device=cuda"]
    [warning] = checked(job, *card, "resources.gpu_memory_gb=12")["it"]["warnings"]
    assert "With `lora: {r: 16}` and `model.quantize: nf4` it would take about " in warning
    fitted = checked(job, *card, "resources.gpu_memory_gb=12", "lora={r: 16}", "model.quantize=nf4")["it"]
    assert (fitted["warnings"], f"about {fitted['memory']['needed_gb']:.1f} GB." in warning) == ([], True)


def test_a_start_that_rows_share_counts_once_on_the_fast_path():
    assert _distinct([[1, 2, 3], [9], [1, 2, 4, 5], [1, 2, 3]]) == 3 + 1 + 2


@pytest.mark.parametrize("fused", [False, True])
def test_the_activations_are_near_what_autograd_keeps(fused):
    """With SmolLM2's proportions. The estimate also leaves room for what the backward pass needs in passing."""
    model = tiny_model(hidden_size=144, intermediate_size=384, num_attention_heads=9, num_key_value_heads=3)
    training = replace(QLORA, device="cpu", compute_bytes=4, quantized=False, checkpointing=False, fused=fused)
    estimates = [
        estimate_gb(model, replace(training, micro_tokens=n))["activations"] * 1e9 for n in (2**20, 2**20 + 64)
    ]
    adapted = add_adapter(model, Lora(r=4))
    assert not fused or fuse_layers(adapted) is None

    def kept_bytes(tokens):
        kept = {}

        def note(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            _ = adapted.get_decoder()(input_ids=torch.ones(tokens // 64, 64, dtype=torch.long), use_cache=False)
        return sum(kept.values())

    assert 1 < (estimates[1] - estimates[0]) / (kept_bytes(128) - kept_bytes(64)) < 1.6

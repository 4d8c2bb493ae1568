from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from raytune_ft.models.lora import adapter_size, add_adapter
from raytune_ft.models.memory import Training, estimate_gb
from raytune_ft.stage.model_settings import Lora
from tests.algorithms.recipes import checked, job_of
from tests.tiny import tiny_model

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

from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from raytune_ft.core.errors import InputError, RunError
from raytune_ft.speed.sampling import blocks
from raytune_ft.speed.sampling.generator import Generator
from raytune_ft.speed.sampling.options import Options
from raytune_ft.speed.sharing import share_prefixes
from tests.speed.sampling.models import EOS, lively, reference, related_prompts, with_lora

WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
SERVED = {
    "llama": {},
    "qwen2": WINDOWS | {"use_sliding_window": True},
    "qwen3": {"head_dim": 8},
    "mistral": {"sliding_window": 5},
    "gemma": {"head_dim": 16},
    "gemma2": WINDOWS | {"attn_logit_softcapping": 0.5, "attn_implementation": "eager"},
    "gemma3_text": WINDOWS,
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "granite": {"logits_scaling": 0.5, "attention_multiplier": 0.4},
}
WHOLE_MODULES = [
    {"modules_to_save": ["lm_head", "embed_tokens", "norm"]},
    {"modules_to_save": ["mlp"], "target_modules": ["v_proj"]},
    {"trainable_token_indices": [*range(6, 30)], "target_modules": ["k_proj", "up_proj", "lm_head"]},
]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def fast(model, eos=EOS):
    generator = Generator(model, eos, 0)
    assert generator.enabled, generator.reason
    return generator


@pytest.mark.parametrize("family", SERVED)
def test_greedy_and_sampled_answers_are_those_of_generate(family):
    model, prompts = lively(family, **SERVED[family]), related_prompts()
    generator, greedy = fast(model), reference(model, prompts, 12)
    for _ in range(3):  # later calls find the prefixes cached and have answers to draft from
        assert generator.generate(prompts, 12) == greedy
    torch.manual_seed(1)
    sampled = reference(model, prompts, 12, temperature=0.6)
    torch.manual_seed(1)
    assert generator.generate_batch(prompts, Options(12, 0.6)) == sampled


@pytest.mark.parametrize("use_fast", [True, False])
@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 1.0},
        {"temperature": 0.1},
        {"temperature": 1.5, "top_k": 3},
        {"temperature": 0.7, "top_p": 0.6},
        {"temperature": 0.8, "top_k": 9, "top_p": 0.9, "min_p": 0.3},
    ],
)
def test_sampling_uses_the_random_stream_as_generate_does(sampling, use_fast):
    model, prompts = lively(), related_prompts()
    generator, eos = Generator(model, range(1, 12), 0, fast=use_fast), list(range(1, 12))
    for seed in (0, 0, 0, 1):
        torch.manual_seed(seed)
        expected = reference(model, prompts, 40, eos, **sampling), torch.rand(3).tolist()
        torch.manual_seed(seed)
        assert (generator.generate_batch(prompts, Options(40, **sampling)), torch.rand(3).tolist()) == expected


def test_starting_up_greedy_decoding_and_a_seed_leave_the_random_stream_alone():
    model = with_lora(lively(), lora_dropout=0.5).train()
    before = torch.get_rng_state()
    generator = fast(model)
    generator.generate(related_prompts(), 3)
    first, again, other = (generator.generate(related_prompts(), 6, [seed] * 6, temperature=1.0) for seed in (3, 3, 4))
    assert first == again != other
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("use_fast", [True, False])
def test_the_models_own_sampling_defaults_are_ignored(use_fast):
    model, prompts = with_lora(lively()).eval(), related_prompts()
    expected = reference(model, prompts, 12)
    model.generation_config.update(
        do_sample=True, temperature=2.0, repetition_penalty=3.0, suppress_tokens=[*range(30)]
    )
    assert Generator(model, EOS, 0, fast=use_fast).generate(prompts, 12) == expected
    assert model.generation_config.repetition_penalty == 3.0


def test_each_distinct_token_is_run_once():
    generator = fast(lively(), eos=[])
    generator.generate([[10, 11, 12, 13]] * 5 + [[10, 11, 14]], 1)
    assert generator.tree.tokens == 4 + 1
    generator.generate([[10, 11, 12, 20, 21]] * 8, 2)
    assert generator.tree.tokens == 5 + 2 + 1


def test_finished_rows_cost_nothing():
    model, prompts = lively(), [[10, 11], [20, 21]]
    first, second = reference(model, prompts, 3, eos=[1])
    assert first[0] not in second
    generator = fast(model, eos=first[:1])
    assert generator.generate(prompts, 3) == [first[:1], second]
    assert generator.tree.tokens == 4 + 2


@pytest.mark.parametrize("use_fast", [True, False])
def test_many_prompts_go_in_batches_and_keep_their_order(use_fast):
    model, prompts = lively(), related_prompts(300)
    generator = Generator(model, EOS, 0, fast=use_fast)
    assert generator.generate(prompts, 3) == reference(model, prompts, 3)
    assert len(generator.tree.cache) < 12 + 2 * 64 * 12


@pytest.mark.parametrize(
    "prices",
    [blocks._GPU, replace(blocks._CPU, pass_tokens=7, attention_call=0, scratch_floats=6 * 48 * 3)],
    ids=["gpu", "cramped"],
)
def test_costs_change_no_token(prices):
    model, prompts = lively(), related_prompts()
    generator = fast(model)
    generator.tree.costs = prices
    torch.manual_seed(0)
    expected = reference(model, prompts, 20, temperature=0.3)
    for _ in range(3):
        torch.manual_seed(0)
        assert generator.generate_batch(prompts, Options(20, 0.3)) == expected


@pytest.mark.parametrize("lora", [{}, {"use_rslora": True}, {"use_dora": True}, *WHOLE_MODULES])
def test_a_model_in_training_answers_with_its_active_adapter_and_is_left_as_it_was(lora):
    model, prompts = with_lora(lively("qwen2"), lora_dropout=0.5, **lora), related_prompts()
    with torch.no_grad():  # so that biases, copies and magnitudes count
        for name, weight in model.named_parameters():
            weight += 0.1 * torch.randn_like(weight) * (weight.requires_grad or "bias" in name)
    model.add_adapter("ref", LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    expected = reference(model.eval(), prompts, 8)
    model.train().activation_checkpointing_enable()
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    generator = fast(model)
    assert generator.generate(prompts, 8) == expected
    assert all(torch.equal(weight, weights[name]) for name, weight in model.state_dict().items())
    assert all(module.training and "forward" not in vars(module) for module in model.modules())
    assert model.config._attn_implementation == "sdpa"


def test_nothing_outlives_the_weights_it_came_from():
    model, prompts = with_lora(lively()).eval(), related_prompts()
    generator, seen = fast(model), []

    def agrees():
        seen.append(reference(model, prompts, 6))
        return generator.generate(prompts, 6) == seen[-1] and seen[-1] not in seen[:-1]

    assert agrees()
    with model.disable_adapter():
        assert agrees()
    adapter = [weight for name, weight in model.named_parameters() if "lora_B" in name]
    with torch.no_grad():
        torch._foreach_mul_(adapter, -1.0)
    assert agrees()
    for weight in adapter:
        weight.data.mul_(3)
    generator.weights_changed()
    assert agrees()


def test_calls_may_come_in_and_out_of_inference_mode_and_autocast():
    model, prompts = with_lora(lively()).eval(), related_prompts()
    generator, expected = fast(model), reference(model, prompts, 4)
    with torch.autocast("cpu"):
        assert sum(ours == theirs for ours, theirs in zip(generator.generate(prompts, 4), expected, strict=True)) >= 4
    with torch.inference_mode():
        assert generator.generate(prompts, 4) == expected
    assert generator.generate(prompts, 4) == expected


def test_with_deterministic_algorithms_history_does_not_even_change_the_passes():
    generator, work = fast(lively()), set()
    torch.use_deterministic_algorithms(True)
    try:
        for _ in range(3):
            generator.tree.passes = generator.tree.tokens = 0
            generator.generate(related_prompts(), 8)
            work.add((generator.tree.passes, generator.tree.tokens))
    finally:
        torch.use_deterministic_algorithms(False)
    assert len(work) == 1


def test_nf4(tmp_path):
    lively().save_pretrained(tmp_path)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    model = with_lora(AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=nf4, device_map="cpu")).train()
    assert fast(model).generate(related_prompts(), 8) == reference(model, related_prompts(), 8)


def test_half_precision_passes_the_self_check_and_mostly_agrees():
    model, prompts = lively().bfloat16(), related_prompts(20)
    pairs = zip(fast(model).generate(prompts, 2), reference(model, prompts, 2), strict=True)
    assert sum(ours == theirs for ours, theirs in pairs) >= 17


@needs_cuda
@pytest.mark.parametrize(("dtype", "least"), [(torch.float32, 20), (torch.bfloat16, 15)])
def test_cuda(dtype, least):
    model, prompts = with_lora(lively().to("cuda", dtype)).eval(), related_prompts(20)
    torch.manual_seed(0)
    expected = reference(model, prompts, 4, temperature=1.0)
    torch.manual_seed(0)
    pairs = zip(fast(model).generate_batch(prompts, Options(4, 1.0)), expected, strict=True)
    assert sum(ours == theirs for ours, theirs in pairs) >= least


def mixing_neighbours():
    """Its description gives nothing away."""
    model = lively()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out + 0.1 * out.cumsum(1))
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (
            lambda: lively("bamba", mamba_n_heads=4, mamba_d_state=8, mamba_chunk_size=8, attn_layer_indices=[1]),
            "layers",
        ),
        (lambda: lively("bloom"), "attention interface"),
        (mixing_neighbours, "differ from the plain"),
    ],
)
def test_a_model_that_cannot_be_served_goes_to_generate_with_a_reason(make, reason):
    model, prompts = make(), related_prompts()
    generator = Generator(model, EOS, 0)
    assert not generator.enabled
    assert reason in generator.reason
    assert generator.generate(prompts, 4) == reference(model, prompts, 4)


def test_where_our_decoder_fails_its_check_the_models_own_layers_serve(caplog):
    model, prompts = lively(), related_prompts()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: 2 * out)
    assert fast(model).generate(prompts, 4) == reference(model, prompts, 4)
    assert "own layers" in caplog.text


def test_a_batch_wide_enough_to_stretch_the_position_encoding_goes_to_generate():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model, prompts = lively(rope_parameters=rope, max_position_embeddings=25), related_prompts()
    generator = fast(model)
    assert generator.generate(prompts, 30) == reference(model, prompts, 30)
    assert generator.tree.passes == 0
    assert generator.generate(prompts, 3) == reference(model, prompts, 3)
    assert generator.tree.passes > 0


def test_beside_prefix_sharing():
    model, prompts = with_lora(lively()).eval(), related_prompts()
    expected = reference(model, prompts, 8)
    assert share_prefixes(model).enabled
    assert fast(model).generate(prompts, 8) == Generator(model, EOS, 0, fast=False).generate(prompts, 8) == expected


def test_prompt_tuning_is_left_to_generate():
    model = get_peft_model(lively(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    assert "adapter" in Generator(model, EOS, 0).reason


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_nan_logits_stop_the_run(temperature):
    model = lively()
    generator = fast(model)
    model.lm_head.weight.data[7, 0] = torch.nan
    with pytest.raises(RunError, match="NaN"):
        generator.generate([[10, 11]], 4, temperature=temperature)


@pytest.mark.parametrize(
    "wrong", [{"max_new_tokens": 0}, {"temperature": -1}, {"top_p": 1.5}, {"top_k": -2}, {"min_p": 2}]
)
def test_a_bad_option_is_named(wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        Generator(lively(), EOS, 0, fast=False).generate([[10]], **{"max_new_tokens": 4} | wrong)


def test_no_prompts_and_an_empty_prompt():
    generator = fast(lively())
    assert generator.generate([], 4) == []
    with pytest.raises(InputError, match="no tokens"):
        generator.generate([[10], []], 4)

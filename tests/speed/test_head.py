import pytest
import torch
from peft import PromptTuningConfig, get_peft_model

from raytune_ft.speed import scores
from raytune_ft.speed.head import logits_at, token_logprobs
from raytune_ft.speed.sharing import share_prefixes
from tests.speed.families import SHARED, UNSHARED, assert_same_tensors, branching_batch, gradients, model_of, with_lora


def from_full_logits(model, input_ids, mask, loss_mask):
    logits = model(input_ids=input_ids, attention_mask=mask, use_cache=False).logits[:, -input_ids.shape[1] : -1]
    picked = logits.float().log_softmax(-1).gather(2, input_ids[:, 1:, None]).squeeze(2)
    return torch.nn.functional.pad(picked, (1, 0)) * loss_mask


def assert_matches_full_logits(model, batch, share, tolerance=1e-4):
    weights = torch.rand(batch[0].shape, generator=torch.Generator().manual_seed(0)) - 0.3
    expected = from_full_logits(model, *batch)
    expected_gradients = gradients(model, (expected * weights).sum())
    if share:
        assert share_prefixes(model).reason is None
    found = token_logprobs(model, *batch)
    assert found.dtype == torch.float32
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
    assert_same_tensors(gradients(model, (found * weights).sum()), expected_gradients, tolerance)


@pytest.mark.parametrize("family", SHARED | UNSHARED)
def test_logprobs_and_gradients_equal_those_of_full_logits(family):
    assert_matches_full_logits(model_of(family), branching_batch(), share=False)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", SHARED)
def test_sharing_changes_neither_logprobs_nor_gradients(family, checkpointing):
    model = model_of(family).train()
    if checkpointing:
        model.activation_checkpointing_enable()
    assert_matches_full_logits(model, branching_batch(left_pad=checkpointing), share=True)


@pytest.mark.parametrize("family", ["llama", "gemma2", "mistral"])
def test_long_rows_cross_attention_blocks_and_head_chunks(family, monkeypatch):
    monkeypatch.setattr(scores, "_CPU_CHUNK", 1)
    model = with_lora(model_of(family, **({"sliding_window": 150} if family != "llama" else {})))
    assert_matches_full_logits(model, branching_batch(prompt=130, answer=140), share=True)


def test_an_adapter_on_the_head_is_applied():
    model = with_lora(model_of("llama"), target_modules=["q_proj", "lm_head"])
    assert_matches_full_logits(model, branching_batch(), share=True)


def test_virtual_tokens_of_prompt_tuning_are_skipped():
    model = get_peft_model(model_of("llama"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    assert not share_prefixes(model).enabled
    assert_matches_full_logits(model, branching_batch(), share=False)


def test_a_compiled_model_is_right_for_each_new_batch():
    model = model_of("llama", num_hidden_layers=1)
    compiled = torch.compile(model, backend="eager")
    assert "torch.compile" in share_prefixes(compiled).reason
    batch = branching_batch()
    for rows in (batch, [part.flip(0) for part in batch]):
        torch.testing.assert_close(token_logprobs(compiled, *rows), from_full_logits(model, *rows))


def test_autocast_stays_close():
    model, batch = with_lora(model_of("llama")), branching_batch()
    with torch.autocast("cpu", torch.bfloat16):
        assert_matches_full_logits(model, batch, share=True, tolerance=0.06)


def test_first_tokens_and_empty_masks_score_zero():
    model = model_of("llama")
    share_prefixes(model)
    input_ids, mask, _ = branching_batch(left_pad=True)
    assert torch.equal(token_logprobs(model, input_ids, mask, torch.ones_like(mask)) < 0, mask.cumsum(1) * mask > 1)
    nothing = token_logprobs(model, input_ids, mask, torch.zeros_like(mask))
    assert not nothing.any()
    assert not any(gradient.any() for gradient in gradients(model, nothing.sum()).values())


@pytest.mark.parametrize("family", ["llama", "gemma2", "granite", "cohere", "bamba"])
def test_logits_at_equal_the_models_own(family):
    model = model_of(family)
    input_ids, mask, loss_mask = branching_batch()
    positions = loss_mask.argmax(1) - 1
    expected = model(input_ids=input_ids, attention_mask=mask).logits[torch.arange(len(positions)), positions]
    expected_gradients = gradients(model, expected.square().sum())
    share_prefixes(model)
    found = logits_at(model, input_ids, mask, positions)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert_same_tensors(gradients(model, found.square().sum()), expected_gradients)


@pytest.mark.parametrize("frozen", [False, True])
def test_statistics_and_the_entropy_gradient(frozen):
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(8, 11).requires_grad_(not frozen), torch.randn(5, 8, requires_grad=True)
    logits = 3 * torch.tanh(2 * head(hidden) / 3) / 0.7
    targets = torch.cat([logits.argmax(1)[:2], logits.argmin(1)[2:]])
    distribution = torch.distributions.Categorical(logits=logits)
    expected = {"log_probs": distribution.log_prob(targets), "entropy": distribution.entropy()}
    found = scores.score(hidden, head, targets, scores.LogitShape(2.0, 3.0, 0.7), scores.STATISTICS)
    assert found.pop("is_top1").tolist() == [True, True, False, False, False]
    torch.testing.assert_close(found.pop("mean_logits"), logits.mean(1))
    torch.testing.assert_close(found, expected)
    inputs = [hidden] if frozen else [hidden, head.weight, head.bias]
    ours, theirs = (torch.autograd.grad((x["log_probs"] + 2 * x["entropy"]).sum(), inputs) for x in (found, expected))
    torch.testing.assert_close(ours, theirs)

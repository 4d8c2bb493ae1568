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
def test_long_rows_cross_attention_blocks_and_head_tiles(family, monkeypatch):
    monkeypatch.setattr(scores, "_CPU_TILE", (100, 100 * 128))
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


@pytest.mark.parametrize("entropy_weight", [0, 2])
@pytest.mark.parametrize("tile", [(5, 100), (5, 20), (2, 2)])
@pytest.mark.parametrize(("frozen", "width"), [(False, 8), (False, 2), (True, 8)], ids=["kept", "again", "frozen"])
def test_statistics_and_their_gradients(frozen, width, tile, entropy_weight, monkeypatch):
    monkeypatch.setattr(scores, "_CPU_TILE", tile)
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(width, 11).requires_grad_(not frozen), torch.randn(5, width, requires_grad=True)
    logits = 3 * torch.tanh(2 * head(hidden) / 3) / 0.7
    targets = torch.cat([logits.argmax(1)[:2], logits.argmin(1)[2:]])
    distribution = torch.distributions.Categorical(logits=logits)
    expected = {"log_probs": distribution.log_prob(targets), "entropy": distribution.entropy()}
    found = scores.score(hidden, head, targets, scores.LogitShape(2.0, 3.0, 0.7), scores.STATISTICS)
    assert found.pop("is_top1").tolist() == [True, True, False, False, False]
    torch.testing.assert_close(found.pop("mean_logits"), logits.mean(1))
    torch.testing.assert_close(found, expected)
    inputs = [hidden] if frozen else [hidden, head.weight, head.bias]
    losses = (x["log_probs"] + (entropy_weight and entropy_weight * x["entropy"]) for x in (found, expected))
    torch.testing.assert_close(*(torch.autograd.grad(loss @ torch.arange(5.0), inputs) for loss in losses))


def test_a_nearly_certain_token_keeps_its_gradient_in_16_bits():
    torch.manual_seed(0)
    head = torch.nn.Linear(32, 50, bias=False).requires_grad_(False)
    hidden, targets = (35 * head.weight[:4]).requires_grad_(), torch.arange(4)
    [expected] = torch.autograd.grad(head(hidden).log_softmax(1).diagonal().sum(), hidden)
    with torch.autocast("cpu", torch.bfloat16):
        log_probs = scores.score(hidden, head, targets, scores.LogitShape())["log_probs"]
    assert log_probs.min() > -0.02
    assert_same_tensors({"hidden": torch.autograd.grad(log_probs.sum(), hidden)[0]}, {"hidden": expected}, 0.06)

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from raytune_ft.speed import attention, kernels
from raytune_ft.speed.head import token_logprobs
from raytune_ft.speed.sharing import is_shared, share_prefixes
from tests.speed.families import assert_same_tensors, branching_batch, count_tokens, gradients, model_of, with_lora


@pytest.fixture(scope="module")
def twins():
    plain, shared = model_of("gemma2"), model_of("gemma2")
    assert share_prefixes(shared).enabled
    return plain, shared


@settings(max_examples=25)
@given(st.lists(st.lists(st.integers(3, 5), min_size=1, max_size=12), min_size=1, max_size=6), st.booleans())
def test_any_batch_gets_the_plain_logits(twins, rows, left_pad):
    rows = [torch.tensor(row) for row in rows]
    input_ids = torch.nn.utils.rnn.pad_sequence(rows, True, 0, "left" if left_pad else "right")
    real = input_ids > 0
    plain, shared = (model(input_ids, attention_mask=real.long(), use_cache=False).logits[real] for model in twins)
    torch.testing.assert_close(shared, plain, rtol=1e-4, atol=1e-4)


def test_each_distinct_token_runs_once_however_often_sharing_is_asked_for():
    model = model_of("llama")
    assert share_prefixes(model).enabled
    assert share_prefixes(model).enabled
    passes = count_tokens(model)
    input_ids = torch.tensor([[5, 6, 7, 8], [5, 6, 7, 9], [5, 6, 0, 0]])
    model(input_ids=input_ids, attention_mask=(input_ids > 0).long(), use_cache=False)
    assert passes == [(5, True)]


def test_the_last_mlp_runs_only_where_the_head_reads():
    model = model_of("llama")
    share_prefixes(model)
    input_ids = torch.tensor([[5, 6, 7, 8, 9], [5, 6, 7, 9, 9]])
    widths = []
    for layer in model.model.layers:
        layer.mlp.down_proj.register_forward_hook(lambda module, args, output: widths.append(output.shape[1]))
    token_logprobs(model, input_ids, torch.ones_like(input_ids), input_ids > 7)
    assert widths[-2:] == [5, 3]


ALIKE = torch.tensor([[5, 6, 7, 8], [5, 6, 7, 9]])


@pytest.mark.parametrize(
    "call",
    [
        {"input_ids": torch.arange(3, 83).view(2, 40)},
        {"input_ids": torch.stack([torch.arange(3, 43), torch.arange(3, 83, 2)])},
        {"use_cache": True},
        {"output_hidden_states": True},
        {"position_ids": torch.tensor([[0, 1, 5, 6]] * 2)},
        {"attention_mask": torch.tensor([[1, 0, 1, 1]] * 2)},
    ],
    ids=["nothing shared", "little shared", "cache", "hidden states", "own positions", "hole"],
)
def test_calls_that_need_or_deserve_plain_rows_get_them(call):
    model = model_of("llama")
    call = {"input_ids": ALIKE, "use_cache": False} | call
    expected = model(**call).logits
    share_prefixes(model)
    passes = count_tokens(model)
    assert torch.equal(model(**call).logits, expected)
    assert passes == [(call["input_ids"].numel(), True)]


def test_padding_costs_nothing():
    model = model_of("llama")
    share_prefixes(model)
    passes = count_tokens(model)
    mask = torch.arange(40) < torch.tensor([[40], [3], [17]])
    model(input_ids=torch.arange(3, 123).view(3, 40), attention_mask=mask.long(), use_cache=False)
    assert passes == [(60, True)]


@pytest.mark.parametrize("lengths", [[100, 1, 150, 9], [1100, 20], [300]])
def test_packed_and_long_rows_get_their_own_logits_and_no_square_mask(twins, lengths, monkeypatch):
    plain, shared = twins
    rows = [torch.arange(length) % 400 + 3 + row for row, length in enumerate(lengths)]
    masks, additive = [], attention._additive
    monkeypatch.setattr(attention, "_additive", lambda visible, like: masks.append(visible) or additive(visible, like))
    packing = {"position_ids": torch.cat([torch.arange(length) for length in lengths])[None]} if rows[1:] else {}
    with torch.no_grad():
        found = shared(torch.cat(rows)[None], use_cache=False, **packing).logits
        expected = torch.cat([plain(row[None]).logits for row in rows], dim=1)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert max(len(mask) for mask in masks) <= attention.CPU_BLOCK


@pytest.mark.parametrize(("kernel", "dtype"), [("torch", torch.bfloat16), ("float32", torch.float32)])
def test_16_bit_attention_has_the_plain_gradients_on_either_kernel(kernel, dtype, monkeypatch):
    model, dtypes = model_of("llama"), set()

    def found():
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(ALIKE, labels=ALIKE, use_cache=False).loss
        return gradients(model, loss)

    def backward(gradient, *args, **kwargs):
        dtypes.add(gradient.dtype)
        return kernels.FLASH_BACKWARD(gradient, *args, **kwargs)

    expected = found()
    assert share_prefixes(model).enabled
    monkeypatch.setattr(kernels, "_in_use", {"attention_gradient": kernel})
    monkeypatch.setattr(attention, "FLASH_BACKWARD", backward)
    assert_same_tensors(found(), expected, 0.06)
    assert dtypes == {dtype}


def test_rope_that_depends_on_the_width_gets_plain_rows_when_wide():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = model_of("llama", rope_parameters=rope, max_position_embeddings=16)
    assert share_prefixes(model).enabled
    passes = count_tokens(model)
    for repeats in (4, 5):
        model(input_ids=ALIKE.repeat(1, repeats), use_cache=False)
    assert [tokens for tokens, _ in passes] == [29, 40]


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("llama", {"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ("llama", {"attn_implementation": "flex_attention"}, "set to flex_attention"),
        ("gpt2", {}, "differ from the plain path's"),  # padding on the left moves its absolute positions
        ("llama", {"sliding_window": 4096}, "sliding windows"),
    ],
)
def test_a_model_that_cannot_be_served_is_left_as_it_was(family, changes, reason):
    model = model_of(family, **changes)
    outcome = share_prefixes(model)
    assert not outcome.enabled
    assert reason in outcome.reason
    assert not is_shared(model)
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in model.modules())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_check_tells_rounding_from_a_wrong_mask(dtype, monkeypatch):
    assert share_prefixes(model_of("llama").to(dtype)).enabled
    monkeypatch.setattr(attention, "_additive", lambda visible, like: like.new_zeros(1, 1, *visible.shape))
    assert "differ" in share_prefixes(model_of("llama").to(dtype)).reason


def test_eager_attention_is_honoured(monkeypatch):
    model = model_of("llama", attn_implementation="eager")
    for kernel in ("FLASH", "scaled_dot_product_attention"):
        monkeypatch.setattr(attention, kernel, None)
    assert share_prefixes(model).enabled


@pytest.mark.parametrize(
    ("has_flash", "mask", "grouped"), [(True, None, True), (False, None, False), (True, torch.zeros(1), False)]
)
def test_a_gpu_gets_grouped_heads_only_where_its_flash_kernel_takes_the_call(has_flash, mask, grouped, monkeypatch):
    class OnCuda(torch.Tensor):
        is_cuda, is_cpu = True, False

    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", lambda parameters: has_flash)
    monkeypatch.setattr(attention, "scaled_dot_product_attention", lambda q, k, *_, **__: k.shape[1])
    query, key = torch.zeros(1, 4, 3, 8).as_subclass(OnCuda), torch.zeros(1, 2, 3, 8)
    assert attention._sdpa(query, key, key, mask, 0.0, None) == (2 if grouped else 4)


def test_rows_share_the_dropout_of_the_tokens_that_they_share():
    model = with_lora(model_of("llama"), lora_dropout=0.5).train()
    share_prefixes(model)
    first, second = (token_logprobs(model, *branching_batch()) for _ in range(2))
    assert torch.equal(first[0], first[3])  # the same row twice
    assert not torch.allclose(first, second)

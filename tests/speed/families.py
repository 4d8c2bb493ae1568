"""Models and batches for comparing the fast path with the plain one."""

import torch
from peft import LoraConfig, get_peft_model

from tests.tiny import tiny_model

EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
SHARED = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 5},
    "gemma2": {"head_dim": 16, "sliding_window": 5, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    "gemma3_text": {"head_dim": 16, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "granite": {"logits_scaling": 4.0},
    "cohere": {"logit_scale": 0.3},
    "mixtral": {"num_local_experts": 4, **EXPERTS},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 32, **EXPERTS},
}
UNSHARED = {
    "bamba": {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}


def model_of(family, **changes):
    # Weights larger than the default, so that attention is sharp and a wrong mask shows.
    return tiny_model(family, **(SHARED | UNSHARED).get(family, {}) | {"initializer_range": 0.1} | changes)


def with_lora(model, **changes):
    torch.manual_seed(1)
    settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    return get_peft_model(model, LoraConfig(**settings | changes))


def branching_batch(prompt=9, answer=6, left_pad=False):
    """Ids, attention mask and loss mask of rows that branch, repeat, contain one another and share nothing."""
    generator = torch.Generator().manual_seed(0)

    def text(length):
        return torch.randint(3, 448, (length,), generator=generator).tolist()

    system, start = text(prompt), text(2)
    first, second = system + text(3), system + text(1)
    repeated = start + text(answer)
    rows = [(first, repeated), (second, text(answer)), (first, start + text(1)), (first, repeated), (first, start)]
    rows.append((text(4), text(answer + 3)))
    longest = max(len(prompt) for prompt, _ in rows)
    width = longest + answer + 3
    input_ids, mask, loss_mask = (torch.zeros(len(rows), width, dtype=torch.long) for _ in range(3))
    for row, (before, after) in enumerate(rows):
        at = longest - len(before) if left_pad else 0
        end = at + len(before) + len(after)
        input_ids[row, at:end], mask[row, at:end], loss_mask[row, end - len(after) : end] = (
            torch.tensor(before + after),
            1,
            1,
        )
    return input_ids, mask, loss_mask


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}


def assert_same_tensors(found, expected, tolerance=1e-4):
    assert found.keys() == expected.keys()
    largest = max(tensor.norm() for tensor in expected.values())
    assert largest > 0
    for name, tensor in expected.items():
        assert (found[name] - tensor).norm() <= tolerance * (tensor.norm() + 0.01 * largest), name


def count_tokens(model):
    """A list that gets the number of tokens in each pass through the model, and whether it is differentiated."""
    passes = []
    model.get_input_embeddings().register_forward_hook(
        lambda module, args, output: passes.append((args[0].numel(), torch.is_grad_enabled()))
    )
    return passes

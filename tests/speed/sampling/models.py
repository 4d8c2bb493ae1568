"""Tiny models whose answers depend on their context, and `generate` called directly as the reference."""

import random

import torch
from peft import LoraConfig, get_peft_model

from tests.tiny import tiny_model

EOS = [2, 5]


def lively(family="llama", **changes):
    """With the usual small weights a random model repeats one token, whatever its attention does."""
    return tiny_model(family, **{"initializer_range": 0.15, "vocab_size": 48} | changes).eval()


def with_lora(model, **settings):
    settings = {"r": 4, "lora_alpha": 2, "target_modules": "all-linear", "init_lora_weights": False} | settings
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **settings))


def related_prompts(count=6, shared=12, seed=0):
    """A common start and tails of different lengths; one prompt twice, and one that is the start of another."""
    rng = random.Random(seed)
    start = rng.choices(range(6, 48), k=shared)
    prompts = [start + rng.choices(range(6, 48), k=rng.randint(2, 9)) for _ in range(count - 3)]
    return [*prompts, prompts[0], prompts[1][:-1], [rng.randrange(6, 48)]]


def reference(model, prompts, max_new_tokens, eos=EOS, **sampling):
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    settings = {"do_sample": True, "top_k": 0} | sampling if sampling else {"do_sample": False}
    output = model.generate(
        input_ids=ids, attention_mask=(ids != 0).long(), max_new_tokens=max_new_tokens, eos_token_id=eos, **settings
    )
    rows = output[:, width:].tolist()
    return [row[: next((i + 1 for i, token in enumerate(row) if token in eos), len(row))] for row in rows]

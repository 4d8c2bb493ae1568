"""The plain path: one left-padded batch through the model's own `generate`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from transformers import GenerationConfig

from raytune_ft.speed.checks import causal_lm
from raytune_ft.speed.sampling.options import Options
from raytune_ft.speed.sampling.switches import replaced


def generate_plainly(
    model: Any, prompts: Sequence[Sequence[int]], options: Options, eos_token_ids: Sequence[int], pad_token_id: int
) -> list[list[int]]:
    width = max(map(len, prompts))
    ids = torch.tensor([[pad_token_id] * (width - len(prompt)) + list(prompt) for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    settings: dict[str, Any] = {"max_new_tokens": options.max_new_tokens}
    if not options.greedy:
        settings = asdict(options) | {"do_sample": True, "temperature": float(options.temperature)}
    config = GenerationConfig(
        **settings, eos_token_id=list(eos_token_ids) or None, pad_token_id=pad_token_id, disable_compile=True
    )
    # `generate` fills whatever is unset from the model's own config, a repetition penalty for one.
    with replaced([(owner, "generation_config", GenerationConfig()) for owner in {model, causal_lm(model)}]):
        output = model.generate(
            input_ids=ids.to(model.device), attention_mask=mask.to(model.device), generation_config=config
        )
    return [_up_to_eos(row, eos_token_ids) for row in output[:, width:].tolist()]


def _up_to_eos(tokens: list[int], eos_token_ids: Sequence[int]) -> list[int]:
    return tokens[: next((i + 1 for i, token in enumerate(tokens) if token in eos_token_ids), len(tokens))]

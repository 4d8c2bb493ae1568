"""The plain path: left-padded batches through the model's own `generate`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from raytune_ft.speed.checks import causal_lm
from raytune_ft.speed.sampling.choice import choose
from raytune_ft.speed.sampling.requests import Request
from raytune_ft.speed.sampling.switches import replaced


def advance(model: Any, requests: Sequence[Request], pad_token_id: int, steps: int) -> None:
    """Adds up to `steps` tokens to each request, chosen with the same noise as on the fast path."""

    def force_chosen(_: Tensor, logits: Tensor) -> Tensor:
        live = {row: request for row, request in enumerate(requests) if not request.done}
        tokens = choose(logits, [request.draw(row) for row, request in live.items()])
        for request, token in zip(live.values(), tokens.tolist(), strict=True):
            request.add(token)
        if noise := requests[0].noise:
            noise.passed(max(len(request.ids) for request in requests))
        last = torch.tensor([request.ids[-1:] for request in requests], device=logits.device)
        return torch.full_like(logits, -torch.inf).scatter_(1, last, 0.0)

    def finished(ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.tensor([request.done for request in requests], device=ids.device)

    sequences = [request.prompt + request.ids for request in requests]
    steps = min(steps, max(request.options.max_new_tokens - len(request.ids) for request in requests))
    _generate(model, sequences, pad_token_id, steps, force_chosen, stopping_criteria=StoppingCriteriaList([finished]))


def next_logits(model: Any, sequences: Sequence[Sequence[int]], pad_token_id: int) -> Tensor:
    seen = []

    def keep(_: Tensor, logits: Tensor) -> Tensor:
        seen.append(logits)
        return logits

    _generate(model, sequences, pad_token_id, 1, keep)
    return seen[0]


def _generate(
    model: Any,
    sequences: Sequence[Sequence[int]],
    pad_token_id: int,
    steps: int,
    processor: Callable[[Tensor, Tensor], Tensor],
    **extra: Any,
) -> None:
    width = max(map(len, sequences))
    ids = torch.tensor([[pad_token_id] * (width - len(row)) + list(row) for row in sequences])
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in sequences])
    config = GenerationConfig(max_new_tokens=steps, pad_token_id=pad_token_id, disable_compile=True)
    # `generate` fills whatever is unset from the model's own config, a repetition penalty for one.
    with replaced([(owner, "generation_config", GenerationConfig()) for owner in {model, causal_lm(model)}]):
        model.generate(
            input_ids=ids.to(model.device),
            attention_mask=mask.to(model.device),
            generation_config=config,
            logits_processor=LogitsProcessorList([processor]),
            **extra,
        )

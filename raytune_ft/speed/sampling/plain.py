"""The plain path: left-padded batches through the model's own `generate`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from raytune_ft.speed import checks
from raytune_ft.speed.sampling.choice import choose
from raytune_ft.speed.sampling.prefill import shared_prefill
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
        return _forcing(torch.tensor([request.ids[-1:] for request in requests]), logits)

    def finished(ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.tensor([request.done for request in requests], device=ids.device)

    sequences = [request.prompt + request.ids for request in requests]
    steps = min(steps, max(request.options.max_new_tokens - len(request.ids) for request in requests))
    _generate(model, sequences, pad_token_id, steps, force_chosen, stopping_criteria=StoppingCriteriaList([finished]))


def next_logits(model: Any, sequences: Sequence[Sequence[int]], pad_token_id: int, steps: int = 1) -> Tensor:
    """The logits after each sequence, and then after each further step of a fixed continuation."""
    seen = []

    def keep(ids: Tensor, logits: Tensor) -> Tensor:
        seen.append(logits)
        return _forcing(torch.arange(len(ids))[:, None] % logits.shape[1], logits)

    _generate(model, sequences, pad_token_id, steps, keep)
    return torch.cat(seen)


def prefill_obstacle(model: Any, pad_token_id: int) -> str | None:
    """The reason not to use `shared_prefill`, if there is one."""
    if checks.is_sharded(model) or any(map(checks.is_compiled, model.modules())):
        return "the model is sharded or compiled"
    ids, mask = checks.probe_batch(checks.causal_lm(model))
    rows = [ids[row][mask[row].bool()].tolist() for row in (0, 3, 3, 0, 3)]
    try:
        with checks.undisturbed(model):
            with shared_prefill(model):
                shared = next_logits(model, rows, pad_token_id, steps=2)
            return checks.disagreement(model, shared, next_logits(model, rows, pad_token_id, steps=2))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model may keep state outside its cache
        return f"{type(error).__name__}: {error}"


def _forcing(tokens: Tensor, logits: Tensor) -> Tensor:
    return torch.full_like(logits, -torch.inf).scatter_(1, tokens.to(logits.device), 0.0)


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
    with replaced([(owner, "generation_config", GenerationConfig()) for owner in {model, checks.causal_lm(model)}]):
        model.generate(
            input_ids=ids.to(model.device),
            attention_mask=mask.to(model.device),
            generation_config=config,
            logits_processor=LogitsProcessorList([processor]),
            **extra,
        )

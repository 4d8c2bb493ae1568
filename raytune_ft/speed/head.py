"""A causal language model's head, at the positions that matter only.

Both functions call the model as it is wrapped, so DDP and autocast apply, and step in just before its output layer.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from raytune_ft.speed.checks import causal_lm, is_compiled, is_sharded, undisturbed, wrappers
from raytune_ft.speed.scores import LogitShape, score
from raytune_ft.speed.sharing import Pick, pick

_SHAPE = "raytune_ft_logit_shape"


def token_logprobs(model: Any, input_ids: Tensor, attention_mask: Tensor, loss_mask: Tensor) -> Tensor:
    """[batch, time] float32: the log-probability of each token under `loss_mask`, given those before it; else 0.

    A row's first token has nothing before it, and gets 0 whatever the mask says.
    """
    real = attention_mask.bool()
    predicts = nn.functional.pad(loss_mask.bool()[:, 1:] & real[:, 1:] & real[:, :-1], (0, 1))
    inputs = _inputs(input_ids, attention_mask)
    picked = pick(model, inputs, predicts, input_ids.roll(-1, dims=1))
    if _is_closed(model) or (shape := _logit_shape(causal_lm(model))) is None:
        logits = _logits(model, inputs, picked)
        return picked.spread(logits.log_softmax(1).gather(1, picked.targets[:, None]).squeeze(1)).roll(1, dims=1)
    scores: dict[str, Tensor] = {}

    def score_instead(head: nn.Module, hidden: Tensor) -> Tensor:
        scores.update(score(hidden, head, picked.targets, shape))
        return hidden[:0]  # no logits, yet DDP still finds every weight behind the model's output

    _call(model, inputs, picked, score_instead)
    return picked.spread(scores["log_probs"]).roll(1, dims=1)


def logits_at(model: Any, input_ids: Tensor, attention_mask: Tensor, positions: Tensor) -> Tensor:
    """[batch, vocab] float32: the model's logits at column `positions[row]`, which predict the token after it."""
    wanted = torch.zeros_like(input_ids, dtype=torch.bool)
    wanted[torch.arange(len(wanted), device=wanted.device), positions] = True
    inputs = _inputs(input_ids, attention_mask)
    picked = pick(model, inputs, wanted, torch.zeros_like(input_ids))
    return _logits(model, inputs, picked).index_select(0, picked.inverse)


def is_plain_linear(head: Any) -> bool:
    """Whether the layer's weight and bias tell all that it does: no adapter, quantising, sharding or offloading."""
    return type(head) is nn.Linear and not head.weight.is_meta and not is_sharded(head)


def _inputs(input_ids: Tensor, attention_mask: Tensor) -> dict[str, Any]:
    return {"input_ids": input_ids, "attention_mask": attention_mask, "use_cache": False}


def _is_closed(model: Any) -> bool:
    """torch.compile would not see a new hook, and FSDP needs the gradient to come through the model's output."""
    return any(
        is_compiled(each) or type(each).__name__.startswith(("FSDP", "FullySharded")) for each in wrappers(model)
    )


def _logits(model: Any, inputs: dict[str, Any], picked: Pick) -> Tensor:
    """[distinct, vocab], from the model's own head."""
    if not _is_closed(model):
        return _call(model, inputs, picked, lambda head, hidden: hidden).logits[0].float().to(picked.index.device)
    width = picked.wanted.shape[1]
    kept = width - int(picked.wanted.any(0).int().argmax())
    takes_count = "logits_to_keep" in inspect.signature(type(causal_lm(model)).forward).parameters
    logits = model(**inputs, **{"logits_to_keep": kept} if takes_count else {}).logits[:, -kept:]
    rows, columns = picked.wanted.nonzero(as_tuple=True)
    one_each = torch.empty_like(picked.index).scatter_(0, picked.inverse, torch.arange(len(rows), device=rows.device))
    return logits[rows[one_each], columns[one_each] - width].float().to(picked.index.device)


def _call(model: Any, inputs: dict[str, Any], picked: Pick, before_head: Callable[[nn.Module, Tensor], Tensor]) -> Any:
    def step_in(head: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        hidden = args[0]
        if hidden.shape[1] > picked.wanted.shape[1] and not any(picked.keywords.values()):
            hidden = hidden[:, -picked.wanted.shape[1] :]  # prompt tuning puts virtual tokens first
        return (before_head(head, picked.select(hidden))[None], *args[1:])

    with causal_lm(model).get_output_embeddings().register_forward_pre_hook(step_in):
        return model(**inputs, **picked.keywords)


def _logit_shape(lm: Any) -> LogitShape | None:
    """What the model does to its output layer's result, found by trying it. None if `score` can't do the same."""
    head = lm.get_output_embeddings()
    if not is_plain_linear(head):
        return None
    if not hasattr(head, _SHAPE):
        setattr(head, _SHAPE, _measure_shape(lm, head))
    return getattr(head, _SHAPE)


def _measure_shape(lm: Any, head: nn.Linear) -> LogitShape | None:
    probe = torch.linspace(-60, 60, head.out_features, device=head.weight.device)
    probe[0] = tiny = 2.0**-20  # where a soft cap does nothing
    token = torch.zeros(1, 1, dtype=torch.long, device=lm.get_input_embeddings().weight.device)
    with undisturbed(lm), head.register_forward_hook(lambda *_: probe.clone()[None, None]):
        result = lm(**_inputs(token, torch.ones_like(token))).logits.flatten().float().to(probe.device)
    config = lm.config.get_text_config()
    softcap = getattr(config, "final_logit_softcapping", None) or getattr(config, "logits_soft_cap", None)
    shape = LogitShape(result[0].item() / tiny, softcap)
    fits = result.shape == probe.shape and torch.allclose(shape.apply_(probe), result, rtol=1e-5, atol=1e-5)
    return shape if fits else None

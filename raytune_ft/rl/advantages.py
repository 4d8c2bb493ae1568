"""How much a round's rewards can teach, and which of them does the teaching."""

import torch
from torch import Tensor

_EQUAL = 1e-6
_TRL_EPSILON = 1e-4


def with_gaps_filled(scores: Tensor) -> Tensor:
    """TRL would count one reward's NaN as 0, and rank the answer by that. Its group's mean moves it neither way.

    `scores` is [groups, answers, rewards]. An answer that no reward scored stays so, and TRL leaves it out.
    """
    usual = scores.nanmean(1, keepdim=True)
    usual = usual.where(~usual.isnan(), scores.nanmean((0, 1), keepdim=True))
    return scores.where(~scores.isnan() | scores.isnan().all(2, keepdim=True), usual)


def signal_metrics(scores: Tensor, weights: Tensor, names: list[str], scale: str, each_alone: bool) -> dict[str, float]:
    """`scores` is [groups, answers, rewards], with NaN where a reward doesn't apply.

    The advantage is a sum of one part for each reward, made here as TRL makes it. A reward's share is its part's size
    over all the parts' sizes. `each_alone` is TRL's `normalize_then_sum`.
    """
    unscored = scores.isnan().all(2, keepdim=True)
    counted = scores if each_alone else scores.nan_to_num().masked_fill(unscored, torch.nan)
    centred = counted - counted.nanmean(1, keepdim=True)
    parts = (weights * centred / (_deviation(centred) + _TRL_EPSILON if each_alone else 1)).nan_to_num()
    silent = parts.sum(2).abs().amax(1) < _EQUAL
    if scale == "group" and not each_alone:
        parts = parts / (_deviation(parts.sum(2, keepdim=True).masked_fill(unscored, torch.nan)) + _TRL_EPSILON)
    metrics = {"no_signal_share": silent.float().mean().item()}
    sizes = parts[~silent].nan_to_num().abs().sum((0, 1))
    if sizes.sum() > 0:
        shares = (sizes / sizes.sum()).tolist()
        metrics |= {f"rewards/{name}/advantage_share": share for name, share in zip(names, shares, strict=True)}
    return metrics


def _deviation(centred: Tensor) -> Tensor:
    count = (~centred.isnan()).sum(1, keepdim=True)
    return (centred.square().nansum(1, keepdim=True) / (count - 1)).sqrt()

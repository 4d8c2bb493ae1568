"""Log-probabilities from hidden states, a chunk of tokens at a time, so the full logits never exist."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_CPU_CHUNK, _GPU_CHUNK = 1 << 23, 1 << 27  # logits at a time
_FEWEST_TOKENS = 128  # below this, reading the weights takes longer than multiplying by them

STATISTICS = ("log_probs", "entropy", "mean_logits", "is_top1")


@dataclass(frozen=True)
class LogitShape:
    """logits = softcap * tanh(scale * projection / softcap) / temperature"""

    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    def apply_(self, logits: Tensor) -> Tensor:
        if self.softcap is not None:
            return logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap / self.temperature)
        return logits if self.scale == self.temperature else logits.mul_(self.scale / self.temperature)

    def slope(self, logits: Tensor) -> Tensor | float:
        """The derivative by the projection, given the result."""
        if self.softcap is None:
            return self.scale / self.temperature
        return (1 - (logits * (self.temperature / self.softcap)).square_()).mul_(self.scale / self.temperature)


def score(
    hidden: Tensor, head: Any, targets: Tensor, shape: LogitShape, statistics: tuple[str, ...] = ("log_probs",)
) -> dict[str, Tensor]:
    """For [tokens, width] states, each of `statistics` as [tokens]. Log-probabilities and entropy have gradients."""
    weight, device = head.weight, head.weight.device
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else weight.dtype
    one_pass = torch.is_grad_enabled() and hidden.requires_grad and not any(p.requires_grad for p in head.parameters())
    with torch.autocast(device.type, enabled=False):
        results = _Score.apply(
            hidden.to(device), weight, head.bias, targets.to(device), shape, statistics, dtype, one_pass
        )
    return {name: result for name, result in zip(STATISTICS, results, strict=True) if name in statistics}


def _chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, shape: LogitShape
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yields rows, their float32 logits and scratch space of that size. Both are reused, as fresh memory is slow."""
    most = max(_FEWEST_TOKENS, (_CPU_CHUNK if hidden.is_cpu else _GPU_CHUNK) // len(weight))
    size = -(-len(hidden) // max(1, -(-len(hidden) // most))) or 1
    projected = weight.new_empty(size, len(weight))
    scratch = torch.empty_like(projected, dtype=torch.float32)
    for start in range(0, len(hidden), size):
        states = hidden[start : start + size].to(weight.dtype)
        logits = torch.mm(states, weight.T, out=projected[: len(states)])
        if bias is not None:
            logits += bias.to(weight.dtype)
        yield slice(start, start + size), shape.apply_(logits.float()), scratch[: len(states)]


def _target_minus(probs: Tensor, targets: Tensor) -> Tensor:
    """The derivative of the target's log-probability by the logits, written over `probs`."""
    return probs.neg_().scatter_add_(1, targets[:, None], probs.new_ones(len(probs), 1))


def _times(gradient: Tensor, slope: Tensor | float) -> Tensor:
    return gradient if isinstance(slope, float) and slope == 1 else gradient.mul_(slope)


class _Score(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        shape: LogitShape,
        statistics: tuple[str, ...],
        dtype: torch.dtype,
        one_pass: bool,
    ) -> tuple[Tensor, ...]:
        log_probs, entropy, mean_logits = (hidden.new_zeros(len(hidden), dtype=torch.float32) for _ in range(3))
        is_top1 = torch.zeros_like(log_probs, dtype=torch.bool)
        # A token's gradient is its own direction times one number, so a frozen head can find the direction now,
        # while the probabilities are at hand, and the backward pass needs no logits.
        directions = torch.empty_like(hidden, dtype=torch.float32) if one_pass else None
        matrix = weight.to(dtype)
        for rows, logits, probs in _chunks(hidden, matrix, bias, shape):
            slope = shape.slope(logits) if one_pass else 1.0
            if "mean_logits" in statistics:
                mean_logits[rows] = logits.mean(1)
            if "is_top1" in statistics:
                is_top1[rows] = logits.argmax(1) == targets[rows]
            torch.log_softmax(logits, 1, out=probs)
            log_probs[rows] = probs.gather(1, targets[rows, None]).squeeze(1)
            if one_pass or "entropy" in statistics:
                logs, probs = probs, torch.exp(probs, out=logits)
                if "entropy" in statistics:
                    entropy[rows] = -logs.mul_(probs).sum(1)
            if directions is not None:
                directions[rows] = _times(_target_minus(probs, targets[rows]), slope).to(dtype) @ matrix
        ctx.save_for_backward(hidden, weight, bias, targets, entropy, directions)
        ctx.shape, ctx.dtype = shape, dtype
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(mean_logits, is_top1)
        return log_probs, entropy, mean_logits, is_top1

    @staticmethod
    def backward(ctx: Any, by_log_prob: Tensor | None, by_entropy: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, entropy, directions = ctx.saved_tensors
        by_log_prob = torch.zeros_like(entropy) if by_log_prob is None else by_log_prob
        if directions is not None and by_entropy is None:
            return (directions * by_log_prob[:, None]).to(hidden.dtype), *[None] * 7
        of_hidden, of_weight, of_bias = (
            torch.zeros_like(x, dtype=torch.float32) if needed else None
            for x, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        )
        matrix = weight.to(ctx.dtype)
        for rows, logits, logs in _chunks(hidden, matrix, bias, ctx.shape):
            slope = ctx.shape.slope(logits)
            probs = torch.exp(torch.log_softmax(logits, 1, out=logs), out=logits)
            if by_entropy is not None:
                logs.add_(entropy[rows, None]).mul_(probs).mul_(by_entropy[rows, None])
            gradient = _target_minus(probs, targets[rows]).mul_(by_log_prob[rows, None])
            gradient = _times(gradient if by_entropy is None else gradient.sub_(logs), slope)
            if of_bias is not None:
                of_bias += gradient.sum(0)
            gradient = gradient.to(ctx.dtype)
            if of_hidden is not None:
                of_hidden[rows] = gradient @ matrix
            if of_weight is not None and ctx.dtype == torch.float32:
                of_weight.addmm_(gradient.T, hidden[rows].float())
            elif of_weight is not None:
                of_weight += gradient.T @ hidden[rows].to(ctx.dtype)
        return of_hidden, of_weight, of_bias, *[None] * 5

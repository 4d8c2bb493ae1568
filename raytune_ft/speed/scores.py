"""Log-probabilities from hidden states, a tile of tokens and vocabulary at a time, without the full logits."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from raytune_ft.speed.kernels import product

# The most tokens and logits in a tile. Many tokens make the products quick, and few logits stay in a CPU's cache.
_CPU_TILE, _GPU_TILE = (1024, 1 << 20), (8192, 1 << 27)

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
    # A head that learns needs its logits again. They are kept where they take at most twice its gradient's memory.
    keep = torch.is_grad_enabled() and weight.requires_grad and len(hidden) <= 2 * weight.shape[1]
    call = _Call(shape, statistics, dtype, one_pass, keep)
    count = max(1, -(-len(hidden) // (_CPU_TILE if weight.is_cpu else _GPU_TILE)[0]))
    with torch.autocast(device.type, enabled=False):
        parts = [
            _Score.apply(states, weight, head.bias, wanted, call)
            for states, wanted in zip(*(x.to(device).tensor_split(count) for x in (hidden, targets)), strict=True)
        ]
    return {name: torch.cat([part[n] for part in parts]) for n, name in enumerate(STATISTICS) if name in statistics}


@dataclass(frozen=True)
class _Call:
    shape: LogitShape
    statistics: tuple[str, ...]
    dtype: torch.dtype
    one_pass: bool
    keep_logits: bool


@dataclass(frozen=True)
class _Tile:
    """A part of the vocabulary."""

    words: slice
    matrix: Tensor
    column: Tensor  # [tokens, 1]: that of the target, or any where `has_target` is false
    has_target: Tensor  # [tokens, 1]

    def logits(self, states: Tensor, bias: Tensor | None, shape: LogitShape) -> Tensor:
        logits = product(states, self.matrix).contiguous()
        if bias is not None:
            logits += bias[self.words]
        return shape.apply_(logits.float())


def _tiles(weight: Tensor, targets: Tensor, dtype: torch.dtype) -> Iterator[_Tile]:
    width = (_CPU_TILE if weight.is_cpu else _GPU_TILE)[1] // max(1, len(targets))
    width = width // 64 * 64 or width  # a GPU's quick kernels need aligned rows
    for start in range(0, len(weight), width):
        matrix, offset = weight[start : start + width].to(dtype), targets[:, None] - start
        column = offset.clamp(0, len(matrix) - 1)
        yield _Tile(slice(start, start + width), matrix, column, column == offset)


def _times(gradient: Tensor, slope: Tensor | float) -> Tensor:
    return gradient if isinstance(slope, float) and slope == 1 else gradient.mul_(slope)


class _Score(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, call: _Call
    ) -> tuple[Tensor, ...]:
        """An online softmax: each sum is of exp(logit - top), and is scaled down when a tile raises `top`."""
        states, kept = hidden.to(call.dtype), []
        target, total, weighted, summed = hidden.new_zeros(4, len(hidden), 1, dtype=torch.float32)
        top, top_word = torch.full_like(target, -1e30), torch.zeros_like(targets)[:, None]
        # A token's gradient is its own direction times one number, so a frozen head can find the direction now,
        # while the probabilities are at hand, and the backward pass needs no logits.
        directions = torch.zeros_like(hidden, dtype=torch.float32) if call.one_pass else None
        for tile in _tiles(weight, targets, call.dtype):
            logits = tile.logits(states, bias, call.shape)
            slope = call.shape.slope(logits) if call.one_pass else 1.0
            target = torch.where(tile.has_target, logits.gather(1, tile.column), target)
            if "mean_logits" in call.statistics:
                summed += logits.sum(1, keepdim=True)
            if "is_top1" in call.statistics:
                highest, word = logits.max(1, keepdim=True)
                top_word = torch.where(highest > top, word + tile.words.start, top_word)
            else:
                highest = logits.amax(1, keepdim=True)
            earlier_top, top = top, torch.maximum(top, highest)
            shrink = (earlier_top - top).exp_()
            if call.keep_logits:
                kept.append(logits)
            shifted = logits - top if call.keep_logits else logits.sub_(top)
            if "entropy" in call.statistics:
                odds = shifted.exp()
                weighted = (weighted + (earlier_top - top) * total) * shrink + shifted.mul_(odds).sum(1, keepdim=True)
            else:
                odds = shifted.exp_()
            total = total * shrink + odds.sum(1, keepdim=True)
            if directions is not None:
                # The target is left out: where it is nearly certain, its part would round away all the others'.
                odds.scatter_(1, tile.column, odds.gather(1, tile.column).masked_fill_(tile.has_target, 0))
                directions.mul_(shrink).add_(product(_times(odds, slope).to(call.dtype), tile.matrix.T))
        log_probs, entropy = target - top - total.log(), total.log() - weighted / total
        if directions is not None:
            own = _times(-log_probs.expm1(), call.shape.slope(target)) * weight[targets].to(call.dtype)
            directions = own - directions / total
        ctx.save_for_backward(hidden, weight, bias, targets, top + total.log(), entropy, directions, *kept)
        ctx.call = call
        ctx.set_materialize_grads(False)
        mean_logits, is_top1 = summed.flatten() / len(weight), top_word.flatten() == targets
        ctx.mark_non_differentiable(mean_logits, is_top1)
        return log_probs.flatten(), entropy.flatten(), mean_logits, is_top1

    @staticmethod
    def backward(ctx: Any, by_log_prob: Tensor | None, by_entropy: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, log_total, entropy, directions, *kept = ctx.saved_tensors
        by_log_prob = torch.zeros_like(entropy) if by_log_prob is None else by_log_prob[:, None]
        if directions is not None and by_entropy is None:
            return (directions * by_log_prob).to(hidden.dtype), None, None, None, None
        call, states = ctx.call, hidden.to(ctx.call.dtype)
        of_hidden = torch.zeros_like(hidden, dtype=torch.float32) if ctx.needs_input_grad[0] else None
        of_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        of_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for n, tile in enumerate(_tiles(weight, targets, call.dtype)):
            logits = kept[n] if kept else tile.logits(states, bias, call.shape)
            logs = logits - log_total
            if by_entropy is None:
                gradient = logs.exp_().mul_(-by_log_prob)
            else:
                gradient = logs.exp().mul_(logs.add_(entropy).mul_(-by_entropy[:, None]).sub_(by_log_prob))
            gradient = _times(
                gradient.scatter_add_(1, tile.column, by_log_prob * tile.has_target), call.shape.slope(logits)
            )
            if of_bias is not None:
                of_bias[tile.words] = gradient.sum(0)
            gradient = gradient.to(call.dtype)
            if of_hidden is not None:
                of_hidden += product(gradient, tile.matrix.T)
            if of_weight is not None:
                of_weight[tile.words] = product(gradient.T, states.T)
        return of_hidden, of_weight, of_bias, None, None

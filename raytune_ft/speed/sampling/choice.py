"""Token sampling: chooses from logits exactly as `generate` does, but for any rows and steps in any order.

`torch.multinomial` draws Exp(1) noise for [rows, vocabulary] and takes the argmax of probability / noise. That
noise doesn't depend on the logits, so each step's can be drawn ahead, in the same order. A token is then a function
of its prefix and its own noise alone, however many tokens were drafted beside it.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from raytune_ft.speed.sampling.options import Options
from raytune_ft.speed.sampling.switches import rng_state, set_rng_state

NOT_A_NUMBER = -1


class Draw(NamedTuple):
    row: int
    step: int
    source: int
    """Which of the logits to choose from."""


class Chooser:
    def __init__(self, options: Options, rows: int, device: torch.device) -> None:
        self._greedy, self._rows, self._device = options.greedy, rows, device
        self._warpers = LogitsProcessorList() if options.greedy else _warpers(options)
        self._noise: dict[int, torch.Tensor] = {}
        self._states = [rng_state(device)]
        """The random state after each number of steps."""

    def choose(self, logits: torch.Tensor, draws: Sequence[Draw]) -> list[int]:
        """A token for each draw, or NOT_A_NUMBER. Waits for the device once."""
        if self._greedy:
            best = _argmax(logits).tolist()
            return [best[draw.source] for draw in draws]
        probabilities = self._warpers(None, logits).softmax(-1)
        by_step = defaultdict(list)
        for draw in draws:
            by_step[draw.step].append(draw)
        ordered = [draw for group in by_step.values() for draw in group]
        indices = torch.tensor(ordered, device=self._device).split([len(group) for group in by_step.values()])
        chosen = [
            _argmax(probabilities[index[:, 2]].div_(self._noise_at(step, logits.shape[1], index[:, 0])))
            for step, index in zip(by_step, indices, strict=True)
        ]
        tokens = dict(zip(ordered, torch.cat(chosen).tolist(), strict=True))
        return [tokens[draw] for draw in draws]

    def passed(self, steps: int) -> None:
        """No row needs the noise of the first `steps` steps any more."""
        self._noise = {step: noise for step, noise in self._noise.items() if step >= steps}

    def finish(self, steps: int) -> None:
        """Takes back the noise that was drawn for draft tokens beyond the longest answer."""
        if not self._greedy:
            set_rng_state(self._device, self._states[steps])

    def _noise_at(self, step: int, vocabulary: int, rows: torch.Tensor) -> torch.Tensor:
        while (drawn := len(self._states) - 1) <= step:
            set_rng_state(self._device, self._states[-1])
            noise = torch.empty(self._rows, vocabulary, dtype=torch.float32, device=self._device)
            self._noise[drawn] = _from_uniform(noise) if noise.is_cpu and _uniform_agrees() else noise.exponential_()
            self._states.append(rng_state(self._device))
        return self._noise[step][rows]


def _argmax(scores: torch.Tensor) -> torch.Tensor:
    # NumPy's is vectorised and torch's is not. Both take the first of equals, and NaN before all else.
    tokens = torch.from_numpy(scores.numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)
    return tokens.masked_fill_(scores.gather(1, tokens[:, None])[:, 0].isnan(), NOT_A_NUMBER)


def _from_uniform(noise: torch.Tensor, generator: torch.Generator | None = None) -> torch.Tensor:
    """`noise.exponential_()` in half the time on a CPU, where that takes its logarithms one by one."""
    for part in noise.view(-1).split(2**15):
        uniform = torch.rand(len(part), dtype=torch.float64, generator=generator)
        part.copy_(uniform.neg_().add_(1).log_())
    return noise.neg_()


@functools.cache
def _uniform_agrees() -> bool:
    """Whether this build of torch makes its exponential noise that way."""
    ours, theirs = torch.Generator().manual_seed(0), torch.Generator().manual_seed(0)
    same = torch.allclose(_from_uniform(torch.empty(999), ours), torch.empty(999).exponential_(generator=theirs))
    return same and torch.equal(ours.get_state(), theirs.get_state())


def _warpers(options: Options) -> LogitsProcessorList:
    """In the order of `generate`."""
    warpers = LogitsProcessorList()
    if options.temperature != 1:
        warpers.append(TemperatureLogitsWarper(float(options.temperature)))
    if options.top_k:
        warpers.append(TopKLogitsWarper(options.top_k))
    if options.top_p < 1:
        warpers.append(TopPLogitsWarper(options.top_p))
    if options.min_p is not None:
        warpers.append(MinPLogitsWarper(options.min_p))
    return warpers

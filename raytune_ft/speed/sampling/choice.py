"""Token sampling, for any rows and steps in any order.

The token with the highest probability / Exp(1) noise is a draw from the distribution; `torch.multinomial` works
that way. The noise doesn't depend on the logits, so a token is a function of its prefix and its own noise alone,
however many tokens were drafted beside it.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from raytune_ft.speed.sampling.options import Options

NOT_A_NUMBER = -1


class SharedNoise:
    """The noise that `generate` would take from torch's random state for a batch: [rows, vocabulary] at each step."""

    def __init__(self, rows: int, device: torch.device) -> None:
        self.rows, self._device = rows, device
        self._steps: dict[int, Tensor] = {}
        self._states = [self._get_state()]
        """The random state after each number of steps."""

    def at(self, step: int, vocabulary: int) -> Tensor:
        while (drawn := len(self._states) - 1) <= step:
            self._set_state(self._states[-1])
            noise = torch.empty(self.rows, vocabulary, dtype=torch.float32, device=self._device)
            self._steps[drawn] = _from_uniform(noise) if noise.is_cpu and _uniform_agrees() else noise.exponential_()
            self._states.append(self._get_state())
        return self._steps[step]

    def passed(self, steps: int) -> None:
        """No row needs the noise of the first `steps` steps any more."""
        self._steps = {step: noise for step, noise in self._steps.items() if step >= steps}

    def finish(self, steps: int) -> None:
        """Takes back the noise that was drawn for draft tokens beyond the longest answer."""
        self._set_state(self._states[steps])

    def _get_state(self) -> Tensor:
        if self._device.type == "cpu":
            return torch.get_rng_state()
        return torch.get_device_module(self._device).get_rng_state(self._device)

    def _set_state(self, state: Tensor) -> None:
        if self._device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(self._device).set_rng_state(state, self._device)


class Draw(NamedTuple):
    options: Options
    noise: SharedNoise | None
    seed: int
    """With shared noise, the row in it."""
    step: int
    source: int
    """Which of the logits to choose from."""


def choose(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """A token for each draw, or NOT_A_NUMBER. It doesn't wait for the device."""

    def choose_alike(draws: list[Draw]) -> Tensor:
        options, noise = draws[0].options, draws[0].noise
        if options.greedy:
            return _argmax(logits)[to_device([draw.source for draw in draws], logits.device)]
        used = {source: place for place, source in enumerate(sorted({draw.source for draw in draws}))}
        scores = logits if len(used) == len(logits) else logits[to_device(list(used), logits.device)]
        probabilities = _warpers(options)(None, scores).softmax(-1)
        draws = [draw._replace(source=used[draw.source]) for draw in draws]
        if noise is None:
            return _by_seed(probabilities, draws)
        return _in_groups(draws, lambda draw: draw.step, functools.partial(_by_shared_noise, probabilities, noise))

    return _in_groups(draws, lambda draw: (draw.options, draw.noise), choose_alike)


def to_device(values: Any, device: torch.device) -> Tensor:
    """A list or an array, copied without waiting for the device's earlier work where that is safe."""
    return torch.from_numpy(np.asarray(values)).to(device, non_blocking=device.type == "cuda")


def _in_groups(draws: Sequence[Draw], key: Callable[[Draw], Hashable], pick: Callable[[list[Draw]], Tensor]) -> Tensor:
    """Gives `pick` the draws of each key at once, and puts its tokens back in the order of `draws`."""
    groups = defaultdict(list)
    for place, draw in enumerate(draws):
        groups[key(draw)].append(place)
    tokens = [pick([draws[place] for place in places]) for places in groups.values()]
    if len(tokens) == 1:
        return tokens[0]
    return torch.cat(tokens)[to_device(np.argsort(np.concatenate(list(groups.values()))), tokens[0].device)]


def _by_shared_noise(probabilities: Tensor, noise: SharedNoise, draws: list[Draw]) -> Tensor:
    sources, rows = to_device([(draw.source, draw.seed) for draw in draws], probabilities.device).T
    step = noise.at(draws[0].step, probabilities.shape[1])
    return _argmax(probabilities.index_select(0, sources).div_(step.index_select(0, rows)))


def _by_seed(probabilities: Tensor, draws: list[Draw]) -> Tensor:
    """Draws a part of the vocabulary and then a token in it, which takes 2 √vocabulary random numbers."""
    vocabulary, device = probabilities.shape[1], probabilities.device
    side = math.isqrt(vocabulary - 1) + 1
    parts = torch.nn.functional.pad(probabilities, (0, side**2 - vocabulary)).view(-1, side, side)
    streams = [np.random.default_rng([draw.step, draw.seed % 2**64]) for draw in draws]
    noise = to_device(np.array([stream.standard_exponential((2, side)) for stream in streams], np.float32), device)
    sources = to_device([draw.source for draw in draws], device)
    part = _argmax(parts.sum(2)[sources] / noise[:, 0])
    tokens = part * side + _argmax(parts[sources, part] / noise[:, 1])
    return tokens.clamp_(min=NOT_A_NUMBER)


def _argmax(scores: Tensor) -> Tensor:
    # NumPy's is vectorised and torch's is not. Both take the first of equals, and NaN before all else.
    tokens = torch.from_numpy(scores.numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)
    return tokens.masked_fill_(scores.gather(1, tokens[:, None])[:, 0].isnan(), NOT_A_NUMBER)


def _from_uniform(noise: Tensor, generator: torch.Generator | None = None) -> Tensor:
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

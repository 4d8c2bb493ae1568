"""Gymnasium's observations and actions as text, where no adapter says otherwise."""

import json
import re
from collections.abc import Mapping
from copy import deepcopy
from random import Random
from typing import Any

import numpy as np
from gymnasium import spaces

from raytune_ft.core.answers import after_thinking
from raytune_ft.core.errors import InputError
from raytune_ft.envs.adapters.text import PlainText, first_json

_DECIMALS = 3
_MOST_NUMBERS = 1000
_MOST_CONSTANT_ANSWERS = 8


def text_of(space: Any, names: list[str] | None) -> "SpaceText":
    if isinstance(space, spaces.Discrete):
        return _Choice(space, names)
    if names:
        raise InputError(f"`actions` names the actions of a Discrete space, and this one is {space}")
    is_array = isinstance(space, spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary)
    return _Numbers(space) if is_array else SpaceText(space)


class SpaceText(PlainText):
    """For a Text space. Any other that has no subclass here needs the adapter's `action`."""

    def __init__(self, space: Any) -> None:
        self._space = space

    def show(self, observation: Any) -> str:
        return observation if isinstance(observation, str) else json.dumps(_rounded(observation), default=str)

    def how_to_answer(self) -> str:
        if not isinstance(self._space, spaces.Text):
            raise InputError(f"actions of the space {self._space} need an `adapter` with an `action` method")
        return ""

    def read(self, answer: str) -> Any:
        try:
            return self.accept(self._parse(answer))
        except ValueError:
            return None

    def accept(self, action: Any) -> Any:
        if action is None or not self._space.contains(action):
            raise ValueError(f"is not in the action space {self._space}")
        return action

    def first_action(self) -> Any:
        return self._sample(0)

    def constant_answers(self) -> dict[str, str]:
        return {"one constant action": self._write(self.first_action())}

    def any_answer(self, rng: Random) -> str:
        return self._write(self._sample(rng.getrandbits(32)))

    def _sample(self, seed: int) -> Any:
        space = deepcopy(self._space)  # the environment may draw from its own
        space.seed(seed)
        return space.sample()

    def _parse(self, answer: str) -> Any:
        return after_thinking(answer).strip() or None

    def _write(self, action: Any) -> str:
        return self.show(action)


class _Choice(SpaceText):
    """An answer must name exactly one action."""

    def __init__(self, space: Any, names: list[str] | None) -> None:
        super().__init__(space)
        self._first = int(space.start)
        self._names = names or [str(self._first + place) for place in range(space.n)]
        if len(self._names) != space.n:
            raise InputError(f"`actions` has {len(self._names)} names, and the environment {space.n} actions")
        self._actions = {name.lower(): self._first + place for place, name in enumerate(self._names)}
        either = "|".join(map(re.escape, sorted(self._actions, key=len, reverse=True)))
        self._named = re.compile(rf"(?<![\w-])(?<!\d\.)(?:{either})(?!\w|\.\d)")

    def how_to_answer(self) -> str:
        return f"Answer with one of these and nothing else: {', '.join(self._names)}"

    def accept(self, action: Any) -> Any:
        return super().accept(self._actions.get(action.lower()) if isinstance(action, str) else action)

    def first_action(self) -> int:
        return self._first

    def constant_answers(self) -> dict[str, str]:
        return {f"always {name}": name for name in self._names[:_MOST_CONSTANT_ANSWERS]}

    def _parse(self, answer: str) -> str | None:
        named = set(self._named.findall(after_thinking(answer).lower()))
        return named.pop() if len(named) == 1 else None

    def _write(self, action: Any) -> str:
        return self._names[int(action) - self._first]


class _Numbers(SpaceText):
    def __init__(self, space: Any) -> None:
        super().__init__(space)
        if isinstance(space, spaces.Box):
            self._low, self._high = space.low, space.high
        elif isinstance(space, spaces.MultiDiscrete):
            self._low, self._high = space.start, space.start + space.nvec - 1
        else:
            self._low, self._high = np.zeros(space.shape, space.dtype), np.ones(space.shape, space.dtype)
        self._is_whole = not np.issubdtype(space.dtype, np.floating)

    def how_to_answer(self) -> str:
        numbers = "whole numbers" if self._is_whole else "numbers"
        return f"Answer with a JSON list of {numbers}, from {self._write(self._low)} to {self._write(self._high)}"

    def accept(self, action: Any) -> Any:
        given = np.asarray(action)
        with np.errstate(all="ignore"):
            cast = given.astype(self._space.dtype) if given.dtype.kind in "biuf" else None
        fits = cast is not None and np.isfinite(cast).all() and (not self._is_whole or np.array_equal(cast, given))
        return super().accept(cast if fits else None)

    def first_action(self) -> Any:
        return np.clip(np.zeros_like(self._low), self._low, self._high).astype(self._space.dtype)

    def _parse(self, answer: str) -> Any:
        return first_json(answer, "[")


def _rounded(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        if value.size > _MOST_NUMBERS:
            raise InputError(f"{value.size:,} numbers are too many to show; give an `adapter` with a `prompt` method")
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _rounded(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(each) for each in value]
    return round(value, _DECIMALS) + 0.0 if isinstance(value, float) else value

"""Notices an environment that gives other turns for the same task, seed and answers."""

import hashlib
import json
import math
import threading
from collections import OrderedDict
from typing import NamedTuple, Self

from raytune_ft.core.errors import RunError
from raytune_ft.envs.interface import Messages, Turn

_REMEMBERED_TURNS = 100_000


class NotReproducible(RunError):
    @classmethod
    def at(cls, name: str, task: str, seed: int, steps: int, change: str) -> Self:
        when = f"after the same {steps} answer(s)" if steps else "at the start"
        return cls(
            f"{name} is not reproducible: for task {task} and seed {seed}, {change} {when}. Episodes are replayed, "
            "so its rewards would be wrong. Draw all its randomness from the seed that reset is given, and keep "
            "ids and times out of its prompts"
        )


class Trace(NamedTuple):
    """What must come out the same."""

    prompt: str  # a digest
    done: bool
    valid: bool
    numbers: tuple[float, float, float]


def trace(turn: Turn) -> Trace:
    numbers = (float(turn.reward), float(turn.score or 0), float(turn.outlook or 0))
    return Trace(prompt_digest(turn.prompt), bool(turn.done), bool(turn.valid), numbers)


def prompt_digest(prompt: Messages) -> str:
    return hashlib.sha256(json.dumps(prompt, sort_keys=True, default=str).encode()).hexdigest()[:12]


def difference(before: Trace, now: Trace) -> str | None:
    if before.prompt != now.prompt:
        return "it gave two different prompts"
    for name, first, second in zip(("reward", "score", "outlook"), before.numbers, now.numbers, strict=True):
        if not math.isclose(first, second, rel_tol=1e-6, abs_tol=1e-6):
            return f"its {name} was once {first:g} and once {second:g}"
    if before.done != now.done:
        return "it once ended and once went on"
    return None if before.valid == now.valid else "the last answer was once valid and once not"


class Witness:
    """Follows one episode, and compares each turn with any that this process has met in the same state."""

    _met: OrderedDict[bytes, Trace] = OrderedDict()  # noqa: RUF012
    _lock = threading.Lock()

    def __init__(self, world: str) -> None:
        self._path = hashlib.sha256(world.encode())

    def compare(self, answer: str | None, turn: Turn) -> str | None:
        """`answer` is what led to the turn; None for the first."""
        self._path.update(json.dumps(answer).encode())
        state, now = self._path.digest(), trace(turn)
        with self._lock:
            before = self._met.setdefault(state, now)
            self._met.move_to_end(state)
            if len(self._met) > _REMEMBERED_TURNS:
                self._met.popitem(last=False)
        return difference(before, now)

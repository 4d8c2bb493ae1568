"""Scores a worker's finished groups while the others are still being generated."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from raytune_ft.core.errors import InputError, RunError

Answer = TypeVar("Answer")
Scored = TypeVar("Scored")


class EarlyScoring(Generic[Answer, Scored]):
    """It makes one call at a time, so that groups which end meanwhile are scored together, as the last ones are.

    `count` is how many answers this worker will add.
    """

    def __init__(self, score: Callable[[list[list[Answer]]], Future[list[Scored]]], size: int, count: int) -> None:
        self._score, self._size, self._unfinished = score, size, count
        self._groups: dict[int, dict[int, Answer]] = defaultdict(dict)
        self._calls: list[tuple[list[int], Future[list[Scored]]]] = []

    def add(self, place: int, answer: Answer) -> None:
        """`place` counts over all workers. A group that several of them share is never complete here."""
        self._groups[place // self._size][place] = answer
        self._unfinished -= 1
        complete = [number for number, group in self._groups.items() if len(group) == self._size]
        if complete and self._unfinished and (not self._calls or self._calls[-1][1].done()):
            groups = [self._groups.pop(number) for number in complete]
            self._calls.append((complete, self._score([[group[at] for at in sorted(group)] for group in groups])))

    def results(self) -> dict[int, Scored] | Exception:
        """By each group's number. A failure is returned, to be handed to every worker."""
        try:
            return {
                number: one for numbers, call in self._calls for number, one in zip(numbers, call.result(), strict=True)
            }
        except (InputError, RunError) as error:
            return error

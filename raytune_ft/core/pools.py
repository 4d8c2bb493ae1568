"""Where simulators, scorers and tools run: in Ray actors during a job, in this process for a command or a test."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol


class Pool(Protocol):
    """Copies of one service. They keep nothing that a call depends on, so any copy can take any item."""

    def submit(self, method: str, items: Sequence[Any]) -> Future[list[Any]]:
        """Calls `service.method(some_items)` on the copies. The future holds one result per item, in order.

        Items with the same `lane` go to the same copy, call after call.
        """
        ...


class ActorLost(Exception):
    """What an actor or a server held is gone, and the work that it was given may or may not have been done."""


class StatefulPool(Pool, Protocol):
    """Its copies can be told apart, so that a conversation stays with one."""

    @property
    def size(self) -> int: ...

    def submit_to(self, copy: int, method: str, items: Sequence[Any]) -> Future[list[Any]]:
        """The call is never repeated: where the copy dies, the future raises ActorLost."""
        ...


class InProcessPool:
    size = 1

    def __init__(self, make_service: Callable[[], Any]) -> None:
        self._service = make_service()

    def submit(self, method: str, items: Sequence[Any]) -> Future[list[Any]]:
        done: Future[list[Any]] = Future()
        done.set_result(getattr(self._service, method)(list(items)))
        return done

    def submit_to(self, copy: int, method: str, items: Sequence[Any]) -> Future[list[Any]]:
        return self.submit(method, items)

"""Where simulators and scorers run: in Ray actors during a job, in this process for a command or a test."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol


class Pool(Protocol):
    """Copies of one service. They keep nothing that a call depends on, so any copy can take any item."""

    def submit(self, method: str, items: Sequence[Any]) -> Future[list[Any]]:
        """Calls `service.method(some_items)` on the copies. The future holds one result per item, in order."""
        ...


class InProcessPool:
    def __init__(self, make_service: Callable[[], Any]) -> None:
        self._service = make_service()

    def submit(self, method: str, items: Sequence[Any]) -> Future[list[Any]]:
        done: Future[list[Any]] = Future()
        done.set_result(getattr(self._service, method)(list(items)))
        return done

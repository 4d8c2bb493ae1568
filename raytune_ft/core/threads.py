"""Work that waits on something else, several items at a time."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_at_once(
    work: Callable[[Item], Result], items: Sequence[Item], concurrency: int, *, finish_started: bool = True
) -> list[Result]:
    """After a failure or Ctrl-C, what has not started never does, and the rest is waited for only if asked."""
    if concurrency == 1 or len(items) < 2:
        return [work(item) for item in items]
    threads = ThreadPoolExecutor(concurrency)
    try:
        return list(threads.map(work, items))
    finally:
        threads.shutdown(wait=finish_started, cancel_futures=True)

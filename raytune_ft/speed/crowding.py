"""Keeps torch's CPU threads from spinning while other programs want the cores.

Between two operators an OpenMP thread spins for milliseconds. On an idle machine that is the quickest way to wait.
On a busy one it uses up its turn on the core, while the thread that it waits for has none.
"""

import ctypes
import os
import threading
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from raytune_ft.core.threads import every

_LOOK_EVERY = 0.2  # seconds
_CROWDED = 0.1  # the share of its runnable time that a thread spends waiting for a core
_PAUSE_SOFT = 1


def yielding_when_crowded() -> AbstractContextManager[None]:
    """Watches the calling thread, on Linux with GNU OpenMP. The number of threads, and so every result, stays."""
    statistics = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
    yielding, ran, waited = False, 0, 0

    def look() -> None:
        nonlocal yielding, ran, waited
        with suppress(OSError):  # another system, or torch is not imported yet
            ran_before, waited_before = ran, waited
            ran, waited = _times(statistics)
            crowded = waited - waited_before > _CROWDED * (ran - ran_before + waited - waited_before)
            if crowded != yielding:
                _set_yielding(crowded)
                yielding = crowded

    return every(_LOOK_EVERY, look)


def _times(statistics: Path) -> list[int]:
    """How long a thread has run, and how long it has waited for a core."""
    return [int(field) for field in statistics.read_text().split()[:2]]


def _set_yielding(yielding: bool) -> None:
    """libgomp reads GOMP_SPINCOUNT only once, but it hardly spins while it has more threads than there are CPUs.

    So this thread keeps a team of sleeping ones. The team also ends when this thread does.
    """
    openmp = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    if yielding:
        nothing = ctypes.CDLL(None).free  # of a null pointer
        openmp.GOMP_parallel(nothing, None, len(os.sched_getaffinity(0)) + 1, 0)
    else:
        openmp.omp_pause_resource_all(_PAUSE_SOFT)

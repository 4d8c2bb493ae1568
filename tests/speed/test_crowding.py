import os
import sys
import time
from pathlib import Path

import pytest
import torch

from raytune_ft.speed import crowding

THREADS = Path("/proc/self/task")


@pytest.mark.skipif(sys.platform != "linux" or "OpenMP" not in torch.__config__.show(), reason="needs GNU OpenMP")
def test_openmp_gets_more_threads_than_cpus_only_while_the_machine_is_crowded(monkeypatch):
    times, waits = [0, 0], [0]

    def made_up_times(statistics):
        times[:] = times[0] + 100, times[1] + waits[0]
        return times

    def comes_to(count):
        deadline = time.monotonic() + 20
        while len(set(THREADS.iterdir()) - before) != count and time.monotonic() < deadline:
            time.sleep(0.01)
        return time.monotonic() < deadline

    monkeypatch.setattr(crowding, "_times", made_up_times)
    monkeypatch.setattr(crowding, "_LOOK_EVERY", 0.01)
    before, cpus = set(THREADS.iterdir()), len(os.sched_getaffinity(0))
    with crowding.yielding_when_crowded():
        for waits[0], threads in ((50, 1 + cpus), (2, 1), (50, 1 + cpus)):
            assert comes_to(threads)
    assert comes_to(0)

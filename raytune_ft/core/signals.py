"""Signal handlers: SIGINT, SIGTERM and SIGHUP ask for a stop, which a stage answers with a checkpoint."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from raytune_ft.core.errors import Interrupted

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_ECHO_SECONDS = 0.5  # `timeout` and some shells send one signal twice: to the process, and to its group


@contextmanager
def handlers_kept() -> Iterator[None]:
    """Undoes the handlers that are set in the block. Ray's own would end the cluster, or exit 0."""
    before = {number: signal.getsignal(number) for number in _SIGNALS}
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)  # None: it was set from C


class StopSignals:
    def __init__(self) -> None:
        self.received: int | None = None
        self._patient = False
        self._echoes_until = 0.0

    @contextmanager
    def caught(self) -> Iterator[None]:
        """In this block a signal raises Interrupted, so that everything is cleaned up on the way out."""
        with handlers_kept():
            if threading.current_thread() is threading.main_thread():
                for number in _SIGNALS:
                    if not (number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN):  # nohup
                        signal.signal(number, self._handle)
            yield

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """In this block the first signal is only noted, and raised at the end. A second one doesn't wait."""
        self._patient = True
        try:
            yield
        except Interrupted:
            if self.received is None:
                raise
        finally:
            self._patient = False
        if self.received is not None:
            raise Interrupted(self.received)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if time.monotonic() < self._echoes_until:
            return
        self._echoes_until = time.monotonic() + _ECHO_SECONDS
        first, self.received = self.received is None, number
        if not (first and self._patient):
            raise Interrupted(number)

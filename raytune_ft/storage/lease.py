"""A lease: the lock on a URI. Its holder keeps rewriting a file, and a file that stands still may be taken over.

Each contender writes a file of its own and then looks for others, so two can't both find themselves alone. That needs
no conditional write, and no agreement between clocks.
"""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from raytune_ft.core.errors import InputError
from raytune_ft.core.threads import every
from raytune_ft.storage.remote import Remote, StorageError

LEASES = "leases"
_BEAT_SECONDS = 3.0
_LAPSE_SECONDS = 20.0
_LONG_DEAD_SECONDS = 600  # more than two machines' clocks differ by


def is_leased(folder: Path) -> bool:
    """By the copies of the leases in a mirror."""
    with suppress(FileNotFoundError):
        return any(_age(file.read_bytes()) < _LAPSE_SECONDS for file in (folder / LEASES).glob("[!.]*"))
    return False


@dataclass(frozen=True)
class Lease:
    remote: Remote
    holder: str

    def is_held(self) -> bool:
        return self.remote.entry(self._name) is not None

    @contextmanager
    def held(self, seat: str) -> Iterator[None]:
        """`seat` names a local lock that the caller holds: whoever left a lease from the same seat is dead."""

        def renew() -> None:
            if self.is_held():
                self._beat(seat)

        self._beat(seat)
        try:
            self._outwait_others(seat)
            with every(_BEAT_SECONDS, renew):
                yield
        finally:
            with suppress(StorageError):  # it lapses by itself
                self.remote.remove(self._name)

    @property
    def _name(self) -> str:
        return f"{LEASES}/{self.holder}"

    def _beat(self, seat: str) -> None:
        self.remote.write(self._name, json.dumps({"seat": seat, "time": time.time()}).encode())

    def _outwait_others(self, seat: str) -> None:
        names = {f"{LEASES}/{name}" for name in self.remote.files(LEASES)} - {self._name}
        first = {name: text for name in names if (text := self.remote.read(name))}
        watched = {
            name for name, text in first.items() if seat.encode() not in text and _age(text) < _LONG_DEAD_SECONDS
        }
        deadline, is_alive = time.monotonic() + _LAPSE_SECONDS, False
        while watched and not is_alive and time.monotonic() < deadline:
            time.sleep(_BEAT_SECONDS / 6)
            now = {name: text for name in watched if (text := self.remote.read(name))}
            watched, is_alive = set(now), any(text != first[name] for name, text in now.items())
        if not is_alive:
            for name in names:
                self.remote.remove(name)
        if is_alive or not self.is_held():
            raise InputError(f"another run is using {self.remote}; wait, or choose another --out")


def _age(lease: bytes) -> float:
    try:
        return time.time() - float(json.loads(lease)["time"])
    except (ValueError, KeyError, TypeError):
        return float("inf")

"""A local folder that stands for one at a URI. Libraries work in it, and what they change is sent on request."""

import logging
import os
import re
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from filelock import FileLock

from raytune_ft.core.digests import digest_of
from raytune_ft.core.errors import RunError
from raytune_ft.core.files import cache_folder, read_json, write_json
from raytune_ft.storage.remote import Entry, Remote

logger = logging.getLogger(__name__)
Choice = Callable[[PurePosixPath], bool]  # by the name below the folder that is being synced

_RECORDS = {"result.json", "run.json", "sweep.json"}  # each vouches for other files, so it goes after them
_HALF_SENT = ".sending"
_PRIVATE = re.compile(r"\.(locks?|mark|tune|merging|attempt-\w+|.*\.partial)")  # never sent, and never undone by a pull
_SMALL_BYTES = 64 << 10  # rewritten often, also within one tick of the storage's clock, so always fetched afresh
_AT_ONCE = 8
_PAUSE_SECONDS = 2.0


def everything(_: PurePosixPath) -> bool:
    return True


def nothing(_: PurePosixPath) -> bool:
    return False


class Mirror:
    """It sends and fetches whole files, and remembers which it has."""

    def __init__(self, remote: Remote, path: Path, guard: Callable[[], None] = lambda: None) -> None:
        self.remote, self.path = remote, path
        self.guard = guard  # is called before anything is changed there, and raises if that is no longer ours to do
        self._synced: dict[Path, tuple[int, int, int]] = {}

    @classmethod
    def of(cls, remote: Remote, user: str, guard: Callable[[], None] = lambda: None) -> "Mirror":
        """Each kind of user has its own, since a pull would undo what another has not yet sent."""
        return cls(remote, cache_folder().resolve() / "mirrors" / f"{remote.key}-{user}", guard)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mirror, (self.remote, self.path)

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def mark(self) -> str:
        """The same for all who work in this very folder, and for nobody else."""
        with self._alone_in(self.path):
            if read_json(file := self.path / ".mark") is None:
                write_json(file, uuid.uuid4().hex)
        return f"{socket.gethostname()}-{read_json(file)}"

    def pull(self, folder: Path, wanted: Choice = everything, named: Choice = nothing) -> None:
        """Makes the wanted files as they are there. Those that are only `named` get an empty file in their place."""
        with self._alone_in(folder):
            there = _without_half_sent(self.remote.files(self.name_of(folder)))
            for file in _files(folder, lambda name: name not in there and (wanted(name) or named(name))):
                file.unlink(missing_ok=True)
                with suppress(OSError):
                    os.removedirs(file.parent)
            for name in there:
                if not wanted(name) and named(name) and not (folder / name).exists():
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).touch()
            _each(lambda name: self._fetch(folder / name, there[name]), filter(wanted, there))

    def push(self, folder: Path, wanted: Choice = everything) -> None:
        """Sends what is new or changed, then the records, and last deletes what was synced and is gone."""
        with self._alone_in(folder):
            changed = self._changed(folder, wanted)
            known = (file for file in list(self._synced) if file.is_relative_to(folder))
            gone = [file for file in known if wanted(PurePosixPath(file.relative_to(folder))) and not file.exists()]
            if changed or gone:
                self.guard()
            _each(self._send, (file for file in changed if file.name not in _RECORDS))
            _each(self._send, (file for file in changed if file.name in _RECORDS))
            for file in gone:
                self.remote.remove(self.name_of(file))
                del self._synced[file]

    def push_whole(self, folder: Path) -> None:
        """For files that only make sense together. If this is cut off, a pull finds none of them."""
        if not (changed := self._changed(folder, everything)):
            return
        self.guard()
        mark = self.name_of(folder / _HALF_SENT)
        self.remote.write(mark, b"")
        _each(self._send, changed)
        for name in self.remote.files(self.name_of(folder)):
            if name != _HALF_SENT and not (folder / name).exists():
                self.remote.remove(self.name_of(folder / name))
        self.remote.remove(mark)

    def remove(self, path: Path) -> None:
        """A file or a folder, both here and there."""
        self.guard()
        if self.remote.entry(self.name_of(path)):
            self.remote.remove(self.name_of(path))
        else:
            self.remote.remove_folder(self.name_of(path))
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)

    def _changed(self, folder: Path, wanted: Choice) -> list[Path]:
        changed = []
        for file in _files(folder, wanted):
            with suppress(FileNotFoundError):
                if self._synced.get(file) != _state(file.stat()):
                    changed.append(file)
        return changed

    def _send(self, file: Path) -> None:
        sent = self.remote.upload(file, self.name_of(file))
        self._synced[file] = _state(sent)
        is_still = sent.st_size >= _SMALL_BYTES and _state(file.stat()) == _state(sent)
        if is_still and (entry := self.remote.entry(self.name_of(file))):
            os.utime(file, (entry.seconds, entry.seconds))  # so that the next stage on this node needn't fetch it
            self._synced[file] = (sent.st_size, entry.seconds * 10**9, sent.st_ino)

    def _fetch(self, file: Path, entry: Entry) -> None:
        here = _state(file.stat())[:2] if file.exists() else None
        with suppress(FileNotFoundError):  # deleted since it was listed
            if entry.size < _SMALL_BYTES or here != (entry.size, entry.seconds * 10**9):
                self.remote.download(self.name_of(file), file)
                os.utime(file, (entry.seconds, entry.seconds))
            self._synced[file] = _state(file.stat())

    def _alone_in(self, folder: Path) -> FileLock:
        (locks := self.path / ".locks").mkdir(parents=True, exist_ok=True)
        return FileLock(locks / digest_of(self.name_of(folder))[:16])


class Paced:
    """Does something every few seconds, and takes at most a tenth of the time. The storage may fail for a while."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action, self._due = action, 0.0

    def tick(self) -> None:
        if (began := time.monotonic()) >= self._due:
            try:
                self._action()
            except (RunError, OSError) as error:
                logger.warning("%s; trying again", error)
            now = time.monotonic()
            self._due = now + max(_PAUSE_SECONDS, 9 * (now - began))

    @contextmanager
    def in_background(self) -> Iterator[None]:
        ended = threading.Event()

        def keep_on() -> None:
            while not ended.wait(_PAUSE_SECONDS / 10):
                self.tick()

        thread = threading.Thread(target=keep_on, daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()


def _state(facts: os.stat_result) -> tuple[int, int, int]:
    return facts.st_size, facts.st_mtime_ns, facts.st_ino


def _files(folder: Path, chosen: Choice) -> list[Path]:
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not _PRIVATE.fullmatch(name)]
        found += [Path(parent, name) for name in names if not _PRIVATE.fullmatch(name)]
    return [file for file in found if chosen(PurePosixPath(file.relative_to(folder)))]


def _without_half_sent(listed: dict[str, Entry]) -> dict[PurePosixPath, Entry]:
    entries = {PurePosixPath(name): entry for name, entry in listed.items()}
    half_sent = {name.parent for name in entries if name.name == _HALF_SENT}
    return {name: entry for name, entry in entries.items() if half_sent.isdisjoint(name.parents)}


def _each(action: Callable[[Any], None], items: Iterable[Any]) -> None:
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(action, items))

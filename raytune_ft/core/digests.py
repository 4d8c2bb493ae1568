"""Content digests, from which stage keys and cache names are made."""

import hashlib
import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from raytune_ft.core.files import cache_folder, write_atomically

_WORTH_REMEMBERING_BYTES = 32 << 20
_CLOCK_TICK_NS = 2 * 10**9


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    """The SHA-256 of a file. A large file is read again only once it has been touched."""
    stat = path.stat()
    # A file written within the file system's last clock tick could change again under the same times.
    if stat.st_size < _WORTH_REMEMBERING_BYTES or time.time_ns() - stat.st_ctime_ns < _CLOCK_TICK_NS:
        return _read_digest(path)
    identity = [os.fspath(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    note = cache_folder() / "digests" / digest_of(identity)
    with suppress(OSError):
        return note.read_text()
    digest = _read_digest(path)
    with suppress(OSError):
        write_atomically(note, digest)
    return digest


def _read_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

"""What lets `predict` resume, and tell its own earlier output from a file that it must not replace."""

import fcntl
import glob
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from raytune_ft.core.digests import digest_of, file_digest
from raytune_ft.core.errors import InputError
from raytune_ft.core.files import cache_folder, read_json, write_json

FORMAT = 1


class PredictionLog:
    """The answers so far, a line for each batch, in a hidden file beside the output. Its name holds its key.

    So an attempt with another model, input or settings neither takes these answers nor loses them.
    """

    def __init__(self, out: Path, key: str) -> None:
        self._out, self.key = out, digest_of([FORMAT, key])[:16]
        self._path = out.with_name(f".{out.name}.{self.key}.answers")
        self._record = cache_folder() / "predictions" / f"{digest_of(str(out))}.json"
        self._file: IO[bytes]

    def earlier_output(self) -> dict[str, Any] | None:
        """The record of the output that is there, if one is. Raises InputError unless `predict` wrote it just so."""
        if not self._out.exists() or (self._out.is_file() and not self._out.stat().st_size):
            return None
        record = read_json(self._record) or {}
        if not (self._out.is_file() and record.get("digest") == file_digest(self._out)):
            why = "has been changed since `predict` wrote it" if record else "is there already"
            raise InputError(f"{self._out} {why}; move it away, or name another file with --out")
        return record

    def other_attempts(self) -> list[Path]:
        logs = self._out.parent.glob(f".{glob.escape(self._out.name)}.{'?' * 16}.answers")
        return [log for log in logs if log != self._path]

    @contextmanager
    def opened(self) -> Iterator[int]:
        """Yields the number of batches that it holds. A line that a crash cut short is taken off."""
        with self._path.open("a+b") as self._file:
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another `predict` is writing {self._out}") from None
            self._file.seek(0)
            batches = size = 0
            for line in self._file:
                if line.endswith(b"\n"):
                    batches, size = batches + 1, size + len(line)
            self._file.truncate(size)
            try:
                yield batches
            finally:
                if not os.fstat(self._file.fileno()).st_size:
                    self._path.unlink(missing_ok=True)

    def add(self, answers: list[dict[str, Any]]) -> None:
        self._file.write(json.dumps(answers).encode() + b"\n")
        self._file.flush()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._file.seek(0)
        for line in self._file:
            yield from json.loads(line)

    def record_output(self, written: Path, counts: dict[str, Any]) -> None:
        """Before `written` takes the output's place, so that no crash leaves an output without its record."""
        write_json(self._record, {"format": FORMAT, "key": self.key, "digest": file_digest(written), "counts": counts})

    def remove(self) -> None:
        for log in (self._path, *self.other_attempts()):
            log.unlink(missing_ok=True)

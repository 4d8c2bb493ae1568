"""Lines of a text file, however it was compressed, encoded or ended."""

import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from raytune_ft.core.errors import InputError
from raytune_ft.data.columns import BadRow, Dropped

MAX_ROW_CHARACTERS = 16_000_000
TOO_LARGE = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"

# What every format's reader yields: a line number, and the row there or why it is left out.
Parsed = tuple[int, dict[str, Any] | BadRow | Dropped]

_DOCUMENT_CHARACTERS = 100_000
_UNDECODED = re.compile("[\udc80-\udcff]")
_NOT_TEXT = {
    b"version https://git-lfs": "is a Git LFS pointer, not the data; run `git lfs pull`",
    b"PK\x03\x04": "is a zip archive or a spreadsheet; unpack it, or save it as CSV",
    b"PAR1": "is a Parquet file; name it .parquet",
}


@contextmanager
def open_text(file: Path, encoding: str | None) -> Iterator[IO[str]]:
    """Bytes that don't decode are kept as surrogates, so that `decoding_fault` can name their line."""
    try:
        # Opened without its name, so that the content decides: a download is often unpacked and keeps its .gz.
        with open(os.open(file, os.O_RDONLY), "rb") as raw, xopen(raw, "rb", threads=0) as stream:  # noqa: PTH123
            head = stream.read(32)
            stream.seek(0)
            for start, cause in _NOT_TEXT.items():
                if head.startswith(start):
                    raise InputError(f"{file} {cause}")
            found = json.detect_encoding(head)  # of any Unicode text. A byte-order mark outweighs the setting.
            encoding = found if found in ("utf-8-sig", "utf-16", "utf-32") else encoding or found
            yield io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    except InputError:
        raise
    except Exception as error:  # each decompressor has errors of its own
        raise InputError(f"{file} can't be read: {error}") from error


def lines_of(text: IO[str], file: Path) -> Iterator[str]:
    number = 0
    while line := text.readline(MAX_ROW_CHARACTERS + 2):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS + 1:
            raise InputError(f"{file}, line {number}: {TOO_LARGE}")
        yield line.removeprefix("\ufeff")  # files that were joined keep their marks


def decoding_fault(text: str) -> BadRow | None:
    if not text.isascii() and (found := _UNDECODED.search(text)):
        return BadRow(
            f"the byte 0x{ord(found[0]) - 0xDC00:02x} is not valid in the file's encoding; "
            "save it as UTF-8, or name its encoding, as in `encoding: cp1252`"
        )
    return None


def read_text(file: Path, encoding: str | None, unit: str) -> Iterator[Parsed]:
    """One row per line, paragraph or file. A long file is parted at a blank line, so that it needn't fit in memory."""
    with open_text(file, encoding) as text:
        gathered: list[str] = []
        first = size = 0
        for number, line in enumerate(lines_of(text, file), start=1):
            blank = line.isspace() or not line
            if fault := decoding_fault(line):
                yield number, fault
            elif gathered or not blank:
                first = first if gathered else number
                gathered.append(line)
                size += len(line)
            at_break = blank and (unit == "paragraph" or size > _DOCUMENT_CHARACTERS)
            if gathered and (unit == "line" or at_break or size > 3 * _DOCUMENT_CHARACTERS):
                yield first, {"text": "".join(gathered).rstrip()}
                gathered, size = [], 0
        if gathered:
            yield first, {"text": "".join(gathered).rstrip()}

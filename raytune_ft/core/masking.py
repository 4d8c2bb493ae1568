"""Masks secrets in messages and logs, where a library or a plug-in may have repeated them."""

import logging
import mmap
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import quote, unquote

from raytune_ft.core.credentials import is_secret_variable, swap_in_urls

PLACEHOLDER = "<secret>"
VARIABLE_PREFIX = "RAYTUNE_FT_SECRET_"  # of the variables that take over the secrets which a job file spells out
_SHORTEST_MASKED = 6  # a shorter value would blank out ordinary words and metrics
_variables: set[str] = set()


def mask_variable(name: str) -> None:
    """From now on, in this process. One that is named like a secret is masked anyway."""
    _variables.add(name)


def masked(text: str, variables: Mapping[str, str] | None = None) -> str:
    """`variables` are those of another process, beside this one's."""
    for value, name in (_known(os.environ) | _known(variables or {})).items():
        text = text.replace(value, PLACEHOLDER if name.startswith(VARIABLE_PREFIX) else f"<{name}>")
    return swap_in_urls(text, lambda login: login if "${env:" in login else PLACEHOLDER)


def mask_file(file: Path) -> None:
    """In place and byte for byte, so that others can go on appending to it."""
    if not (values := _known(os.environ)) or not file.stat().st_size:
        return
    with file.open("r+b") as opened:
        with mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
            pattern = b"|".join(re.escape(os.fsencode(value)) for value in values)
            spans = [found.span() for found in re.finditer(pattern, content)]
        for start, end in spans:
            opened.seek(start)
            opened.write(b"*" * (end - start))


class MaskingStream:
    """Stands in for sys.stdout or sys.stderr, to which Ray also prints what its workers and actors do."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(masked(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class MaskingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return masked(super().format(record))


def _known(variables: Mapping[str, str]) -> dict[str, str]:
    """Each spelling of each secret, the longest first, with its variable."""
    found = {
        spelling: name
        for name in sorted(variables)
        if name in _variables or name.startswith(VARIABLE_PREFIX) or _looks_secret(name, variables)
        for spelling in _spellings(variables[name].strip())
        if len(spelling) >= _SHORTEST_MASKED
    }
    return dict(sorted(found.items(), key=lambda secret: -len(secret[0])))


def _looks_secret(name: str, variables: Mapping[str, str]) -> bool:
    """Not another program's `DB_PASSWORD=default`, which would take a word out of every message."""
    return is_secret_variable(name) and not re.fullmatch(r"[a-z]{,12}", variables[name])


def _spellings(value: str) -> set[str]:
    """As it is, and the secret part of `Bearer KEY` or `user:password`; each also as a URL or a repr has it."""
    inner = re.fullmatch(r"(?:Bearer |Basic |Token |[\w.%-]+:(?!//))(\S+)", value)
    parts = {value, inner[1]} if inner else {value}
    return {spell(part) for part in parts for spell in (str, unquote, _quoted, lambda text: repr(text)[1:-1])}


def _quoted(text: str) -> str:
    return quote(os.fsencode(text), safe="")

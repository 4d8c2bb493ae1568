"""JSON Lines and JSON arrays, read a row at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from raytune_ft.core.errors import InputError
from raytune_ft.data.columns import BadRow
from raytune_ft.data.text_files import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    Parsed,
    decoding_fault,
    lines_of,
    open_text,
)

_CHUNK = 1 << 18
_WRAPPER = re.compile(r'\{\s*"(?:data|rows|examples|items|records|train)"\s*:\s*\[(?=\s*\{)')
_CONVERSATION = re.compile(r'\[\s*\{\s*"(?:role|from)"\s*:\s*"(?:system|user|human)"\s*,\s*"(?:content|value)"')
_VISIBLE = re.compile(r"[^\s\ufeff]")


class Number(float):
    """A JSON number that prints as the file wrote it: 3.10 is not 3.1."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise BadRow(f"the key '{key}' appears twice")
            seen.add(key)
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=Number, strict=False)


def read_json(file: Path, encoding: str | None) -> Iterator[Parsed]:
    """The content decides, since arrays are often named .jsonl and lines .json."""
    with open_text(file, encoding) as text:
        head = text.read(_CHUNK).lstrip()
        text.seek(0)
        wrapped = _WRAPPER.match(head) and not re.match(r"[^\n]*\}\s*\n\{", head)
        if wrapped or re.match(r'\[|\{\s*\n|\{[^\n]*[,\[{]\s*\n[ \t]+["{]', head):
            yield from _Stream(text, file).rows(bool(wrapped))
        else:
            for number, line in enumerate(lines_of(text, file), start=1):
                if line.strip():
                    yield number, _parse_line(line.strip())


def _parse_line(line: str) -> dict[str, Any] | BadRow:
    try:
        return _checked(_DECODER.decode(line), line)
    except BadRow as fault:
        return fault
    except RecursionError:
        return BadRow(TOO_DEEP)
    except json.JSONDecodeError as error:
        return BadRow(f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}")
    except ValueError as error:
        return BadRow(f"not valid JSON: {error}")


def _checked(value: Any, text: str) -> dict[str, Any] | BadRow:
    if fault := decoding_fault(text):
        return fault
    if text.count("[") + text.count("{") > MAX_NESTING and is_too_deep(value):
        return BadRow(TOO_DEEP)
    if isinstance(value, str):
        return {"text": value}
    if isinstance(value, list) and _CONVERSATION.match(text):
        return {"messages": value}
    return value if isinstance(value, dict) else BadRow(f"a row should be an object in {{ }}, not {text[:40]}")


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        inside = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [child for children in inside for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True


class _Stream:
    """Values that span lines. After a syntax error the next row can't be found, so those are never skipped."""

    def __init__(self, text: IO[str], file: Path) -> None:
        self._text, self._file = text, file
        self._buffer, self._at, self._line = "", 0, 1

    def rows(self, wrapped: bool) -> Iterator[Parsed]:
        if wrapped:
            self._peek()
            self._advance(self._buffer.index("[", self._at))
            yield from self._array()
            if self._peek() != "}":
                raise self._error("only the list of rows may stand in the outer object")
            self._advance(self._at + 1)
        while start := self._peek():
            if start == "[" and not _CONVERSATION.match(self._ahead()):
                yield from self._array()
            else:
                yield self._value()

    def _array(self) -> Iterator[Parsed]:
        self._advance(self._at + 1)
        while self._peek() != "]":
            yield self._value()
            if (after := self._peek()) == ",":
                self._advance(self._at + 1)
            elif after != "]":
                raise self._error("not valid JSON: " + ("expected ',' or ']'" if after else "the file is cut short"))
        self._advance(self._at + 1)

    def _value(self) -> Parsed:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
                break
            except RecursionError:
                raise self._error(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or len(self._buffer) - error.pos < 16
                if may_go_on and len(self._buffer) - self._at > MAX_ROW_CHARACTERS:
                    raise self._error(TOO_LARGE) from None
                if not (may_go_on and self._read_more()):
                    self._advance(error.pos)
                    raise self._error(f"not valid JSON: {error.msg.removesuffix(' at')}") from None
            except (BadRow, ValueError) as error:
                raise self._error(str(error)) from None
        if end - self._at > MAX_ROW_CHARACTERS:
            raise self._error(TOO_LARGE)
        parsed = self._line, _checked(value, self._buffer[self._at : end])
        self._advance(end)
        return parsed

    def _peek(self) -> str:
        while not (found := _VISIBLE.search(self._buffer, self._at)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _ahead(self) -> str:
        if len(self._buffer) - self._at < 200:
            self._read_more()
        return self._buffer[self._at : self._at + 200]

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        if more := self._text.read(max(_CHUNK, len(self._buffer) - self._at)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _error(self, cause: str) -> InputError:
        return InputError(f"{self._file}, line {self._line}: {cause}")

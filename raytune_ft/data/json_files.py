"""JSON Lines and JSON arrays, read a row at a time by the standard library's decoder.

ijson can't serve: it refuses the NaN that Python writes, turns half an emoji into "?", and respells 1e3.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from raytune_ft.core.errors import InputError
from raytune_ft.data.columns import BadRow
from raytune_ft.data.text_files import MAX_ROW_CHARACTERS, TOO_LARGE, Parsed, decoding_fault, lines_of, open_text

MAX_NESTING = 64
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"
_CHUNK = 1 << 18
_WRAPPER = re.compile(r'\{\s*"(?:data|rows|examples|items|records|train)"\s*:\s*\[(?=\s*\{)')
_CONVERSATION = re.compile(r'\[\s*\{\s*"(?:role|from)"\s*:\s*"(?:system|user|human)"\s*,\s*"(?:content|value)"')
_VISIBLE = re.compile(r"[^\s\ufeff]")
_MISSING = {
    ",": "not valid JSON: expected ',' or ']'",
    "}": "only the list of rows may stand in the outer object",
    "": "not valid JSON: the file is cut short",
}


class Number(float):
    """A JSON number that prints as the file wrote it: 3.10 is not 3.1."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(row := dict(pairs)) < len(pairs):
        raise BadRow(f"the key '{Counter(key for key, _ in pairs).most_common(1)[0][0]}' appears twice")
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=Number, strict=False)


def read_json(file: Path, encoding: str | None) -> Iterator[Parsed]:
    """The content decides, since arrays are often named .jsonl and lines .json."""
    with open_text(file, encoding) as text:
        head = text.read(_CHUNK).lstrip()
        text.seek(0)
        wrapped = _WRAPPER.match(head) and not re.match(r"[^\n]*\}\s*\n\{", head)
        if wrapped or re.match(r'\[|\{\s*\n|\{[^\n]*[,\[{]\s*\n[ \t]+["{]', head):
            yield from _values(text, file, bool(wrapped))
        else:
            for number, line in enumerate(lines_of(text, file), start=1):
                if line.strip():
                    yield number, _parse_line(line.strip())


def _parse_line(line: str) -> dict[str, Any] | BadRow:
    try:
        return _checked(_DECODER.decode(line), line)
    except (BadRow, ValueError, RecursionError) as error:
        return BadRow(_cause(error) + (f" at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""))


def _cause(error: Exception) -> str:
    if isinstance(error, ValueError):
        return f"not valid JSON: {getattr(error, 'msg', str(error)).removesuffix(' at')}"
    return TOO_DEEP if isinstance(error, RecursionError) else str(error)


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


def _values(text: IO[str], file: Path, wrapped: bool) -> Iterator[Parsed]:
    """Rows that span lines. After a syntax error the next row can't be found, so those are never skipped."""
    buffer, at, line = "", 0, 1
    expected = "{" if wrapped else "row"  # or, within an array, "item" or ","
    while True:
        if len(buffer) - at <= MAX_ROW_CHARACTERS and (more := text.read(2 * MAX_ROW_CHARACTERS)):
            buffer, at = buffer[at:] + more, 0  # so that it holds any row that isn't too long
        start, mark = (found.start(), found[0]) if (found := _VISIBLE.search(buffer, at)) else (len(buffer), "")
        line, at = line + buffer.count("\n", at, start), start + 1
        if not mark and expected == "row" and not text.read(1):
            return
        if expected == "{":
            at, expected = buffer.index("[", start) + 1, "item"
        elif mark == "]" and expected in ("item", ","):
            expected, wrapped = "}" if wrapped else "row", False
        elif expected in (",", "}"):
            if mark != expected:
                raise InputError(f"{file}, line {line}: {_MISSING[expected] if mark else _MISSING['']}")
            expected = "item" if mark == "," else "row"
        elif mark == "[" and expected == "row" and not _CONVERSATION.match(buffer, start):
            expected = "item"
        else:
            try:
                value, at = _DECODER.raw_decode(buffer, start)
            except (BadRow, ValueError, RecursionError) as error:
                at = len(buffer) if "Unterminated" in str(error) else getattr(error, "pos", start)
                if at - start <= MAX_ROW_CHARACTERS:
                    line += buffer.count("\n", start, getattr(error, "pos", start))
                    raise InputError(f"{file}, line {line}: {_cause(error)}") from None
            if at - start > MAX_ROW_CHARACTERS:
                raise InputError(f"{file}, line {line}: {TOO_LARGE}")
            yield line, _checked(value, buffer[start:at])
            expected = "," if expected == "item" else "row"
        line += buffer.count("\n", start, at)

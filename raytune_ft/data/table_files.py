"""CSV and TSV. Every cell stays text."""

import csv
import io
import re
import string
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytune_ft.core.errors import InputError
from raytune_ft.data.columns import KNOWN_NAMES, BadRow, plain_name
from raytune_ft.data.sources import Source, format_of
from raytune_ft.data.text_files import MAX_ROW_CHARACTERS, TOO_LARGE, Parsed, decoding_fault, lines_of, open_text

_SAMPLE_CHARACTERS = 1 << 18
_SAMPLE_ROWS = 50
_ANSWER = re.compile(r"\s*([A-Ja-j]|\d{1,2})\s*")


@dataclass
class _Layout:
    dialect: dict[str, Any]
    names: list[str]
    header: list[str] | None
    lines_above: int
    # How well the file reads this way: known column names, then the share of rows that have the usual width.
    fit: tuple[int, float]


def read_table(file: Path, source: Source) -> Iterator[Parsed]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(file, source.encoding) as text:
        layout = _choose_layout(text.read(_SAMPLE_CHARACTERS), file, source)
        if layout is None:
            return
        names = Counter(layout.names)
        if twice := [name for name, count in names.items() if count > 1]:
            raise InputError(f"{file}, line {layout.lines_above + 1}: two columns are called '{twice[0]}'")
        text.seek(0)
        lines = lines_of(text, file)
        for _ in range(layout.lines_above):
            next(lines)
        reader = csv.reader(lines, strict=True, **layout.dialect)
        line = layout.lines_above + 1
        try:
            for cells in reader:
                if _filled(cells) and cells != layout.header:  # wherever it stands: joined files repeat it
                    yield line, _row(cells, layout)
                line = layout.lines_above + reader.line_num + 1
        except csv.Error as error:
            cause = TOO_LARGE if "limit" in str(error) else f"a quotation mark is not closed or not doubled ({error})"
            raise InputError(f"{file}, line {line}: {cause}") from None


def _row(cells: list[str], layout: _Layout) -> dict[str, Any] | BadRow:
    width = len(layout.names)
    if len(cells) < width or _filled(cells[width:]):
        return BadRow(
            f"the row has {len(cells)} cells where {width} were expected; "
            f"a cell that holds {layout.dialect['delimiter']!r} needs quotation marks"
        )
    return decoding_fault("".join(cells)) or dict(zip(layout.names, cells, strict=False))


def _choose_layout(sample: str, file: Path, source: Source) -> _Layout | None:
    stated = re.match(r'"?sep=(.)"?\n', sample)
    usual = "\t,;|" if format_of(file) == "tsv" else ",\t;|"
    separators = source.separator or (stated[1] if stated else usual)
    layouts = [layout for separator in separators if (layout := _layout(sample, separator, bool(stated), source))]
    return max(layouts, key=lambda layout: layout.fit, default=None)


def _layout(sample: str, separator: str, stated: bool, source: Source) -> _Layout | None:
    dialect: dict[str, Any] = {"delimiter": separator}
    if separator == "\t" and not _is_quoted_properly(sample):
        dialect["quoting"] = csv.QUOTE_NONE  # most TSV writers don't quote, so a cell may open with a quotation mark
    records = _records(sample, dialect)[stated:]
    if not records:
        return None
    named = {plain_name(name) for column in source.columns.values() for name in _each(column) if isinstance(name, str)}
    known = [len({plain_name(cell) for cell in cells} & (KNOWN_NAMES | named)) for _, cells in records]
    start = _first_row_of_table([cells for _, cells in records], known)
    if (later_cells := records[start][1][1:]) and all(cell.startswith(" ") for cell in later_cells):
        dialect["skipinitialspace"] = True
        records = _records(sample, dialect)[stated:]
    before_line, first = records[start]
    body = [cells for _, cells in records[start:]]
    width = _width(first)
    even = sum(len(cells) >= width >= _width(cells) for cells in body) / len(body) if width > 1 else 0.0

    answers = [bool(_ANSWER.fullmatch(cells[_width(cells) - 1])) for cells in body]
    questions = width >= 4 and answers[0] and sum(answers) > len(body) / 2 and plain_name(first[0]) not in KNOWN_NAMES
    by_position = bool(source.columns) and not named and not known[start]
    if source.header is False or (source.header is None and (by_position or (questions and not named))):
        if questions and width - 2 <= len(string.ascii_uppercase):
            names = ["question", *string.ascii_uppercase[: width - 2], "answer"]
        else:
            names = ["text"] if width == 1 else [f"column {place + 1}" for place in range(width)]
        return _Layout(dialect, names, None, before_line, (int(questions), even))
    names = [cell.strip() or f"column {place + 1}" for place, cell in enumerate(first[:width])]
    return _Layout(dialect, names, first, before_line, (known[start], even))


def _first_row_of_table(records: list[list[str]], known: list[int]) -> int:
    """Skips titles and notes: rows above the header that fill fewer cells than it, or a single one."""
    top = known[:10]
    header = top.index(max(top))
    if top[header] and all(_filled(cells) < max(2, _filled(records[header])) for cells in records[:header]):
        if header == 0 or top[header] > 1 or _filled(records[header]) == 1:
            return header
    elif top[header] > 1 and not any(top[:header]) and top[header] * 2 >= _filled(records[header]):
        return header
    usual = Counter(_width(cells) for cells in reversed(records)).most_common(1)[0][0]
    is_title = [_filled(cells) == 1 or _width(cells) * 2 <= usual for cells in records[:10]]
    return is_title.index(False) if usual > 1 and False in is_title else 0


def _records(sample: str, dialect: dict[str, Any]) -> list[tuple[int, list[str]]]:
    """The first rows that aren't empty, each with the number of lines above it."""
    reader = csv.reader(io.StringIO(sample), **dialect)
    records, above = [], 0
    for cells in reader:
        if _filled(cells):
            records.append((above, cells))
        if len(records) == _SAMPLE_ROWS:
            break
        above = reader.line_num
    return records


def _is_quoted_properly(sample: str) -> bool:
    try:
        list(csv.reader(io.StringIO(sample), delimiter="\t", strict=True))
    except csv.Error as error:
        return "end of data" in str(error) and len(sample) == _SAMPLE_CHARACTERS
    return True


def _each(column: Any) -> tuple[Any, ...]:
    return column if isinstance(column, tuple) else (column,)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _width(cells: list[str]) -> int:
    return max(place for place, cell in enumerate(cells, start=1) if cell.strip())

"""CSV and TSV. Every cell stays text, and every row is yielded, if only to be counted.

The separator is the one under which the header names known columns. A sniffer can't serve: CleverCSV cuts a single
column of prose at its commas, and takes the quotation marks of some semicolon files for text.
"""

import csv
import io
import re
import string
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from raytune_ft.core.errors import InputError
from raytune_ft.data.columns import FIELD_OF, BadRow, Dropped, option_columns, plain_name
from raytune_ft.data.sources import Source, format_of
from raytune_ft.data.text_files import MAX_ROW_CHARACTERS, TOO_LARGE, Parsed, decoding_fault, lines_of, open_text

EMPTY_ROW = "empty row"
_SAMPLE_CHARACTERS = 1 << 18
_SAMPLE_ROWS = 50
_ANSWER = re.compile(r"\s*(?:([A-Ja-j])|\d{1,2})\s*")
_SENTENCE = re.compile(r"[.?!。？]\s*$|(\S+\s+){2}\S")
_DOUBLED_QUOTE = re.compile(r'(?m)(^|\t)"[^"]*""')
_STRAY_QUOTE = (
    "a quotation mark joins this line to the next ones, which look like rows of their own. "
    "Set `quotes: false` on the source if such marks are plain text, or `quotes: true` if they enclose cells"
)


@dataclass
class _Layout:
    dialect: dict[str, Any]
    names: list[str]
    header: list[str] | None
    lines_above: int
    # How well the file reads this way: known column names, then the share and number of rows of the usual width.
    fit: tuple[int, float, int]
    header_is_a_guess: bool = False


def read_table(file: Path, source: Source) -> Iterator[Parsed]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(file, source.encoding) as text:
        sample = text.read(_SAMPLE_CHARACTERS)
        stated = re.match(r'"?sep=(.)"?\n', sample)
        separators = source.separator or (stated[1] if stated else "\t,;|" if format_of(file) == "tsv" else ",\t;|")
        layouts = [layout for one in separators if (layout := _layout(sample, one, bool(stated), source))]
        if not (layout := max(layouts, key=lambda layout: layout.fit, default=None)):
            return
        line = layout.lines_above + 1
        if twice := [name for name, count in Counter(layout.names).items() if count > 1]:
            raise InputError(f"{file}, line {line}: two columns are called '{twice[0]}'")
        text.seek(0)
        lines = lines_of(text, file)
        above = csv.reader(list(islice(lines, layout.lines_above))[bool(stated) :], **layout.dialect)
        for cells in above:  # what is narrower than a header is surely a title
            if cells and _filled(cells) >= _filled(layout.header or []):
                yield above.line_num + bool(stated), Dropped("above the table, like a title")
        quotes_are_sure = source.quotes or bool(_DOUBLED_QUOTE.search(sample))
        reader = csv.reader(lines, strict=True, **layout.dialect)
        try:
            for cells in reader:
                end = layout.lines_above + reader.line_num
                if end > line and not quotes_are_sure and _joins_rows(cells, layout):
                    raise InputError(f"{file}, line {line}: {_STRAY_QUOTE}")
                if cells and (line > layout.lines_above + 1 or not layout.header):
                    yield line, _row(cells, layout)
                elif cells and layout.header_is_a_guess:
                    yield line, Dropped("taken for the header; `header: false` keeps it")
                line = end + 1
        except csv.Error as error:
            cause = TOO_LARGE if "limit" in str(error) else f"a quotation mark is not closed or not doubled ({error})"
            raise InputError(f"{file}, line {line}: {cause}") from None


def _row(cells: list[str], layout: _Layout) -> dict[str, Any] | BadRow | Dropped:
    width = len(layout.names)
    if not _filled(cells) or cells == layout.header:  # joined files repeat it
        return Dropped("repeats the header" if _filled(cells) else EMPTY_ROW)
    if len(cells) < width or _filled(cells[width:]):
        return BadRow(
            f"the row has {len(cells)} cells where {width} were expected; "
            f"a cell that holds {layout.dialect['delimiter']!r} needs quotation marks"
        )
    return decoding_fault("".join(cells)) or dict(zip(layout.names, cells, strict=False))


def _joins_rows(cells: list[str], layout: _Layout) -> bool:
    """Whether each line of a record would be a row. Commas are common in text, and so are tabs that indent code."""
    separator, width = layout.dialect["delimiter"], len(layout.names)
    lines = [line for line in separator.join(cells).split("\n") if line]
    is_tabbed = separator == "\t" and width > 1 and not all(line.startswith("\t") for line in lines[1:])
    return (is_tabbed or len(cells) < width) and all(line.count(separator) == width - 1 for line in lines)


def _layout(sample: str, separator: str, stated: bool, source: Source) -> _Layout | None:
    dialect: dict[str, Any] = {"delimiter": separator}
    if source.quotes is False or (separator == "\t" and not source.quotes and not _is_quoted_properly(sample)):
        dialect["quoting"] = csv.QUOTE_NONE  # most TSV writers don't quote, so a cell may open with a quotation mark
    if not (rows := [cells for _, cells in _records(sample, dialect)[stated:]]):
        return None
    given = source.named_columns()
    named = {plain_name(one) for one in given if isinstance(one, str)}
    known = [len({plain_name(cell) for cell in cells} & (FIELD_OF.keys() | named)) for cells in rows]
    usual = Counter(map(_width, reversed(rows))).most_common(1)[0][0]
    is_title = [_filled(cells) == 1 or _width(cells) * 2 <= usual for cells in rows[:10]]
    start = is_title.index(False) if usual > 1 and False in is_title else 0
    by_position = bool(given) and not named and source.header is None
    if source.header is not False and not by_position:
        names_in = [known[at] * (not _is_question(cells, rows)) for at, cells in enumerate(rows[:10])]
        start = _header_row(rows, names_in, start)
    if rows[start][1:] and all(cell.startswith(" ") for cell in rows[start][1:]):
        dialect["skipinitialspace"] = True
    records = _records(sample, dialect)[stated:][start:]
    (lines_above, first), body = records[0], [cells for _, cells in records]
    width = _width(first)
    even = sum(len(cells) >= width >= _width(cells) for cells in body) if width > 1 else 0
    is_quiz = _is_question(first, body) and width - 2 <= len(string.ascii_uppercase)
    is_numbered = first == [str(place) for place in range(width)] and not body[-1][0].isdecimal()  # by pandas
    has_names = known[start] > any(map(_SENTENCE.search, first)) or is_numbered
    if source.header is False or (source.header is None and not named and (is_quiz or (by_position and not has_names))):
        width = width if is_quiz else min(len(first), max(map(_width, body)))
        names = ["text"] if width == 1 else [f"column {place + 1}" for place in range(width)]
        names = ["question", *string.ascii_uppercase[: width - 2], "answer"] if is_quiz else names
        return _Layout(dialect, names, None, lines_above, (int(is_quiz), even / len(body), even))
    names = [cell.strip() or f"column {place + 1}" for place, cell in enumerate(first[:width])]
    is_a_guess = by_position and 0 < known[start] <= width / 2
    return _Layout(dialect, names, first, lines_above, (known[start], even / len(body), even), is_a_guess)


def _is_question(cells: list[str], rows: list[list[str]]) -> bool:
    """Whether it is a question, options and an answer, as most rows are. Its cells may read like column names."""
    marks = [mark for row in rows if (mark := _ANSWER.fullmatch(row[_width(row) - 1]))]
    own = _ANSWER.fullmatch(cells[_width(cells) - 1])
    if not own or _width(cells) < 4 or len(marks) <= len(rows) / 2:
        return False
    asks = any(FIELD_OF.get(plain_name(cell)) in ("question", "prompt", "input", "text") for cell in cells[:-2])
    ends_in_options = asks and cells[_width(cells) - 1] in option_columns(cells)
    return not ends_in_options and (plain_name(cells[0]) not in FIELD_OF or bool(own[1] and marks[-1][1]))


def _header_row(rows: list[list[str]], known: list[int], first_wide: int) -> int:
    """The row with the most known names, where those above it are titles or notes."""
    header = known.index(max(known))
    if known[header] and all(_filled(cells) < max(2, _filled(rows[header])) for cells in rows[:header]):
        return header if header == 0 or known[header] > 1 or _filled(rows[header]) == 1 else first_wide
    is_sure = known[header] > 1 and not any(known[:header]) and known[header] * 2 >= _filled(rows[header])
    return header if is_sure else first_wide


def _records(sample: str, dialect: dict[str, Any]) -> list[tuple[int, list[str]]]:
    """The first rows that aren't empty, each with the number of lines above it."""
    reader = csv.reader(io.StringIO(sample), **dialect)
    placed = zip(iter(lambda: reader.line_num, None), reader, strict=False)
    return list(islice((record for record in placed if _filled(record[1])), _SAMPLE_ROWS))


def _is_quoted_properly(sample: str) -> bool:
    try:
        list(csv.reader(io.StringIO(sample), delimiter="\t", strict=True))
    except csv.Error as error:
        return "end of data" in str(error) and len(sample) == _SAMPLE_CHARACTERS
    return True


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _width(cells: list[str]) -> int:
    return max(place for place, cell in enumerate(cells, start=1) if cell.strip())

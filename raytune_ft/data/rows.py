"""The raw rows of a source, each with its place."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

from raytune_ft.core.errors import InputError, did_you_mean
from raytune_ft.data.columns import BadRow, Columns, Dropped, Fields
from raytune_ft.data.json_files import read_json
from raytune_ft.data.prompt_template import BRACES
from raytune_ft.data.questions import Counting, infer_counting
from raytune_ft.data.sources import Source, existing_files, format_of
from raytune_ft.data.table_files import read_table
from raytune_ft.data.text_files import Parsed, read_text

Meaning = TypeVar("Meaning")


@dataclass(frozen=True)
class Row:
    values: dict[str, Any]
    file: str
    line: int  # or, where a format has no lines, the row's number
    unit: str
    fault: BadRow | Dropped | None
    columns: Callable[[], Columns]  # the first call reads the file

    @property
    def where(self) -> str:
        return f"{self.file}, {self.unit} {self.line}"

    def fields(self) -> Fields:
        if self.fault:
            raise self.fault
        return Fields(self.values, self.columns())


def read_rows(sources: Sequence[Source]) -> Iterator[Row]:
    """Each row once, as the file has it. A row that can't be parsed is an error."""
    for row in chain.from_iterable(map(rows_and_faults, sources)):
        if isinstance(row.fault, BadRow):
            raise InputError(f"{row.where}: {row.fault}")
        if not row.fault:
            yield row


def rows_and_faults(source: Source, text_rows: str = "line") -> Iterator[Row]:
    left = source.limit or math.inf
    for file in [None] if source.on_hub else existing_files(source):
        if left:
            form = format_of(file) if file else None
            read = partial(_parse, file, source, source.text_rows or text_rows)
            for row in rows_of(read, source, str(file or source.path), form, left):
                left -= not isinstance(row.fault, Dropped)
                yield row


def rows_of(
    read: Callable[[], Iterable[Parsed]], source: Source, name: str, form: str | None = None, limit: float = math.inf
) -> Iterator[Row]:
    """The rows of one file, which share one choice of columns."""

    def parsed() -> Iterator[Parsed]:
        count = 0
        for line, values in read():
            yield line, values
            if (count := count + (not isinstance(values, Dropped))) == limit:
                return

    @cache
    def columns() -> Columns:
        rows = (values for _, values in parsed() if isinstance(values, dict))
        rows_seen = islice(rows, 1 if form == "text" else None)
        found = Columns(rows_seen, source.columns, form in ("csv", "tsv"), source.template, source.system)
        for column in found.template.columns if found.template else ():
            if found.name_of(column) not in found.names:
                hint = did_you_mean(str(column), found.names)
                raise InputError(f"{name}: `prompt:` names {{{column}}}, which is no column; {hint} ({BRACES})")
        return found

    unit = "row" if form in (None, "parquet", "arrow") else "line"
    for line, values in parsed():
        cells, fault = (values, None) if isinstance(values, dict) else ({}, values)
        yield Row(cells, name, line, unit, fault, columns)


def interpreted(
    rows: Iterable[Row], source: Source, read: Callable[[Fields], Meaning]
) -> Iterator[tuple[Row, Meaning]]:
    """For a look at the rows that training would keep. Unlike the intake, it doesn't count those left out."""
    for row in rows:
        try:
            yield row, read(row.fields())
        except Dropped:
            continue
        except BadRow as fault:
            if not source.skip_bad_rows:
                raise InputError(f"{row.where}: {fault}") from None


def more_bad_rows(rows: Iterable[Row], first: Row, read: Callable[[Fields], Any]) -> str:
    """The end of a message about a file's first bad row, so that its near ones can be mended in the same go."""
    lines = []
    with suppress(InputError):
        for row in islice((row for row in rows if row.file == first.file and row.line > first.line), 1000):
            try:
                read(row.fields())
            except (BadRow, Dropped) as fault:
                lines += [f"{row.unit} {row.line}"] * isinstance(fault, BadRow)
    return f". Also bad: {', '.join(lines[:5])}{', and more' * (len(lines) > 5)}" if lines else ""


def counting_of(rows: Callable[[], Iterable[Row]], source: Source) -> Callable[[], Counting]:
    """How a source's numeric answers are meant. Its rows are read only if one of them needs to know."""
    if (given := source.answers_from) is not None:
        return lambda: given
    return cache(lambda: infer_counting((row.where, row.fields()) for row in rows() if not row.fault))


def _parse(file: Path | None, source: Source, text_rows: str) -> Iterator[Parsed]:
    match file and format_of(file):
        case "json" if file:
            return read_json(file, source.encoding)
        case "csv" | "tsv" if file:
            return read_table(file, source)
        case "text" if file:
            return read_text(file, source.encoding, text_rows)
    from raytune_ft.data.arrow_files import read_arrow, read_hub

    return read_arrow(file) if file else read_hub(source)

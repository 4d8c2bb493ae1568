"""The raw rows of a source, each with its place."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from raytune_ft.core.errors import InputError
from raytune_ft.data.columns import BadRow, Fields
from raytune_ft.data.json_files import read_json
from raytune_ft.data.shapes import Dropped
from raytune_ft.data.sources import Source, existing_files, format_of
from raytune_ft.data.table_files import read_table
from raytune_ft.data.text_files import Parsed, read_text

Meaning = TypeVar("Meaning")


@dataclass(frozen=True)
class Row:
    values: dict[str, Any]
    file: str
    line: int  # or, where a format has no lines, the row's number
    unit: str = "line"
    fault: BadRow | None = None

    @property
    def where(self) -> str:
        return f"{self.file}, {self.unit} {self.line}"


def read_rows(sources: Sequence[Source]) -> Iterator[Row]:
    """Each row once, as the file has it. A row that can't be parsed is an error."""
    for source in sources:
        for row in rows_and_faults(source):
            if row.fault:
                raise InputError(f"{row.where}: {row.fault}")
            yield row


def rows_and_faults(source: Source, text_rows: str = "line") -> Iterator[Row]:
    return islice(_all_rows(source, source.text_rows or text_rows), source.limit)


def interpreted(
    rows: Iterable[Row], source: Source, read: Callable[[Fields], Meaning]
) -> Iterator[tuple[Row, Meaning]]:
    """For a look at the rows that training would keep. Unlike the intake, it doesn't count those left out."""
    for row in rows:
        try:
            if row.fault:
                raise row.fault
            meaning = read(Fields(row.values, source.columns))
        except Dropped:
            continue
        except BadRow as fault:
            if source.skip_bad_rows:
                continue
            raise InputError(f"{row.where}: {fault}") from None
        yield row, meaning


def _all_rows(source: Source, text_rows: str) -> Iterator[Row]:
    if source.on_hub:
        from raytune_ft.data.arrow_files import read_hub

        yield from _placed(read_hub(source), source.path, "row")
        return
    for file in existing_files(source):
        unit = "row" if format_of(file) in ("parquet", "arrow") else "line"
        yield from _placed(_parse(file, source, text_rows), str(file), unit)


def _parse(file: Path, source: Source, text_rows: str) -> Iterator[Parsed]:
    match format_of(file):
        case "json":
            return read_json(file, source.encoding)
        case "csv" | "tsv":
            return read_table(file, source)
        case "text":
            return read_text(file, source.encoding, text_rows)
    from raytune_ft.data.arrow_files import read_arrow

    return read_arrow(file)


def _placed(parsed: Iterator[Parsed], file: str, unit: str) -> Iterator[Row]:
    for line, values in parsed:
        yield Row({}, file, line, unit, values) if isinstance(values, BadRow) else Row(values, file, line, unit)

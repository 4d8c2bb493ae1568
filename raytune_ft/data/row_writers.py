"""Writes rows as CSV, TSV, JSON Lines or Parquet, a few at a time."""

import csv
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raytune_ft.data.messages import as_json_text
from raytune_ft.data.questions import cell_text

Values = Mapping[str, Any]
SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
_ROW_GROUP = 4096
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?%?")
_NO_ARROW_TYPE = (pa.ArrowException, OverflowError, UnicodeError)


class ColumnTypes:
    """The columns of all the rows that it is shown, in order. For Parquet it finds one Arrow type for each."""

    def __init__(self, out: Path, stored: Iterable[pa.Schema] = ()) -> None:
        self._is_typed = out.suffix.lower() == ".parquet"
        self.types: dict[str, pa.DataType | None] = {}  # None where values are written as text
        self._known: set[str] = set()
        with suppress(pa.ArrowException):
            schema = pa.unify_schemas([pa.schema([]), *stored], promote_options="permissive")
            self.types = {field.name: field.type for field in schema}
            self._known = set(self.types)

    def see(self, rows: list[Values]) -> None:
        for name in dict.fromkeys(name for row in rows for name in row):
            so_far = self.types.setdefault(name, pa.null())
            if self._is_typed and so_far is not None and name not in self._known:
                self.types[name] = _common_type(so_far, [row.get(name) for row in rows])


def _common_type(so_far: pa.DataType, values: list[Any]) -> pa.DataType | None:
    try:
        both = [pa.schema({"column": kind}) for kind in (so_far, pa.array(values).type)]
        kind = pa.unify_schemas(both, promote_options="permissive").field(0).type
    except _NO_ARROW_TYPE:
        return None
    return None if "struct<>" in str(kind) else kind  # which Parquet can't hold


def write_table(file: Path, suffix: str, types: Mapping[str, pa.DataType | None], rows: Iterable[Values]) -> None:
    if suffix == ".parquet":
        _write_parquet(file, types, rows)
        return
    with file.open("w", encoding="utf-8", errors="backslashreplace", newline="") as opened:
        if suffix == ".jsonl":
            opened.writelines(as_json_text(dict(row), "row") + "\n" for row in rows)
        else:
            writer = csv.writer(opened, delimiter="\t" if suffix == ".tsv" else ",")
            writer.writerow(map(spreadsheet_text, types))
            writer.writerows([spreadsheet_text(cell_text(row.get(name))) for name in types] for row in rows)


def spreadsheet_text(cell: str) -> str:
    """A spreadsheet would run a cell that opens like a formula. An apostrophe before it keeps it text."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def _write_parquet(file: Path, types: Mapping[str, pa.DataType | None], rows: Iterable[Values]) -> None:
    def column(name: str, group: list[Values]) -> pa.Array:
        values = [row.get(name) for row in group]
        if types[name] is None:
            values = [None if one is None else cell_text(one).encode(errors="backslashreplace") for one in values]
        return pa.array(values, schema.field(name).type)

    schema, rows = pa.schema({name: pa.string() if kind is None else kind for name, kind in types.items()}), iter(rows)
    with pq.ParquetWriter(file, schema) as writer:
        while group := list(islice(rows, _ROW_GROUP)):
            writer.write_batch(pa.record_batch([column(name, group) for name in types], schema=schema))

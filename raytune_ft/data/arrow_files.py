"""Parquet and Arrow files, and hub data sets."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raytune_ft.core.errors import InputError
from raytune_ft.data.columns import BadRow
from raytune_ft.data.sources import HUB, Source, format_of, hub_commit
from raytune_ft.data.text_files import MAX_ROW_CHARACTERS, TOO_LARGE, Parsed


def read_arrow(file: Path) -> Iterator[Parsed]:
    try:
        with file.open("rb") as stream:
            if format_of(file) == "parquet":
                # Buffered and not read ahead, so that memory doesn't grow with the size of a row group.
                table = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
                batches = table.iter_batches(batch_size=256, use_threads=False)
            elif stream.peek(6).startswith(b"ARROW1"):
                reader = pa.ipc.open_file(stream)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pa.ipc.open_stream(stream)
            yield from _numbered(row for batch in batches for row in _as_printed(batch).to_pylist())
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{file} can't be read as {format_of(file)}: {error}") from error


def _as_printed(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Widened as it is, a float32 3.1 would be 3.0999999046325684."""
    columns = [one.cast(pa.string()).cast(pa.float64()) if one.type == pa.float32() else one for one in batch.columns]
    return pa.record_batch(columns, names=batch.schema.names)


def read_hub(source: Source) -> Iterator[Parsed]:
    import datasets

    name, commit = source.path.removeprefix(HUB), hub_commit(source.path, source.revision)
    try:
        # With a limit, only the start of what may be a huge set is fetched.
        rows = datasets.load_dataset(
            name,
            source.subset,
            split=source.split or "train",
            revision=commit,
            streaming=source.limit is not None,
            # Offline, `datasets` takes the newest copy in its cache, of whichever commit.
            cache_dir=str(Path(datasets.config.HF_DATASETS_CACHE, "commits", commit)),
        )
        yield from _numbered(rows)
    except Exception as error:
        raise InputError(f"the hub data set '{name}' can't be read: {error}") from error


def _numbered(rows: Iterable[dict[str, Any]]) -> Iterator[Parsed]:
    for number, row in enumerate(rows, start=1):
        values = {name: _without_nulls(value) for name, value in row.items()}
        yield number, BadRow(TOO_LARGE) if len(str(values)) > MAX_ROW_CHARACTERS else values


def _without_nulls(value: Any) -> Any:
    """Arrow gives every record each key that any record has, which would add null arguments to tool calls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value

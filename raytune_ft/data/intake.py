"""The first pass over the data: every row is checked, counted and set aside on disk."""

import hashlib
import json
import pickle
from array import array
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, is_dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from raytune_ft.core.errors import InputError
from raytune_ft.core.processes import map_in_processes, usable_cores
from raytune_ft.data.columns import BadRow, Dropped, Fields
from raytune_ft.data.examples import ExampleMaker, Findings, Shape, TooLong, shape_of
from raytune_ft.data.left_over import unused_columns
from raytune_ft.data.messages import encoded
from raytune_ft.data.prompt_hashes import prompt_hashes, system_prompt_of
from raytune_ft.data.questions import Counting, Question
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.rows import Row, counting_of, more_bad_rows, rows_and_faults, rows_of
from raytune_ft.data.shapes import Kind
from raytune_ft.data.sources import Source, existing_files

Rows = Sequence[Source] | Sequence[dict[str, Any]]
OnRows = Callable[[str, int, int | None], None]  # what is being done, to how many rows so far, and of how many
Fault = BadRow | Dropped
BAD_ROW = "bad row"
_CHUNK_ROWS, _CHUNK_CHARACTERS = 256, 1 << 20
_CHUNKS_BEFORE_FORKING = 4
_MOST_PROCESSES = 8  # the one that reads the rows keeps no more than these busy
_Order = tuple[Shape, dict[str, Any]] | Fault


class _Read(NamedTuple):
    fields: Fields
    shape: Shape


class _Made(NamedTuple):
    pickled: bytes
    found: Findings
    identity: int


@dataclass(frozen=True)
class Feed:
    source: Source
    read: Callable[[], Iterator[Row]]
    files: int = 1


def sources_among(rows: Rows) -> list[Source]:
    """All of them, or none where the rows are given in memory."""
    sources = [source for source in rows if isinstance(source, Source)]
    if len(sources) < len(rows) and not all(isinstance(row, dict) for row in rows):
        raise TypeError("rows should be all sources or all dicts")
    return sources


def feeds_of(rows: Rows, kind: Kind) -> list[Feed]:
    if sources := sources_among(rows):
        text_rows = "file" if kind == "cpt" else "line"
        return [
            Feed(
                source, partial(rows_and_faults, source, text_rows), 1 if source.on_hub else len(existing_files(source))
            )
            for source in sources
        ]
    source = Source.model_construct(path="the rows given")
    given = [(number, values) for number, values in enumerate(rows, 1) if isinstance(values, dict)]
    return [Feed(source, partial(rows_of, lambda: given, source, source.path))]


class Intake:
    """Holds 48 bytes of memory for each kept row, whatever its size. A CPT document is kept as text."""

    def __init__(self, kind: Kind, tokenizer: Any, rendering: Rendering, spool: IO[bytes]) -> None:
        self._kind, self._rendering, self._spool = kind, rendering, spool
        self._make = ExampleMaker(tokenizer, rendering)
        self._offsets = array("q")
        self.identities = array("Q")
        self.prompts = array("Q")  # each row's PromptHashes
        self.positions = array("q")  # each row's place in its feed
        self.feeds: list[Feed] = []
        self.system_prompt: str | None = None  # where every row has the same one
        self.longest: tuple[str, TooLong] | None = None  # of the rows dropped for their length
        self.too_long = 0
        self.has_prompts = False  # plain documents have none
        self.sources: list[tuple[Source, range]] = []
        self.dropped: Counter[str] = Counter()
        self.truncated: Counter[str] = Counter()
        self.notes: Counter[str] = Counter()
        self.warnings: list[str] = []
        self.columns: dict[str, str] = {}
        self.unused: dict[str, None] = {}  # columns, in the order that they were met

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> Any:
        self._spool.seek(self._offsets[index])
        return pickle.load(self._spool)

    def take(self, feed: Feed, on_rows: OnRows) -> None:
        source, start = feed.source, len(self)
        counting = counting_of(feed.read, source)
        first_fault, phase = "", "reading" if self._kind == "cpt" else "tokenising"
        starts: dict[str, int] = {}  # the position of each file's first row
        with closing(self._made(feed, counting)) as rows:
            for position, (row, read, made) in enumerate(rows):
                starts.setdefault(row.file, position)
                if position and not position % _CHUNK_ROWS:
                    on_rows(phase, position, _rows_expected(row, starts, feed.files))
                if isinstance(made, _Made):
                    assert isinstance(read, _Read)
                    self._keep(read, made)
                    self.positions.append(position)
                elif isinstance(made, Dropped):
                    self._drop(row, made)
                else:
                    first_fault = first_fault or self._first_fault(feed, row, made, counting)
                    self.dropped[BAD_ROW] += 1
        self.sources.append((source, range(start, len(self))))
        self.feeds.append(feed)
        if first_fault:
            self.warnings.append(f"bad rows were skipped, the first at {first_fault}")
        if start == len(self):
            self.warnings.append(f"{Path(source.path).name} gave no rows")
        if unread := source.unread_files():
            self.warnings.append(f"files of unknown format were not read: {unread[0].name}, {len(unread)} in all")

    def _made(
        self, feed: Feed, counting: Callable[[], Counting]
    ) -> Generator[tuple[Row, _Read | Fault, _Made | Fault], None, None]:
        """Rows are read here, in order, and rendered and tokenised on every core."""
        waiting: deque[list[tuple[Row, _Read | Fault]]] = deque()

        def chunks() -> Iterator[list[_Order]]:
            for chunk in _chunks(feed.read()):
                waiting.append([(row, self._read(row, counting)) for row in chunk])
                yield [self._order(row, read) for row, read in waiting[-1]]

        processes = 1 if self._kind == "cpt" else min(usable_cores(), _MOST_PROCESSES)
        with closing(map_in_processes(self._make_all, chunks(), processes, _CHUNKS_BEFORE_FORKING)) as results:
            for chunk in results:
                for (row, read), made in zip(waiting.popleft(), chunk, strict=True):
                    yield row, read, made

    def _read(self, row: Row, counting: Callable[[], Counting]) -> _Read | Fault:
        try:
            fields = row.fields()
            shape = shape_of(self._kind, fields, self._rendering, counting)
        except (BadRow, Dropped) as fault:
            return fault
        self.unused |= dict.fromkeys(unused_columns(fields, self._kind, row.where))
        return _Read(fields, shape)

    def _order(self, row: Row, read: _Read | Fault) -> _Order:
        return (read.shape, row.values if self._kind == "prompts" else {}) if isinstance(read, _Read) else read

    def _make_all(self, orders: list[_Order]) -> list[_Made | Fault]:
        """It may run in another process, so it changes nothing."""
        return [self._make_one(*order) if isinstance(order, tuple) else order for order in orders]

    def _make_one(self, shape: Shape, values: dict[str, Any]) -> _Made | Fault:
        try:
            identity = _identity(shape)
            kept, found = (shape, Findings()) if self._kind == "cpt" else self._make(shape, values)
        except (BadRow, Dropped) as fault:
            return fault.with_traceback(None)  # which would keep all its tokens in memory
        return _Made(pickle.dumps(kept), found, identity)

    def _keep(self, read: _Read, made: _Made) -> None:
        fields, shape = read
        self.truncated.update(made.found.truncated)
        self.notes.update(made.found.notes)
        self.has_prompts = self.has_prompts or not isinstance(shape, str) or bool(fields.first("prompt", "question"))
        self.columns = fields.used | self.columns
        self.identities.append(made.identity)
        self.prompts.extend(prompt_hashes(shape, fields))
        system_prompt = system_prompt_of(shape)
        self.system_prompt = system_prompt if not len(self) or system_prompt == self.system_prompt else None
        self._offsets.append(self._spool.tell())
        self._spool.write(made.pickled)

    def _drop(self, row: Row, reason: Dropped) -> None:
        self.dropped[str(reason)] += 1
        if isinstance(reason, TooLong):
            self.too_long += 1
            if self.longest is None or reason.needed > self.longest[1].needed:
                self.longest = row.where, reason

    def _first_fault(self, feed: Feed, row: Row, fault: BadRow, counting: Callable[[], Counting]) -> str:
        read = partial(shape_of, self._kind, rendering=self._rendering, counting=counting)
        cause = f"{fault}{more_bad_rows(feed.read(), row, read)}"
        if not feed.source.skip_bad_rows:
            raise InputError(f"{row.where}: {cause}")
        return f"{Path(row.file).name}, {row.unit} {row.line}: {cause}"


def _rows_expected(row: Row, starts: dict[str, int], files: int) -> int | None:
    """The files that are yet to come are taken to be of the same size. A text file's rows are not counted ahead."""
    in_file = row.columns().rows_seen
    return (starts[row.file] + in_file) * files // len(starts) if in_file > 1 else None


def _chunks(rows: Iterator[Row]) -> Iterator[list[Row]]:
    """Long rows come in smaller chunks."""
    chunk: list[Row] = []
    size = 0
    for row in rows:
        chunk.append(row)
        size += len(str(row.values))
        if len(chunk) == _CHUNK_ROWS or size > _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _identity(shape: Shape) -> int:
    """Equal for rows that teach the same, whatever their format and their other columns."""
    content: Any = shape
    if isinstance(shape, Question):
        content = [shape.question, sorted(shape.options), shape.options[shape.answer]]
    text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=_plain)
    return int.from_bytes(hashlib.blake2b(encoded(text), digest_size=8).digest())


def _plain(value: Any) -> Any:
    return vars(value) if is_dataclass(value) else str(value)

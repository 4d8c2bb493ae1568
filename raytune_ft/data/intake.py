"""The first pass over the data: every row is checked, counted and set aside on disk."""

import hashlib
import json
import pickle
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, is_dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from raytune_ft.core.errors import InputError
from raytune_ft.data.columns import BadRow, Dropped
from raytune_ft.data.examples import ExampleMaker, Shape, TooLong, shape_of
from raytune_ft.data.left_over import unused_columns
from raytune_ft.data.prompt_hashes import prompt_hashes, system_prompt_of
from raytune_ft.data.questions import Counting, Question
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.rows import Row, counting_of, more_bad_rows, rows_and_faults, rows_of
from raytune_ft.data.shapes import Kind
from raytune_ft.data.sources import Source

Rows = Sequence[Source] | Sequence[dict[str, Any]]
BAD_ROW = "bad row"


@dataclass(frozen=True)
class Feed:
    source: Source
    read: Callable[[], Iterator[Row]]


def sources_among(rows: Rows) -> list[Source]:
    """All of them, or none where the rows are given in memory."""
    sources = [source for source in rows if isinstance(source, Source)]
    if len(sources) < len(rows) and not all(isinstance(row, dict) for row in rows):
        raise TypeError("rows should be all sources or all dicts")
    return sources


def feeds_of(rows: Rows, kind: Kind) -> list[Feed]:
    if sources := sources_among(rows):
        text_rows = "file" if kind == "cpt" else "line"
        return [Feed(source, partial(rows_and_faults, source, text_rows)) for source in sources]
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

    def take(self, feed: Feed) -> None:
        source, start = feed.source, len(self)
        counting = counting_of(feed.read, source)
        first_fault = ""
        for position, row in enumerate(feed.read()):
            try:
                self._keep(row, counting)
                self.positions.append(position)
            except Dropped as reason:
                self.dropped[str(reason)] += 1
                if isinstance(reason, TooLong):
                    self.too_long += 1
                    if self.longest is None or reason.needed > self.longest[1].needed:
                        self.longest = row.where, reason
            except BadRow as fault:
                if not first_fault:
                    read = partial(shape_of, self._kind, rendering=self._rendering, counting=counting)
                    cause = f"{fault}{more_bad_rows(feed.read(), row, read)}"
                    if not source.skip_bad_rows:
                        raise InputError(f"{row.where}: {cause}") from None
                    first_fault = f"{Path(row.file).name}, {row.unit} {row.line}: {cause}"
                self.dropped[BAD_ROW] += 1
        self.sources.append((source, range(start, len(self))))
        self.feeds.append(feed)
        if first_fault:
            self.warnings.append(f"bad rows were skipped, the first at {first_fault}")
        if start == len(self):
            self.warnings.append(f"{Path(source.path).name} gave no rows")
        if unread := source.unread_files():
            self.warnings.append(f"files of unknown format were not read: {unread[0].name}, {len(unread)} in all")

    def _keep(self, row: Row, counting: Callable[[], Counting]) -> None:
        fields = row.fields()
        shape = shape_of(self._kind, fields, self._rendering, counting)
        self.unused |= dict.fromkeys(unused_columns(fields, self._kind, row.where))
        identity = _identity(shape)
        self.has_prompts = self.has_prompts or not isinstance(shape, str) or bool(fields.first("prompt", "question"))
        kept: Any = shape
        if self._kind != "cpt":
            kept, found = self._make(shape, row.values)
            self.truncated.update(found.truncated)
            self.notes.update(found.notes)
        self.columns = fields.used | self.columns
        self.identities.append(identity)
        self.prompts.extend(prompt_hashes(shape, fields))
        system_prompt = system_prompt_of(shape)
        self.system_prompt = system_prompt if not len(self) or system_prompt == self.system_prompt else None
        self._offsets.append(self._spool.tell())
        pickle.dump(kept, self._spool)


def _identity(shape: Shape) -> int:
    """Equal for rows that teach the same, whatever their format and their other columns."""
    content: Any = asdict(shape) if is_dataclass(shape) else shape
    if isinstance(shape, Question):
        content = [shape.question, sorted(shape.options), shape.options[shape.answer]]
    text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)
    try:
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
    except UnicodeEncodeError as error:
        raise BadRow(f"the text holds half of a character, {text[error.start]!a}, as if cut in an emoji") from None

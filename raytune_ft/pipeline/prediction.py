"""`predict`: a file's rows with a model's answers added. It holds one batch at once, and a byte for each row."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raytune_ft.core.digests import digest_of
from raytune_ft.core.errors import InputError, RunError
from raytune_ft.core.files import atomic_file
from raytune_ft.data.columns import BadRow, plain_name
from raytune_ft.data.prompt_rows import PromptRow
from raytune_ft.data.row_writers import SUFFIXES, ColumnTypes, Values, write_table
from raytune_ft.data.rows import Row, rows_and_faults
from raytune_ft.data.sources import Source, existing_files, fingerprint, format_of
from raytune_ft.data.table_files import EMPTY_ROW
from raytune_ft.evaluation.answers import ROWS_AT_ONCE
from raytune_ft.pipeline.executor import Watcher
from raytune_ft.pipeline.prediction_log import PredictionLog
from raytune_ft.pipeline.predictor import Answers, Predictor
from raytune_ft.stage.origin import installed_version

Answering = Callable[[Predictor, Source, int], Generator[Answers, None, None]]
_TOP_TYPE = pa.list_(pa.struct({"answer": pa.string(), "probability": pa.float64()}))
_NO_ANSWER: dict[str, Any] = {"text": None, "top": None, "cut_off": False}
_ROWS_SEEN_AT_ONCE = 1024


@dataclass
class _Counts:
    rows: int = 0  # that are written
    answered: int = 0
    cut_off: int = 0
    unanswered: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)  # lines that are no rows of the table
    first_places: dict[str, str] = field(default_factory=dict)  # by reason


@dataclass(frozen=True)
class Prediction:
    predictor: Predictor
    source: Source
    out: Path
    column: str
    watcher: Watcher

    def run(self, answering: Answering) -> dict[str, Any]:
        """Returns the counts that `predict --json` prints."""
        self._check_out()
        content = fingerprint([self.source])
        key = digest_of([self.predictor.key(), content, self.column, installed_version("raytune-ft")])
        log = PredictionLog(self.out, key)
        if earlier := log.earlier_output():
            if earlier["key"] == log.key:
                self.watcher.note(f"{self.out} holds these predictions already")
                return self._told(earlier["counts"])
            self.watcher.note(f"{self.out} is from another model, input or settings, and will be replaced")
        try:
            counts, types, is_asked = self._survey()
            with log.opened() as batches:
                self._answer(answering, log, batches, counts.answered)
                with atomic_file(self.out) as written:
                    if fingerprint([self.source]) == content:
                        write_table(written, self.out.suffix.lower(), types, self._rows(iter(log), is_asked, counts))
                    if fingerprint([self.source]) != content:
                        log.remove()  # it may hold answers to either content
                        raise RunError(f"{self.source.path} changed while it was being answered; run again")
                    log.earlier_output()  # someone may have made the file meanwhile
                    log.record_output(written, vars(counts))
                log.remove()
        finally:
            self.watcher.counted()
        return self._told(vars(counts))

    def _check_out(self) -> None:
        if self.out.suffix.lower() not in SUFFIXES:
            raise InputError(f"--out should end in {', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]}, not {self.out.name}")
        if not self.out.parent.is_dir():
            raise InputError(f"--out: there is no folder {self.out.parent}")
        if not self.column.strip():
            raise InputError("--column is empty")
        if self.out.exists() and any(map(self.out.samefile, self._files())):
            raise InputError(f"--out names {self.out}, which is being read; name another file")
        if self.out.is_relative_to(self.source.path):
            raise InputError(f"--out lies in {self.source.path}, so it would be read as input; name another folder")

    def _files(self) -> list[Path]:
        return [] if self.source.on_hub else existing_files(self.source)

    def _survey(self) -> tuple[_Counts, dict[str, pa.DataType | None], bytearray]:
        """Whatever is wrong with the file is found before any answer is paid for. Also says which rows are asked."""
        counts, is_asked = _Counts(), bytearray()
        rows = self._counted(counts, is_asked)
        columns = ColumnTypes(self.out, (pq.read_schema(one) for one in self._files() if format_of(one) == "parquet"))
        while some := list(islice(rows, _ROWS_SEEN_AT_ONCE)):
            columns.see(some)
            self.watcher.counting("predict", "reading", counts.rows, None)
        if not counts.answered:
            causes = [f"{place}: {reason}" for reason, place in counts.first_places.items()]
            raise InputError(f"{self.source.path} has no row to answer" + (f"; {causes[-1]}" if causes else ""))
        added = {self.column: pa.string()} | ({self._top_column: _TOP_TYPE} if self.predictor.top_k else {})
        if taken := [name for name in columns.types if plain_name(name) in map(plain_name, added)]:
            raise InputError(f"{self.source.path} has a column '{taken[0]}' already; name the new one with --column")
        return counts, columns.types | added, is_asked

    @property
    def _top_column(self) -> str:
        return f"{self.column}_top_k"

    def _counted(self, counts: _Counts, is_asked: bytearray) -> Iterator[Values]:
        for row, found in self.predictor.rows(self.source):
            if isinstance(row.fault, BadRow) and not self.source.skip_bad_rows:
                raise InputError(f"{row.where}: {row.fault}")
            is_row = _is_kept(row)
            counts.rows += is_row
            if isinstance(found, PromptRow):
                counts.answered += 1
            else:
                is_known = str(found) in counts.first_places or len(counts.first_places) < 5
                reason = str(found) if is_known else "other faults"
                (counts.unanswered if is_row else counts.dropped)[reason] += 1
                counts.first_places.setdefault(reason, row.where)
            if is_row:
                is_asked.append(isinstance(found, PromptRow))
                yield row.values

    def _answer(self, answering: Answering, log: PredictionLog, batches: int, total: int) -> None:
        done = min(total, batches * ROWS_AT_ONCE)
        self.watcher.counted()
        if done:
            self.watcher.note(f"Going on after {done:,} of {total:,} rows")
        elif log.other_attempts():
            self.watcher.note("An unfinished attempt had another model, input or settings, so its answers aren't used")
        if done < total:
            self.watcher.note(f"Answering {total - done:,} rows")
            self.watcher.counting("predict", "answering", done, total)
            with closing(answering(self.predictor, self.source, batches)) as following:
                for answers in following:
                    log.add(answers)
                    self.watcher.counting("predict", "answering", done := done + len(answers), total)

    def _rows(self, answers: Iterator[dict[str, Any]], is_asked: bytearray, counts: _Counts) -> Iterator[Values]:
        for number, row in enumerate(filter(_is_kept, rows_and_faults(self.source))):
            values = dict.fromkeys(row.columns().names, "") if row.fault else row.values
            answer = next(answers) if is_asked[number] else _NO_ANSWER
            counts.cut_off += answer["cut_off"]
            top = {self._top_column: answer["top"]} if self.predictor.top_k else {}
            yield values | {self.column: answer["text"]} | top
            if not number % _ROWS_SEEN_AT_ONCE:
                self.watcher.counting("predict", "writing", number, counts.rows)

    def _told(self, counts: dict[str, Any]) -> dict[str, Any]:
        for kind, fate in (("unanswered", "have no prediction"), ("dropped", "were left out")):
            for reason, count in counts[kind].items():
                self.watcher.warn(f"{count:,} row(s) {fate}, the first at {counts['first_places'][reason]}: {reason}")
        if counts["cut_off"]:
            self.watcher.warn(f"{counts['cut_off']:,} answer(s) were cut off by --max-tokens or the model's context")
        return {"out": str(self.out)} | {name: value for name, value in counts.items() if name != "first_places"}


def _is_kept(row: Row) -> bool:
    """A row of empty cells is one. A title, a repeated header and a line that can't be parsed are not."""
    return not row.fault or str(row.fault) == EMPTY_ROW

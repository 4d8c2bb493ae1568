"""The second pass: examples go to an Arrow file, a few at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from raytune_ft.data.chat import DOUBLED_BOS, Renderer, Tokens
from raytune_ft.data.control_tokens import AS_TEXT, MARK
from raytune_ft.data.examples import Example
from raytune_ft.data.intake import Intake, OnRows
from raytune_ft.data.report import Sample
from raytune_ft.data.split import Indices

_BATCH_TOKENS = 1 << 16
_BATCHES_JOINED = 32
_BATCH_CHARACTERS = 1 << 19
_NEXT_SEQUENCE = "\n\n[next sequence of the same row]\n"


@dataclass
class Totals:
    tokens: int = 0
    loss_tokens: int = 0
    lengths: Counter[int] = field(default_factory=Counter)

    @property
    def examples(self) -> int:
        return self.lengths.total()

    def spread(self) -> dict[str, int]:
        lengths = sorted(self.lengths)
        reached = np.cumsum([self.lengths[length] for length in lengths])
        shares = {"min": 0, "median": 0.5, "p95": 0.95, "max": 1}
        return {name: lengths[np.searchsorted(reached, share * self.examples)] for name, share in shares.items()}


def write_examples(path: Path, schema: pa.Schema, examples: Iterable[Example]) -> Totals:
    totals = Totals()
    batches = _counted_batches(examples, schema, totals)
    with path.open("wb") as file, pa.ipc.new_stream(file, schema) as writer:
        # Small as Python lists, but large in the file: opening it touches a few pages of every batch.
        while joined := list(islice(batches, _BATCHES_JOINED)):
            writer.write_batch(pa.concat_batches(joined))
    return totals


def _counted_batches(examples: Iterable[Example], schema: pa.Schema, totals: Totals) -> Iterator[pa.RecordBatch]:
    batch, written = [], 0
    for example in examples:
        batch.append(example.record)
        totals.lengths[max(len(tokens.ids) for tokens in example.sequences)] += 1
        for tokens in example.sequences:
            totals.tokens += len(tokens.ids)
            totals.loss_tokens += sum(tokens.trained[1:])  # nothing predicts the first token
        if totals.tokens - written >= _BATCH_TOKENS:
            yield pa.RecordBatch.from_pylist(batch, schema)
            batch, written = [], totals.tokens
    if batch:
        yield pa.RecordBatch.from_pylist(batch, schema)


class Packer:
    """Joins documents as BOS text EOS and cuts the stream into sequences. Tokenises no further than the budget."""

    def __init__(self, renderer: Renderer, intake: Intake, order: Indices, budget: int | None, on_rows: OnRows) -> None:
        self._on_rows = on_rows
        self._renderer, self._intake, self._order, self._budget = renderer, intake, order, budget
        self.documents = 0
        self.cut_short = False
        self.first: list[Example] = []

    def __iter__(self) -> Iterator[Example]:
        length, room = self._renderer.rendering.sequence_length, self._budget
        pending: list[int] = []
        for ids in self._documents():
            self.documents += 1
            if room is not None:
                self.cut_short = len(ids) > room
                ids = ids[:room]
                room -= len(ids)
            pending += ids
            whole = len(pending) - len(pending) % length
            yield from (self._example(pending[start : start + length]) for start in range(0, whole, length))
            del pending[:whole]
            if room == 0:
                break
        if len(pending) > 1:
            yield self._example(pending)

    def _example(self, ids: list[int]) -> Example:
        example = Example({"input_ids": ids}, [Tokens(ids, [True] * len(ids))])
        if len(self.first) < 3:
            self.first.append(example)
        return example

    def _documents(self) -> Iterator[list[int]]:
        tokenizer = self._renderer.tokenizer
        bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
        # Where one token serves as both, the EOS before a document is its BOS.
        opening = [] if bos is None or (bos == eos and not self._renderer.adds_bos) else [bos]
        counted: set[int] = set()
        for texts in self._batches():
            if self.documents:
                self._on_rows("tokenising", self.documents, len(self._order))
            for (index, text), ids in zip(texts, self._renderer.encode([text for _, text in texts]), strict=True):
                if MARK in text and index not in counted:
                    counted.add(index)
                    self._intake.notes[AS_TEXT] += 1
                while ids[:2] == [bos, bos]:
                    self._intake.notes[DOUBLED_BOS] += 1
                    ids = ids[1:]
                closing = [] if eos is None or ids[-1:] == [eos] else [eos]
                yield (ids if ids[:1] == opening else opening + ids) + closing

    def _batches(self) -> Iterator[list[tuple[int, str]]]:
        texts, size = [], 0
        for index in self._order:
            text = self._renderer.marked(self._intake[index])
            texts.append((int(index), text))
            size += len(text)
            if size >= _BATCH_CHARACTERS:
                yield texts
                texts, size = [], 0
        if texts:
            yield texts


def samples_of(examples: list[Example], tokenizer: Any) -> list[Sample]:
    """One sample for a row, or one for each side of a pair."""
    spans: dict[str, list[tuple[str, bool]]] = {}
    for tokens in (tokens for example in examples for tokens in example.sequences):
        shown = spans.setdefault(tokens.label, [])
        if shown:
            shown.append((_NEXT_SEQUENCE, False))
        end, before = 0, ""
        for trained, run in groupby(tokens.trained):
            end += len(list(run))
            # Decoded from the start each time: on its own, a piece can lose its leading space.
            text = tokenizer.decode(tokens.ids[:end], clean_up_tokenization_spaces=False)
            shown.append((text[len(before) :], trained))
            before = text
    return [Sample(shown, label) for label, shown in spans.items()]

"""Runs both passes over a stage's data, and reports on them."""

import json
import pickle
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from raytune_ft.core.errors import InputError
from raytune_ft.data.chat import Renderer
from raytune_ft.data.columns import BadRow, Dropped
from raytune_ft.data.examples import CONTEXT, NO_TRAINED_TOKENS, SCHEMAS, shape_of
from raytune_ft.data.intake import Intake, OnRows, Rows, feeds_of
from raytune_ft.data.prompt_rows import PromptRow, prompt_row
from raytune_ft.data.questions import Counting
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.report import Report, Sample
from raytune_ft.data.rows import Row, counting_of
from raytune_ft.data.shapes import Kind
from raytune_ft.data.split import IN_VALIDATION, TRAINED_BEFORE, Indices, Split, generator, repeated, trained_hashes
from raytune_ft.data.writing import Packer, Totals, samples_of, write_examples
from raytune_ft.stage.trained_prompts import add_trained_prompts

TRAIN, VALIDATION = "train.arrow", "validation.arrow"
HELD_OUT_ROWS, PROMPT_ROWS = "held_out.jsonl", "prompt_rows.pickle"
_REPEAT_BELOW_1 = "left out by a repeat below 1"
_FEW = 0.1  # the share of rows that may be dropped for their length unasked


@dataclass(frozen=True)
class _Written:
    rows: Indices  # each row that reached the file, once
    totals: Totals
    samples: list[Sample]


@dataclass(frozen=True)
class Builder:
    kind: Kind
    tokenizer: Any
    rendering: Rendering
    split: Split
    folder: Path
    on_rows: OnRows

    def build(self, rows: Rows, validation: Rows | float | None) -> Report:
        seed = self.rendering.seed
        with ExitStack() as spools:
            intake = self._read(rows, "train on", spools)
            held, other = np.zeros(len(intake), bool), None
            if isinstance(validation, float):
                held = self.split.by_fraction(intake, validation, seed)
            elif validation is not None:
                other = self._read(validation, "validate on", spools)
                if self.split.rule != "format 1":
                    _require_same_columns(intake, other)
                held, seen = self.split.overlap(intake, other)
                intake.dropped[IN_VALIDATION], other.dropped[TRAINED_BEFORE] = int(held.sum()), int(seen.sum())
                if held.all():
                    raise InputError(
                        f"{_names(intake)}: no rows to train on, since every prompt is also in {_names(other)}. "
                        "To hold out a part of one file, write `validation: 0.1`"
                    )

            order = repeated(intake, held, seed)
            chosen = len(np.unique(order))
            if self.kind == "cpt":
                generator(seed, "documents").shuffle(order)
            train = self._write(TRAIN, intake, order, self.rendering.max_tokens)
            add_trained_prompts(self.folder, trained_hashes(intake, train.rows))
            intake.dropped[_REPEAT_BELOW_1] = int((~held).sum()) - chosen
            intake.dropped["beyond max_tokens"] = chosen - len(train.rows)

            checked = None
            if other is not None:
                checked = self._write(VALIDATION, other, repeated(other, seen, seed), None)
                other.dropped[_REPEAT_BELOW_1] = int((~seen).sum()) - len(checked.rows)
            elif held.any():
                checked = self._write(VALIDATION, intake, np.flatnonzero(held), None)
            if checked:
                self._write_held_out(other or intake, checked.rows)
        return self._report(intake, train, other, checked)

    def _read(self, rows: Rows, purpose: str, spools: ExitStack) -> Intake:
        spool = spools.enter_context(tempfile.TemporaryFile(dir=self.folder))  # noqa: SIM115
        intake = Intake(self.kind, self.tokenizer, self.rendering, spool)
        for feed in feeds_of(rows, self.kind):
            if self.split.rule == "prompt":
                feed.source.require_one_split()
            intake.take(feed, self.on_rows)
        if self.rendering.overlong == "auto" and intake.too_long > _FEW * (len(intake) + intake.too_long):
            raise InputError(self._too_many_too_long(intake))
        if not len(intake):
            why = [f"{count} dropped: {reason}" for reason, count in intake.dropped.items()] or ["it is empty"]
            if any("max_length" in reason for reason in intake.dropped):
                why.append(f"max_length is {self.rendering.max_length}")
            why += [warning for warning in intake.warnings if not warning.endswith("gave no rows")]
            raise InputError(f"{_names(intake)}: no rows to {purpose} ({'; '.join(why)})")
        return intake

    def _too_many_too_long(self, intake: Intake) -> str:
        assert intake.longest is not None
        (where, longest), rendering = intake.longest, self.rendering
        limit = rendering.max_prompt_length if longest.limit == "max_prompt_length" else rendering.limit
        counts_answer = rendering.answer_tokens and longest.limit != "max_prompt_length"
        answer = f", with max_completion_length's {rendering.answer_tokens:,}" if counts_answer else ""
        about = "about " if longest.is_estimate else ""
        remedy = "Use a model with a longer context"
        if longest.limit != CONTEXT:
            remedy = f"To keep them, write `{longest.limit}: {longest.needed}` under `train:`, or leave it out"
        return (
            f"{intake.too_long:,} of {_rows(len(intake) + intake.too_long)} of {_names(intake)} are longer than "
            f"{longest.limit} ({limit:,} tokens); the longest, {where}, has {about}{longest.needed:,}{answer}. "
            f"{remedy}. "
            "To do without them, give the stage `overlong: drop`; to cut their prompts' starts, `overlong: cut`"
        )

    def _write_held_out(self, intake: Intake, rows: Indices) -> None:
        """As the files have them, so that `eval --data` takes the result; and as prompts to answer."""
        positions = np.asarray(intake.positions)
        with (
            (self.folder / HELD_OUT_ROWS).open("w", encoding="utf-8", errors="backslashreplace") as file,
            (self.folder / PROMPT_ROWS).open("wb") as prompts,
        ):
            for feed, (_, span) in zip(intake.feeds, intake.sources, strict=True):
                wanted = set(positions[rows[(rows >= span.start) & (rows < span.stop)]].tolist())
                counting = counting_of(feed.read, feed.source)
                for position, row in zip(range(max(wanted, default=-1) + 1), feed.read(), strict=False):
                    if position in wanted:
                        place = {"source_file": Path(row.file).name, "source_line": row.line}
                        print(json.dumps(row.values | place, ensure_ascii=False, default=str), file=file)
                        if intake.has_prompts and (found := self._prompt_row(row, counting)):
                            pickle.dump(found, prompts)

    def _prompt_row(self, row: Row, counting: Callable[[], Counting]) -> PromptRow | None:
        """None for a plain document."""
        fields = row.fields()
        is_document = isinstance(shape_of(self.kind, fields, self.rendering, counting), str)
        if is_document and not fields.first("prompt", "question"):
            return None
        with suppress(BadRow, Dropped):
            found = prompt_row(row.fields(), self.kind, self.rendering.template, counting)
            return replace(found, where=f"{Path(row.file).name}, {row.unit} {row.line}")
        return None

    def _write(self, name: str, intake: Intake, order: Indices, budget: int | None) -> _Written:
        path, schema = self.folder / name, SCHEMAS[self.kind]
        if self.kind == "cpt":
            packer = Packer(Renderer(self.tokenizer, self.rendering), intake, order, budget, self.on_rows)
            totals = write_examples(path, schema, packer)
            if not totals.examples:
                raise InputError(f"{intake.sources[0][0].path}: {NO_TRAINED_TOKENS}, as the text is a single token")
            if packer.cut_short:
                intake.truncated["document cut at max_tokens"] += 1
            rows, shown = np.unique(order[: packer.documents]), [[example] for example in packer.first]
        else:
            totals = write_examples(path, schema, (example for index in order for example in intake[index]))
            rows = np.unique(order)
            shown = [intake[index] for index in _rows_to_show(intake, rows)]
        return _Written(rows, totals, [sample for row in shown for sample in samples_of(row, self.tokenizer)])

    def _report(self, intake: Intake, train: _Written, other: Intake | None, checked: _Written | None) -> Report:
        identities = np.asarray(intake.identities)
        held_out = len(checked.rows) if checked and other is None else 0
        warnings = _warnings(intake) + self._kind_warnings(train)
        validation = None
        if checked:
            validation = {
                "rows": len(checked.rows),
                "dropped": _counts(other.dropped) if other is not None else {},
                "truncated": _counts(other.truncated) if other is not None else {},
                "trained_on": self.split.count_seen(other) if other and self.split.rule == "none" else 0,
                "examples": checked.totals.examples,
                "tokens": checked.totals.tokens,
                "loss_tokens": checked.totals.loss_tokens,
            }
        if other is not None:
            said = intake.notes.keys()
            warnings += [f"validation: {text}" for text in _warnings(other) if not text.endswith(tuple(said))]
        return Report(
            rows=len(train.rows) + held_out,
            dropped=_counts(intake.dropped),
            truncated=_counts(intake.truncated),
            held_out=held_out,
            duplicates=len(identities) - len(np.unique(identities)),
            also_in_validation=intake.dropped[IN_VALIDATION],
            examples=train.totals.examples,
            tokens=train.totals.tokens,
            loss_tokens=train.totals.loss_tokens,
            lengths=train.totals.spread(),
            validation=validation,
            columns=intake.columns,
            unused_columns=list(intake.unused),
            system_prompt=intake.system_prompt,
            warnings=warnings,
            samples=train.samples,
        )

    def _kind_warnings(self, train: _Written) -> list[str]:
        warnings, budget = [], self.rendering.max_tokens
        if self.kind == "cpt" and self.tokenizer.eos_token_id is None:
            warnings.append("missing EOS: the tokenizer has none, so nothing marks the end of a document")
        if self.kind == "cpt" and budget and train.totals.tokens < budget - 1:
            warnings.append(f"the data has {train.totals.tokens:,} tokens, fewer than max_tokens ({budget:,})")
        return warnings


def _require_same_columns(train: Intake, validation: Intake) -> None:
    """A validation file without `columns` of its own could be scored on another task than the one that is trained."""
    if any(source.columns for source, _ in validation.sources):
        return
    for source, _ in train.sources:
        for field, column in source.columns.items():
            if column in validation.unused:
                raise InputError(
                    f"{_names(validation)}: training reads the {field} from '{column}', which these rows have too, but "
                    f"would not be read from. Give `validation:` its own `columns: {{{field}: {column}}}`"
                )


def _rows_to_show(intake: Intake, rows: Indices) -> list[int]:
    """The first row of each source, and further ones up to three."""
    firsts = {int(row) for _, span in intake.sources[:8] for row in rows[np.searchsorted(rows, span.start) :][:1]}
    further = [int(row) for row in rows[:3] if row not in firsts]
    return sorted([*firsts, *further[: max(0, 3 - len(firsts))]])


def _warnings(intake: Intake) -> list[str]:
    warnings = intake.warnings + [f"{_rows(count)}: {note}" for note, count in sorted(intake.notes.items())]
    if count := intake.dropped[NO_TRAINED_TOKENS]:
        warnings.append(f"{_rows(count)}: {NO_TRAINED_TOKENS}, as in a conversation without the assistant; dropped")
    return warnings


def _names(intake: Intake) -> str:
    return ", ".join(source.path for source, _ in intake.sources)


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"


def _counts(counter: Counter[str]) -> dict[str, int]:
    return {reason: count for reason, count in counter.most_common() if count}

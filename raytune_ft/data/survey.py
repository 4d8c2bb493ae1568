"""What a source holds and how much of it, found without a tokenizer."""

from dataclasses import astuple, dataclass, is_dataclass
from functools import partial
from typing import Any

import regex

from raytune_ft.core.errors import InputError
from raytune_ft.data.columns import Fields, plain_name
from raytune_ft.data.examples import shape_of
from raytune_ft.data.feedback import is_feedback
from raytune_ft.data.left_over import unused_columns
from raytune_ft.data.questions import Question
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.rows import counting_of, interpreted, rows_and_faults
from raytune_ft.data.shapes import UNSPACED, Kind
from raytune_ft.data.sources import Source

# A few words, or worked steps that end in them.
_CHECKABLE = regex.compile(rf"(?s:.*####)?\s*(?!(.*?[{UNSPACED}]){{7}})\S{{1,30}}( \S{{1,30}}){{0,2}}\s*")
_FEW_CLASSES = 10


@dataclass(frozen=True)
class Survey:
    rows: int  # that could be trained on
    all_alike: bool
    size: int  # bytes of text
    has_teacher: bool  # some questions carry a teacher's probabilities


@dataclass(frozen=True)
class Answers:
    """A column of answers that a reward could check."""

    column: str
    are_replies: bool  # the rows show what to reply: a class label, or a completion beside the answer


def survey(source: Source, kind: Kind) -> Survey:
    """Raises InputError for the first row that a stage of this kind would refuse."""
    rows = partial(rows_and_faults, source, "file" if kind == "cpt" else "line")
    counting, rendering = counting_of(rows, source), Rendering()
    count = size = 0
    first, all_alike, has_teacher = None, True, False
    for row, (fields, shape) in interpreted(
        rows(), source, lambda one: (one, shape_of(kind, one, rendering, counting))
    ):
        unused_columns(fields, kind, row.where)
        first = shape if first is None else first
        all_alike = all_alike and shape == first
        has_teacher = has_teacher or (isinstance(shape, Question) and shape.teacher_probs is not None)
        count, size = count + 1, size + _size(shape)
    if not count:
        raise InputError(f"{source.path} has no rows to train on")
    return Survey(count, all_alike, size, has_teacher)


def holds_feedback(source: Source) -> bool:
    return next((found for _, found in interpreted(rows_and_faults(source), source, is_feedback)), False)


def checkable_answers(source: Source) -> Answers | None:
    answers, column, shows_a_reply = [], "", False
    for row, fields in interpreted(rows_and_faults(source), source, lambda fields: fields):
        answer = fields.get("answer")
        column = fields.file.name_of(fields.used.get("answer", ""))
        if not isinstance(answer, str | int | float) or not is_checkable(str(answer)):
            return None
        if row.values.get(column) != answer:  # a reward takes a column's name, and no path into it
            return None
        answers.append(str(answer))
        shows_a_reply = shows_a_reply or _shows_a_reply(fields)
    is_label = "answer" not in source.columns and plain_name(column) in ("label", "target")
    return Answers(column, shows_a_reply or is_label or are_classes(answers)) if answers else None


def is_checkable(answer: str) -> bool:
    return bool(_CHECKABLE.fullmatch(answer))


def _shows_a_reply(fields: Fields) -> bool:
    return fields.has("completion") or (fields.has("messages") and "assistant" in str(fields.get("messages")))


def are_classes(answers: list[str]) -> bool:
    """Words that repeat, or may yet in a small file; or numbers that are few, or count up without a gap."""
    distinct = set(answers)
    if any("####" in answer for answer in distinct):
        return False
    if not all(regex.search(r"^\W*\d|\\", answer) for answer in distinct):
        return len(answers) < 2 * _FEW_CLASSES or len(distinct) * 2 <= len(answers)
    counts_up = any(distinct == {str(start + place) for place in range(len(distinct))} for start in (0, 1))
    return len(distinct) * (2 if len(distinct) <= _FEW_CLASSES else 10 if counts_up else len(answers)) <= len(answers)


def _size(value: Any) -> int:
    if isinstance(value, str):
        return len(value.encode(errors="replace"))
    if is_dataclass(value) and not isinstance(value, type):
        return _size(astuple(value))
    if isinstance(value, dict):
        return _size(list(value.values()))
    return sum(map(_size, value)) if isinstance(value, list | tuple) else 0

"""What a source holds and how much of it, found without a tokenizer."""

import re
from array import array
from collections.abc import Iterator
from dataclasses import astuple, dataclass, is_dataclass
from functools import cache
from itertools import islice
from typing import Any

from raytune_ft.core.errors import InputError
from raytune_ft.data.columns import BadRow, Fields, plain_name
from raytune_ft.data.examples import shape_of
from raytune_ft.data.questions import Counting, Question, infer_counting
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.rows import interpreted, rows_and_faults
from raytune_ft.data.shapes import Kind, Pair
from raytune_ft.data.sources import Source

_ROWS_LOOKED_AT = 200
_CHECKABLE = re.compile(r"(?s:.*####)?\s*\S{1,30}( \S{1,30}){0,2}\s*")  # a few words, or worked steps that end in them


@dataclass(frozen=True)
class Survey:
    rows: int  # that could be trained on
    all_alike: bool
    size: int  # bytes of text
    has_teacher: bool  # some questions carry a teacher's probabilities
    long_row: int  # the bytes that 99 rows in 100 stay within


def survey(source: Source, kind: Kind) -> Survey:
    """Raises InputError for the first row that a stage of this kind would refuse."""

    def rows() -> Iterator[Any]:
        return rows_and_faults(source, "file" if kind == "cpt" else "line")

    @cache
    def counting() -> Counting:
        if source.answers_from is not None:
            return source.answers_from
        return infer_counting((row.where, Fields(row.values, source.columns)) for row in rows())

    sizes, rendering = array("q"), Rendering()
    first, all_alike, has_teacher = None, True, False
    for _, shape in interpreted(rows(), source, lambda fields: shape_of(kind, fields, rendering, counting)):
        first = shape if first is None else first
        all_alike = all_alike and shape == first
        has_teacher = has_teacher or (isinstance(shape, Question) and shape.teacher_probs is not None)
        unseen = min(_size(shape.chosen), _size(shape.rejected)) if isinstance(shape, Pair) else 0
        sizes.append(_size(shape) - unseen)
    if not sizes:
        raise InputError(f"{source.path} has no rows to train on")
    return Survey(len(sizes), all_alike, sum(sizes), has_teacher, sorted(sizes)[len(sizes) * 99 // 100])


def answer_column(source: Source) -> str | None:
    """The column of answers that a reward could check, where the first rows all have one."""
    found = set()
    for row in islice((row for row in rows_and_faults(source) if not row.fault), _ROWS_LOOKED_AT):
        fields = Fields(row.values, source.columns)
        try:
            answer = fields.get("answer")
        except BadRow:
            return None
        if not isinstance(answer, str | int | float) or not _CHECKABLE.fullmatch(str(answer)):
            return None
        found.add(fields.used["answer"])
    column = found.pop() if len(found) == 1 else None
    return column if column and column in row.values else None


def has_only_answers(source: Source, column: str) -> bool:
    """Whether the rows say what is right, but show no reply to imitate. A `label` or `target` is such a reply."""
    row = next(row for row in rows_and_faults(source) if not row.fault)
    fields = Fields(row.values, source.columns)
    shows_a_reply = fields.has("completion") or (fields.has("messages") and "assistant" in str(fields.get("messages")))
    return not shows_a_reply and ("answer" in source.columns or plain_name(column) not in ("label", "target"))


def _size(value: Any) -> int:
    if isinstance(value, str):
        return len(value.encode(errors="replace"))
    if is_dataclass(value) and not isinstance(value, type):
        return _size(astuple(value))
    if isinstance(value, dict):
        return _size(list(value.values()))
    return sum(map(_size, value)) if isinstance(value, list | tuple) else 0

"""Multiple-choice rows: their options, their answer and the teacher's probabilities."""

import math
import re
import string
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from raytune_ft.core.errors import InputError
from raytune_ft.data.citations import cited_labels, cites_others, cites_own_labels
from raytune_ft.data.columns import BadRow, Fields, is_filled
from raytune_ft.data.messages import as_json_text, as_text, unpacked

DIGITS = "1234567890"
Counting = Literal[0, 1, "text"]

_LETTERS = string.ascii_uppercase
_LABEL = re.compile(r"\s*\(?(?:([A-Za-z])[).:]|(\d{1,2})(?:\)|[.:](?=\s)))\s*")


@dataclass(frozen=True)
class Question:
    question: str
    options: list[str]
    answer: int
    teacher_probs: list[float] | None
    shuffleable: bool


def question_of(fields: Fields, counting: Callable[[], Counting]) -> Question:
    if not (fields.has("options") and fields.has("answer")):
        raise fields.missing("a question, options and an answer")
    fields.check_verdict()
    options, labels = options_of(fields)
    return replace(
        unanswered_question(fields),
        answer=_answer(_written_answer(fields, options), options, labels, counting),
        teacher_probs=_teacher_probs(fields.get("teacher_probs"), len(options)),
    )


def unanswered_question(fields: Fields) -> Question:
    """As the model is shown it. Its `answer` is -1."""
    options, labels = options_of(fields)
    bare = _without_labels(options)
    shown = _labelled(fields, options, labels)
    return Question(question_text(fields), shown or bare, -1, None, shuffleable=not shown and not cites_others(bare))


def trace_options(fields: Fields) -> list[str]:
    """Labels that stand in the options' text are kept, since a trace may speak of them."""
    options, labels = options_of(fields)
    return _labelled(fields, options, labels) or options


def _labelled(fields: Fields, options: list[str], labels: list[str] | None) -> list[str] | None:
    """The options under their labels, where one of them needs those, as "both A and B" does."""
    bare, numbers = _without_labels(options), [str(place) for place in range(len(options) + 1)]
    if bare == options and cites_own_labels(options):
        return options
    if re.search(r"\D0,", fields.used["options"]) and cited_labels(bare, numbers[:-1]):
        labels = numbers[:-1]  # option_0, option_1
    elif not labels or "NONE" in labels or labels == numbers[1:]:
        labels = list(_LETTERS[: len(options)])
    if not (cited := cited_labels(bare, labels)):
        return None
    if bare != options and options[0].lstrip("( ")[0].upper() == cited[0]:
        return options
    return [f"{label}) {option}" for label, option in zip(cited, bare, strict=False)]


def question_text(fields: Fields) -> str:
    field = fields.first("question", "prompt")
    if field is None and fields.lacks("question", "prompt"):
        field = "input" if fields.has("input") else "text" if fields.lacks("input") and fields.has("text") else None
    if field is None:
        raise fields.missing("a question beside the options")
    if fields.file.template:
        question = filled_template(fields).strip()
    else:
        question = (input_text(fields) if field == "input" else as_text(fields.need(field), "question")).strip()
    if not question:
        raise BadRow("the question is empty")
    context = input_text(fields).strip() if field != "input" else ""
    return f"{context}\n\n{question}" if context else question


def filled_template(fields: Fields) -> str:
    assert fields.file.template is not None
    cells = fields.get("question")
    return fields.file.template.fill(list(map(cell_text, cells)))


def cell_text(cell: Any) -> str:
    """Empty for a null or NaN. Parquet has dates and other types that JSON lacks."""
    if cell is None or cell != cell:
        return ""
    return as_json_text(cell, "prompt") if isinstance(cell, dict | list | bool) else str(cell)


def input_text(fields: Fields) -> str:
    value = fields.get("input")
    parts = value if isinstance(fields.file.chosen.get("input"), tuple) else [value]
    return "\n\n".join(as_json_text(part, "input") for part in parts if is_filled(part))


def options_of(fields: Fields) -> tuple[list[str], list[str] | None]:
    """The options as written, and their labels where the file keeps those apart."""
    value, labels = unpacked(fields.get("options"), "options"), None
    if isinstance(value, dict):
        value, labels = (value["text"], value.get("label")) if "text" in value else (list(value.values()), list(value))
    elif isinstance(value, list) and value and all(isinstance(item, dict) and "text" in item for item in value):
        value, labels = [item["text"] for item in value], [item.get("label") for item in value]
    if not isinstance(value, list):
        raise BadRow(f"the options should be a list, not {value!r:.60}")
    options = ["" if item is None else as_text(item, "option").strip() for item in value]
    while options and not options[-1]:
        options.pop()  # a table has as many columns as its longest question
    if "" in options:
        raise BadRow(f"option {options.index('') + 1} is empty")
    if not 2 <= len(options) <= len(DIGITS):
        raise BadRow(f"a question needs 2 to {len(DIGITS)} options, each answered by one digit, but has {len(options)}")
    return options, [str(label).upper() for label in labels[: len(options)]] if isinstance(labels, list) else None


def _without_labels(options: list[str]) -> list[str]:
    marks = [_LABEL.match(option) for option in options]
    for place, (mark, option) in enumerate(zip(marks, options, strict=True)):
        in_turn = mark and (mark[1] or mark[2]).upper() in (_LETTERS[place], str(place + 1))
        if not mark or not in_turn or mark.end() == len(option):
            return options
    return [_LABEL.sub("", option, count=1) for option in options]


def _written_answer(fields: Fields, options: list[str]) -> str:
    value = fields.need("answer")
    answer = as_text(value, "answer").strip()
    if isinstance(value, float) and answer not in options and not _number(answer):
        return repr(value) if repr(value) in options else answer  # 1.50 for the option 1.5
    return answer


def _number(answer: str) -> int | None:
    return int(whole[1]) if (whole := re.fullmatch(r"(\d{1,9})(?:\.0+)?", answer)) else None


def _letter(answer: str) -> int | None:
    return _LETTERS.index(letter[1].upper()) if (letter := re.fullmatch(r"\(?([A-Za-z])[).]?", answer)) else None


def _by_text(answer: str, options: list[str]) -> int | None:
    bare = _without_labels(options)
    for texts, wanted in ((options, answer), (bare, answer), (list(map(_folded, bare)), _folded(answer))):
        if wanted in texts:
            return texts.index(wanted)
    return None


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _answer(answer: str, options: list[str], labels: list[str] | None, counting: Callable[[], Counting]) -> int:
    if labels and answer.upper() in labels:
        return labels.index(answer.upper())
    number, letter, place = _number(answer), _letter(answer), _by_text(answer, options)
    if number is not None and (start := counting()) != "text":
        if not 0 <= number - start < len(options):
            raise BadRow(f"the answer is {answer}, but the options count from {start} to {len(options) - 1 + start}")
        return number - start
    if letter is not None and letter < len(options) and (place in (None, letter) or counting() != "text"):
        return letter
    if place is None:
        raise BadRow(
            f"the answer {answer!r:.60} is not the letter, number or text of one of the {len(options)} options"
        )
    return place


def infer_counting(rows: Iterable[tuple[str, Fields]]) -> Counting:
    """How one source's numeric answers are meant. Asks unless its rows leave exactly one reading."""
    against: dict[Counting, str] = {}
    first_number, spelled_out, marked = "", 0, 0
    for where, fields in rows:
        try:
            options, labels = options_of(fields)
            answer = _written_answer(fields, options)
        except BadRow:
            continue  # reported when its turn comes
        number, is_text = _number(answer), _by_text(answer, options) is not None
        if number is None or (labels and answer in labels):
            spelled_out += is_text and _letter(answer) is None
            marked += not is_text
        elif is_text or number <= len(options):
            first_number = first_number or f"{where}: the answer is {answer}"
            fits: dict[Counting, bool] = {0: number < len(options), 1: 1 <= number <= len(options), "text": is_text}
            for reading in fits:
                if not fits[reading]:
                    against.setdefault(reading, f"{where} has the answer {answer}")
    if spelled_out > marked and "text" not in against:
        return "text"
    readings: list[Counting] = [reading for reading in (0, 1, "text") if reading not in against]
    if not first_number or len(readings) == 1:
        return readings[0] if first_number else 1
    ask = "Set `answers_from: 0` or `answers_from: 1` on the source"
    if not readings:
        raise InputError(f"the answers count neither from 0 nor from 1: {against[0]}, and {against[1]}. {ask}.")
    if "text" in readings:
        raise InputError(
            f"{first_number}, which could be an option's number or its text. {ask}, or `answers_from: text`."
        )
    raise InputError(f"{first_number}, and no row shows whether answers count from 0 or from 1. {ask}.")


def _teacher_probs(value: Any, count: int) -> list[float] | None:
    value = unpacked(value, "teacher_probs")
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value, key=lambda key: (len(key), key))]
    if value is None or value == []:
        return None
    try:
        probs = [float(item) for item in value if item not in (None, "")]
    except (TypeError, ValueError, OverflowError):
        raise BadRow(f"teacher_probs should be a list of numbers, not {value!r:.60}") from None
    if not probs:
        return None
    if len(probs) != count:
        raise BadRow(f"there are {len(probs)} teacher_probs for {count} options")
    total = sum(probs)
    # The sum may be below 1: a teacher puts some probability on other tokens.
    if not math.isfinite(total) or min(probs) < 0 or not 0 < total <= 1.05:
        raise BadRow(f"teacher_probs should be probabilities that sum to at most 1, not {probs}")
    return [prob / total for prob in probs]

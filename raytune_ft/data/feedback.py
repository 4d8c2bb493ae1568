"""Rows of unpaired feedback: an answer, and a thumb up or down."""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from raytune_ft.data.columns import VERDICTS, BadRow, Columns, Dropped, Fields, is_filled, plain_name
from raytune_ft.data.questions import Counting
from raytune_ft.data.shapes import Exchange, supervised_of

_LABEL_NAMES = (
    *("label", "verdict", "thumbs", "thumb", "thumbsup", "feedback", "userfeedback", "vote", "rating", "liked"),
    *("helpful", "desirable", "ktotag", "correct", "iscorrect", "good", "score"),
)
_LABELS = VERDICTS | {
    **dict.fromkeys(("+1", "thumbsup", "like", "liked", "upvote", "positive", "helpful", "desirable"), True),
    **dict.fromkeys(("-1.0", "thumbsdown", "dislike", "disliked", "downvote", "negative"), False),
    **dict.fromkeys(("unhelpful", "nothelpful", "undesirable"), False),
}
_DECORATION = re.compile(r"[\s_:\ufe0f\U0001f3fb-\U0001f3ff]|(?<=[a-z])-")  # as in `:thumbs-up:`, and skin tones


@dataclass(frozen=True)
class Feedback(Exchange):
    label: bool = True


def feedback_of(fields: Fields, template: str, counting: Callable[[], Counting]) -> Feedback:
    """The label is about a conversation's last answer."""
    if not label_column(fields.file):
        raise fields.missing("a 'label' of true and false, 1 and 0, or up and down (`columns: {verdict: NAME}`)")
    unjudged = copy.copy(fields)
    unjudged.check_verdict = lambda: None  # type: ignore[method-assign]
    exchange, label = supervised_of(unjudged, template, counting), _label(fields)
    if not isinstance(exchange, Exchange):
        raise fields.missing("messages, or a prompt and a completion")
    prompt, completion = exchange.prompt, exchange.completion
    if isinstance(completion, list):
        if not completion or completion[-1]["role"] != "assistant":
            raise BadRow("the conversation should end in the answer that the label is about")
        if earlier := completion[:-1]:
            asked = [{"role": "user", "content": prompt.content}] if isinstance(prompt.content, str) else prompt.content
            prompt, completion = replace(prompt, content=asked + earlier), completion[-1:]
    return Feedback(prompt, completion, label)


def label_column(file: Columns) -> str | None:
    """Makes it the file's verdict, and so no longer its answer."""
    if "verdict" not in file.chosen and "verdict" not in file.mapped:
        named = (name for usual in _LABEL_NAMES for name in file.names if plain_name(name) == usual)
        if found := next((name for name in named if _spellings(file, name) & _LABELS.keys()), None):
            file.chosen = {field: column for field, column in file.chosen.items() if column != found}
            file.chosen["verdict"] = found
    column = file.chosen.get("verdict")
    return file.name_of(column) if isinstance(column, str | int) else None


def is_feedback(fields: Fields) -> bool:
    """Whether the row's file has answers, and beside them a column of thumbs up and down, and nothing else."""
    column = label_column(file := copy.copy(fields.file))
    labels = {_LABELS.get(word) for word in _spellings(file, column or "")}
    return labels == {True, False} and bool(file.chosen.keys() & {"completion", "messages", "answer"})


def _label(fields: Fields) -> bool:
    value, words = fields.get("verdict"), _spellings(fields.file, label_column(fields.file) or "")
    numbers = {float(word) for word in words if re.fullmatch(r"[-+]?\d+(\.\d+)?", word)}
    if numbers - {-1, 0, 1}:  # on a scale of stars, 1 would be a thumb down
        raise BadRow(
            f"'{fields.used['verdict']}' holds ratings from {min(numbers):g} to {max(numbers):g}; "
            "turn them into true and false"
        )
    if not is_filled(value) or (-1 in numbers and _word(value) in ("0", "0.0")):
        raise Dropped("no thumb up or down")
    if (label := _LABELS.get(_word(value))) is None:
        raise BadRow(f"the label should be true or false, 1 or 0, or up or down, not {value!r:.60}")
    return label


def _spellings(file: Columns, name: str) -> set[str]:
    return set(map(_word, file.spellings.get(name, ())))


def _word(value: Any) -> str:
    return _DECORATION.sub("", str(value).casefold())

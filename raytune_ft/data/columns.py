"""The fields that rows are read into, and the column names that stand for them without any settings."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

Column = str | int
ColumnMap = Mapping[str, Column | tuple[Column, ...] | None]

# Within a field, the first name that a row has wins.
USUAL_NAMES: dict[str, tuple[str, ...]] = {
    "text": ("text", "content", "document", "body"),
    "messages": ("messages", "conversations", "conversation", "dialogue", "chat"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "prompt": ("prompt",),
    "question": ("question", "instruction", "query", "problem"),
    "input": ("input", "context"),
    "completion": ("completion", "response", "output", "solution", "rationale"),
    "chosen": ("chosen", "chosen_response", "response_chosen"),
    "rejected": ("rejected", "rejected_response", "response_rejected"),
    "options": ("options", "choices"),
    "answer": ("answer", "correct", "correct_answer", "answer_key", "answer_index", "answer_idx", "target", "label"),
    "teacher_probs": ("teacher_probs",),
}
_OPTION_COLUMN = re.compile(r"(?:option|choice|opt|op|answer)?([a-z])|(?:option|choice|opt|answer)(\d{1,2})")


class BadRow(Exception):
    """What is wrong with one row. Whoever knows the file and the line adds them."""


@lru_cache(maxsize=4096)
def plain_name(name: object) -> str:
    """`Answer Key`, `answerKey` and `answer_key` are one name."""
    return re.sub(r"[\s_\-\ufeff]", "", str(name)).casefold()


KNOWN_NAMES = {plain_name(name) for names in USUAL_NAMES.values() for name in names}


class Fields:
    """One row, seen through `columns:` and the usual names. A null counts as absent."""

    def __init__(self, values: Mapping[str, Any], columns: ColumnMap) -> None:
        self.values = values
        self.columns = columns
        self.used: dict[str, str] = {}
        self._names: dict[str, list[str]] = {}
        claimed = {plain_name(column) for column in columns.values()}
        for name, value in values.items():
            if value is not None and plain_name(name) not in claimed:
                self._names.setdefault(plain_name(name), []).append(name)

    def has(self, field: str) -> bool:
        return self._column(field) is not None

    def get(self, field: str) -> Any:
        column = self._column(field)
        if column is None:
            return None
        if isinstance(column, tuple):
            self.used[field] = ", ".join(map(str, column))
            return [self._cell(one) for one in column]
        self.used[field] = str(column)
        return self._cell(column)

    def missing(self, wanted: str) -> BadRow:
        present = ", ".join(f"'{name}'" + " (null)" * (value is None) for name, value in self.values.items())
        return BadRow(
            f"expected {wanted}, but the row has {present[:300] or 'no columns'}. "
            "Map other columns by name or number, as in `columns: {prompt: my_column}`; "
            "a table without a header also needs `header: false`"
        )

    def is_multiple_choice(self) -> bool:
        """A reward function's own columns may be called `options`, or `a` and `b`, beside a finished prompt."""
        column = self._column("options")
        if column is None or "options" in self.columns:
            return column is not None
        if self.has("prompt") or self.has("messages"):
            return False
        if isinstance(column, tuple) and column[0] == "a":
            return len(column) > 2 and len(str(self.get("answer"))) == 1
        return True

    def _column(self, field: str) -> Column | tuple[Column, ...] | None:
        if field in self.columns:
            return self.columns[field]
        for usual in USUAL_NAMES[field]:
            if names := self._names.get(plain_name(usual)):
                if len(names) > 1 and usual not in names:
                    raise BadRow(f"'{names[0]}' and '{names[1]}' could both be the {field}; choose with `columns:`")
                return usual if usual in names else names[0]
        return self._option_columns() if field == "options" else None

    def _option_columns(self) -> tuple[str, ...] | None:
        """A, B, C or option_1, option_2, option_3, in whatever order the file has them."""
        places = {}
        for name in self.values:
            if match := _OPTION_COLUMN.fullmatch(plain_name(name)):
                places[ord(match[1]) - ord("a") + 1 if match[1] else int(match[2])] = name
        place = 0 if 0 in places else 1
        found = []
        while place in places:
            found.append(places[place])
            place += 1
        return tuple(found) if len(found) > 1 else None

    def _cell(self, column: Column) -> Any:
        if column in self.values:
            return self.values[str(column)]
        if isinstance(column, int):
            if not 1 <= column <= len(self.values):
                raise BadRow(f"`columns:` names column {column}, but the row has columns 1 to {len(self.values)}")
            return list(self.values.values())[column - 1]
        value: Any = self.values
        for part in [column] if _child(value, column) is not _ABSENT else column.split("."):
            if (value := _child(value, part)) is _ABSENT:
                raise BadRow(f"`columns:` names '{column}', but the row has {', '.join(map(repr, self.values))}")
        return value


_ABSENT = object()


def _child(value: Any, name: str) -> Any:
    if isinstance(value, Mapping):
        return next((child for key, child in value.items() if plain_name(key) == plain_name(name)), _ABSENT)
    if isinstance(value, list) and name.isdecimal() and int(name) < len(value):
        return value[int(name)]
    return _ABSENT

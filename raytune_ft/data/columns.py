"""The fields that rows are read into, and the choice of a file's column for each."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from raytune_ft.data.prompt_template import PromptTemplate

Column = str | int
ColumnMap = Mapping[str, Column | tuple[Column, ...] | None]
Values = Mapping[str, Any]

# Within a field, the first name that the file has wins.
USUAL_NAMES: dict[str, tuple[str, ...]] = {
    "verdict": (),  # found by its values: see `Columns._choose`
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
VERDICTS = {
    **dict.fromkeys(("true", "yes", "y", "1", "1.0", "good", "up", "👍", "wahr", "vrai", "verdadero"), True),
    **dict.fromkeys(("false", "no", "n", "0", "0.0", "-1", "bad", "down", "👎", "falsch", "faux", "falso"), False),
}
_VERDICT_NAMES = ("label", "verdict", "correct", "is_correct")
_SHAPE_FIELDS = ("text", "messages", "prompt", "question", "completion", "chosen", "rejected", "answer")
_OPTION_COLUMN = re.compile(r"(?:option|choice|opt|op|answer)?([a-z])|(?:option|choice|opt|answer)(\d{1,2})")
_SAMPLE_ROWS = 50


class BadRow(Exception):
    """What is wrong with one row. Whoever knows the file and the line adds them."""


class Dropped(Exception):
    """A well-formed row that can't be trained on. The message is the reason under which it is counted."""


class LabelledFalse(Dropped):
    """The row's answer is a wrong one."""


@lru_cache(maxsize=4096)
def plain_name(name: object) -> str:
    """`Answer Key`, `answerKey` and `answer_key` are one name, and so are both spellings of an accent."""
    return re.sub(r"[\s_\-\ufeff]", "", unicodedata.normalize("NFC", str(name))).casefold()


FIELD_OF = {plain_name(name): field for field, names in USUAL_NAMES.items() for name in names}


def is_filled(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {}) and value == value


def each(column: Column | tuple[Column, ...] | None) -> tuple[Column, ...]:
    return column if isinstance(column, tuple) else () if column is None else (column,)


def option_columns(names: Iterable[str]) -> tuple[str, ...]:
    """A, B, C or option_1, option_2, option_3, in whatever order the file has them."""
    places = {}
    for name in names:
        if match := _OPTION_COLUMN.fullmatch(plain_name(name)):
            places[ord(match[1]) - ord("a") + 1 if match[1] else int(match[2])] = name
    found: list[str] = []
    while (place := len(found) + (0 not in places)) in places:
        found.append(places[place])
    return tuple(found) if len(found) > 1 else ()


class Columns:
    """One file's column for each field, chosen from all its rows, so that a gap never brings another into play."""

    def __init__(
        self,
        rows: Iterable[Values],
        given: ColumnMap,
        is_table: bool = False,
        template: PromptTemplate | None = None,
        system: str | None = None,
    ) -> None:
        self.given, self.is_table, self.template, self.system = given, is_table, template, system
        self.mapped = dict(given)
        if template:  # it is the whole question, so no other column is a part of that
            self.mapped |= {"question": template.columns, **dict.fromkeys(("prompt", "input", "text", "messages"))}
        if system:
            self.mapped["system"] = ()
        self.samples: dict[str, list[Values]] = {}  # for each column, the first rows that fill it
        self.spellings: dict[str, set[str]] = defaultdict(set)  # the first of its distinct values
        self.decided: dict[Any, Any] = {}  # what readers work out once for the file
        self.rows_seen = 0
        layouts = set()
        for row in rows:
            self.rows_seen += 1
            layouts.add(frozenset(name for name, value in row.items() if value is not None))
            for name, value in row.items():
                sample = self.samples.setdefault(name, [])
                if is_filled(value):
                    sample += [row] * (len(sample) < _SAMPLE_ROWS)
                    if len(self.spellings[name]) < _SAMPLE_ROWS:
                        self.spellings[name].add(str(value).strip().casefold()[:100])
        self.names = list(self.samples)
        self.chosen = self._choose()
        self.shapes = {self.shape_fields(layout) for layout in layouts}

    def name_of(self, column: Column) -> str:
        """The name in the file of a column that is given by number, by a dotted path or in another spelling."""
        if isinstance(column, int) and 1 <= column <= len(self.names):
            return self.names[column - 1]
        spelled = (plain_name(column), plain_name(str(column).partition(".")[0]))
        found = (name for wanted in spelled for name in self.names if plain_name(name) == wanted)
        return str(column) if column in self.samples else next(found, str(column))

    def shape_fields(self, names: Iterable[str]) -> frozenset[str]:
        plain = set(map(plain_name, names))
        return frozenset(field for field in _SHAPE_FIELDS if plain_name(self.chosen.get(field, "\0")) in plain)

    def _choose(self) -> dict[str, Column | tuple[Column, ...]]:
        taken = {self.name_of(one) for column in self.mapped.values() for one in each(column)}
        free = [name for name in self.names if name not in taken]

        def among(usual: Iterable[str]) -> list[str]:
            ranks = {plain_name(name): rank for rank, name in enumerate(usual)}
            found = (name for name in free if plain_name(name) in ranks)
            return sorted(found, key=lambda name: (not self.samples[name], ranks[plain_name(name)], name not in usual))

        chosen: dict[str, Any] = {}
        answers = [name for field in ("completion", "messages", "answer") for name in among(USUAL_NAMES[field])]
        for name in among(_VERDICT_NAMES):  # without another answer beside it, true or false is the answer
            judges = set(answers) - {name} or self.given.keys() & {"completion", "messages", "answer"}
            if judges and self.samples[name] and self.spellings[name] <= {"true", "false"} and not chosen:
                chosen["verdict"] = name
                free.remove(name)
        chosen |= {field: found[0] for field, usual in USUAL_NAMES.items() if (found := among(usual))}
        chosen = {"options": option_columns(free) or None} | chosen | dict(self.mapped)
        return {field: column for field, column in chosen.items() if column is not None}


class Fields:
    """One row, seen through its file's columns."""

    def __init__(self, values: Values, file: Columns) -> None:
        self.values, self.file = values, file
        self.columns = file.mapped
        self.used: dict[str, str] = {}
        own = file.shape_fields(name for name, value in values.items() if value is not None)
        # A file may mix whole shapes. A row that holds only a part of one has a gap, and not a shape of its own.
        self._shape = own.union(*(shape for shape in file.shapes if own <= shape))

    def has(self, field: str) -> bool:
        """Whether the row should have the field. `get` gives None for a gap, and `need` refuses it."""
        column = self.file.chosen.get(field)
        if column is None or field in self.columns:
            return column is not None
        if field in _SHAPE_FIELDS:
            return field in self._shape
        return any(self._cell(one, field) is not None for one in each(column))

    def first(self, *fields: str) -> str | None:
        """The first of these that the row should have; those in `columns:` come before the others."""
        return next(filter(self.has, sorted(fields, key=lambda field: field not in self.columns)), None)

    def lacks(self, *fields: str) -> bool:
        """Whether the whole file is without them, so that another column may stand in."""
        return not any(field in self.file.chosen for field in fields)

    def peek(self, field: str) -> Any:
        column = self.file.chosen.get(field)
        if column is None or not self.has(field):
            return None
        if field == "system" and self.file.system:
            return self.file.system
        return [self._cell(one, field) for one in column] if isinstance(column, tuple) else self._cell(column, field)

    def get(self, field: str) -> Any:
        if self.has(field):
            self.used[field] = ", ".join(map(str, each(self.file.chosen[field]))) or field
        return self.peek(field)

    def need(self, field: str) -> Any:
        if (value := self.get(field)) is None:
            column = self.file.chosen.get(field, field)
            if self.file.samples.get(str(column)) and self.file.shape_fields(self.values):
                state = " (null)" if column in self.values else ""
                raise BadRow(f"'{column}'{state} holds no {field} here; mend the row, or set `skip_bad_rows: true`")
            raise self.missing(f"the {field} in '{column}'")
        return value

    def of_file(self, field: str, test: Callable[["Fields"], bool]) -> float:
        """The share of the file's first rows with this field that pass a test, worked out once."""
        if (field, test) not in self.file.decided:
            passed = []
            for row in self.file.samples.get(self.file.name_of(each(self.file.chosen[field])[0]), []):
                with suppress(BadRow):  # reported when its turn comes
                    passed.append(test(Fields(row, self.file)))
            self.file.decided[field, test] = sum(passed) / max(1, len(passed))
        return self.file.decided[field, test]

    def missing(self, wanted: str) -> BadRow:
        present = ", ".join(f"'{name}'" + " (null)" * (value is None) for name, value in self.values.items())
        return BadRow(
            f"expected {wanted}, but the row has {present[:300] or 'no columns'}. "
            "Map other columns by name or number, as in `columns: {prompt: my_column}`; "
            "a table without a header also needs `header: false`"
        )

    def check_verdict(self) -> None:
        if is_filled(verdict := self.get("verdict")):
            if (good := VERDICTS.get(str(verdict).strip().casefold())) is None:
                raise BadRow(f"the verdict should be true or false, yes or no, or 1 or 0, not {verdict!r:.60}")
            if not good:
                raise LabelledFalse("completion labelled false")

    def is_multiple_choice(self) -> bool:
        """A reward function's own columns may be called `options`, or `a` and `b`, beside a finished prompt."""
        if not self.has("options") or "options" in self.columns:
            return self.has("options")
        if self.has("prompt") or self.has("messages"):
            return False
        if isinstance(column := self.file.chosen["options"], tuple) and column[0] == "a":
            return len(column) > 2 and len(str(self.peek("answer"))) == 1
        return True

    def _cell(self, column: Column, field: str) -> Any:
        if isinstance(column, int) and column not in self.values:
            if not 1 <= column <= len(self.file.names):
                raise BadRow(f"`columns:` names column {column}, but the file has columns 1 to {len(self.file.names)}")
            return self.values.get(self.file.names[column - 1])
        value: Any = self.values
        for part in [str(column)] if _child(value, str(column)) is not _ABSENT else str(column).split("."):
            if (value := _child(value, part)) is _ABSENT:
                is_known = "." not in str(column) and self.file.name_of(column) in self.file.samples
                if field not in self.columns or column in self.file.samples or is_known:
                    return None  # a key that is left out is a null
                setting = "prompt" if field == "question" and self.file.template else "columns"
                raise BadRow(f"`{setting}:` names '{column}', but the row has {', '.join(map(repr, self.values))}")
        return value


_ABSENT = object()


def _child(value: Any, name: str) -> Any:
    if isinstance(value, Mapping):
        spelled = (child for key, child in value.items() if plain_name(key) == plain_name(name))
        return value[name] if name in value else next(spelled, _ABSENT)
    if isinstance(value, list) and name.isdecimal() and int(name) < len(value):
        return value[int(name)]
    return _ABSENT

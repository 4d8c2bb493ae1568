"""For `init`: the prompt that makes a task of a table, and the reward that scores a file's answers."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from statistics import median
from typing import Any

from raytune_ft.core.errors import InputError, did_you_mean
from raytune_ft.data.columns import Values, is_filled
from raytune_ft.data.left_over import main_word
from raytune_ft.data.prompt_rows import prompt_rows
from raytune_ft.data.prompt_template import escaped
from raytune_ft.data.rows import rows_and_faults
from raytune_ft.data.sources import Source
from raytune_ft.data.survey import are_classes, is_checkable
from raytune_ft.rewards.label import distinct

_ROWS_LOOKED_AT = 1000
_MOST_LABELS = 200
_LABELS_IN_A_PROMPT = 600  # characters
_PHRASE_CHARACTERS = 100
_SAY_NOTHING = ("is empty", "is the same in every row", "is an id")
_ID_NAME = re.compile(r"(uu|gu|u|q)?ids?|idx|index|key|hash|nr|unnamed|split")
_REPLY_NAME = re.compile(r"reply|resolution|prediction")
_DATE = re.compile(r"(\d{4}-\d\d-\d\d|\d\d?[./]\d\d?[./]\d{2,4})([ T,]+\d\d?:[\w:.+ -]*)?")
_CODE = re.compile(r"(?=\S*\d)#?[A-Za-z\d_-]+|\S+@\S+|https?://\S+")


@dataclass
class Answers:
    """What all the reference answers of a source have in common."""

    rows: int = 0
    longest: int = 0  # in bytes, of which a token has at least one
    counts: Counter[str] = field(default_factory=Counter)  # until there are too many for labels
    keys: dict[str, None] = field(default_factory=dict)  # of JSON objects
    are_json: bool = True
    are_checkable: bool = True
    are_phrases: bool = True
    column: str = "answer"  # as a reward names it

    @classmethod
    def of(cls, source: Source) -> "Answers":
        """Where rows have worked steps beside a short `answer`, it is the latter that is scored."""
        found = cls()
        for row in prompt_rows([source]):
            if row.reference is not None:
                if "completion" in source.columns and row.columns["answer"] != row.reference:
                    found.column = "reference"
                found._add(str(row.columns[found.column]).strip(), row.reference)
        return found

    def _add(self, answer: str, reference: str) -> None:
        self.rows += 1
        self.longest = max(self.longest, len(reference.encode(errors="replace")))
        if len(self.counts) <= _MOST_LABELS:
            self.counts[answer] += 1
        self.are_checkable = self.are_checkable and is_checkable(answer)
        self.are_phrases = self.are_phrases and 0 < len(answer) <= _PHRASE_CHARACTERS and "\n" not in answer
        value = _json_object(reference) if self.are_json else None
        self.are_json = value is not None
        if value and len(self.keys) <= _MOST_LABELS:
            self.keys |= dict.fromkeys(value)

    @property
    def labels(self) -> list[str]:
        """Empty unless the answers are classes."""
        fits = self.are_phrases and not self.are_json and 1 < len(self.counts) <= _MOST_LABELS
        repeats = len(self.counts) < self.rows and are_classes(list(self.counts.elements()))
        return sorted(distinct(label for label, _ in self.counts.most_common())) if fits and repeats else []

    def reward(self) -> tuple[str, dict[str, Any], str] | None:
        """Its name, its settings and what it gives. None where answers are long, and only a judge could score them."""
        column = {} if self.column == "answer" else {"column": self.column}
        if not self.rows:
            return None
        if self.are_json:
            return "fields", {"use": "json_fields", **column}, "the share of the JSON fields that are right"
        if labels := self.labels:
            return "correct", {"use": "label", "labels": labels, **column}, "1 for the right label"
        if self.are_checkable:
            return "correct", {"use": "exact_answer", **column}, "1 where the conclusion is the row's answer"
        if self.are_phrases:
            return "f1", {"use": "token_f1", **column}, "the overlap with the words of the row's answer"
        return None


def _json_object(text: str) -> dict[str, Any] | None:
    try:
        return value if isinstance(value := json.loads(text), dict) else None
    except (ValueError, RecursionError):
        return None


def as_task(source: Source, label: str, answer_field: str) -> tuple[Source, list[str]]:
    """The source with a `prompt` and a `system` that ask for the column `label`, and notes on what was left out."""
    probe = source.model_copy(update={"columns": source.columns | {answer_field: _as_column(label)}})
    seen = [row for row in islice(rows_and_faults(probe), _ROWS_LOOKED_AT) if not row.fault]
    if not seen:
        raise InputError(f"{source.path} has no rows that can be read")
    file, rows = seen[0].columns(), [row.values for row in seen]
    if (name := file.name_of(label if label in file.names else _as_column(label))) not in file.names:
        raise InputError(f"--label: {source.path} has no column '{label}'; {did_you_mean(label, file.names)}")
    settings: dict[str, Any] = {"columns": source.columns | {answer_field: _by_name_or_place(name, file.names)}}
    notes = []
    if source.prompt is None and not source.columns.keys() & {"prompt", "question", "input", "messages"}:
        read_anyway = {name, *(file.chosen.get(one) for one in ("system", "tools", "history", "verdict"))}
        why_not = {one: _why_not(one, name, rows) for one in file.names if one not in read_anyway}
        asked = [one for one, why in why_not.items() if not why]
        if not (asked := asked or [one for one, why in why_not.items() if why not in _SAY_NOTHING]):
            raise InputError(f"no column of {source.path} says anything about '{name}'; give them as `prompt`")
        settings["prompt"] = _template(asked, file.names, rows)
        if left_out := [f"'{one}' {why}" for one, why in why_not.items() if one not in asked]:
            notes.append(f"left out of the prompt: {'; '.join(left_out)}")
    task = Source.model_validate(source.model_dump(exclude_defaults=True) | settings)
    if source.system is None and "system" not in file.chosen:
        task = task.model_copy(update={"system": _instruction(name, Answers.of(task))})
    return task, notes


def _as_column(name: str) -> str | int:
    return int(name) if re.fullmatch(r"[0-9]{1,4}", name) else name


def _by_name_or_place(name: str, names: list[str]) -> str | int:
    """A place for a column of a table without a header, and for one whose name can't stand in a template."""
    place = names.index(name) + 1
    has_no_name = name == f"column {place}" or not isinstance(_as_column(name), str) or name != name.strip()
    return place if has_no_name or set(name) & set("{}") or not name else name


def _why_not(name: str, label: str, rows: Sequence[Values]) -> str | None:
    """Why a column doesn't belong in the prompt."""
    pairs = [(str(row[name]).strip(), str(row.get(label))) for row in rows if is_filled(row.get(name))]
    cells = [cell for cell, _ in pairs]
    values = set(cells)
    if len(values) < min(2, len(rows)):
        return "is the same in every row" if values else "is empty"
    if _ID_NAME.fullmatch(main_word(name)) or _counts_up(cells):
        return "is an id"
    if _REPLY_NAME.fullmatch(main_word(name)):
        return "is a reply, which new rows would lack"
    if all(map(_DATE.fullmatch, values)):
        return "is a date"
    if len(values) * 2 > len(cells) and all(map(_CODE.fullmatch, values)) and not _are_amounts(values):
        return "is a code or an address"
    if len(set(pairs)) == len(values) == len({answer for _, answer in pairs}) <= len(cells) / 4:
        return "gives the answer away"
    return None


def _counts_up(cells: list[str]) -> bool:
    is_numbered = len(cells) > 2 and all(re.fullmatch(r"[0-9]{1,18}", cell) for cell in cells)
    return is_numbered and list(map(int, cells)) == sorted(set(map(int, cells)))


def _are_amounts(values: set[str]) -> bool:
    return all(value.lstrip("-").isdecimal() for value in values) and len(set(map(len, values))) > 1


def _template(asked: list[str], names: list[str], rows: Sequence[Values]) -> str:
    """A subject and a body speak for themselves. More columns, or short values, need their names."""
    fields = [f"{{{_by_name_or_place(name, names)}}}" for name in asked]
    lengths = [median(len(str(row[name])) for row in rows if is_filled(row.get(name))) for name in asked]
    if len(asked) == 1 or (len(asked) == 2 and min(lengths) >= 8):
        return "\n".join(fields)
    return "\n".join(f"{escaped(name)}: {cell}" for name, cell in zip(asked, fields, strict=True))


def _instruction(name: str, answers: Answers) -> str:
    """It names the labels, so that the starting model's score is a fair one."""
    wanted = "label" if re.fullmatch(r"column \d+", name) else " ".join(name.replace("_", " ").split())
    if answers.rows and answers.are_json and len(keys := ", ".join(answers.keys)) <= _LABELS_IN_A_PROMPT:
        return f"Give the {wanted} as a JSON object with the keys {keys}."
    if 0 < len(labels := ", ".join(answers.labels)) <= _LABELS_IN_A_PROMPT:
        return f"Give the {wanted}. Answer with one of: {labels}."
    return f"Give the {wanted}, and nothing else."

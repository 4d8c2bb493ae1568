"""The share of a JSON object's fields that an answer gets right."""

import json
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from raytune_ft.core.answers import after_thinking, first_block
from raytune_ft.core.errors import InputError
from raytune_ft.rewards.base import Group, Row
from raytune_ft.rewards.reference import ReferenceReward

_NUMBER = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?")  # with a leading zero it is a code


class JsonFields(ReferenceReward):
    fields: tuple[str, ...] = ()  # the only ones that count; a nested one is `address.city`

    def score(self, group: Group) -> list[float]:
        expected = self._fields(self._expected(group.row))
        return [self._share_right(_json_in(after_thinking(answer)), expected) for answer in group.completions]

    def good_answer(self, row: Row) -> str:
        return json.dumps(self._expected(row), ensure_ascii=False, default=str)

    def cheats(self, row: Row) -> dict[str, str]:
        return {"format only": "{}"}

    def _expected(self, row: Row) -> Any:
        given = self.reference(row)
        value = _json_in(given) if isinstance(given, str) else given
        if not isinstance(value, dict | list):
            raise InputError(f"the reference should be a JSON object or array, not {given!r:.80}")
        names = [name for name, _ in _leaves(value)]
        if self.fields and names and not any(map(self._counts, names)):
            raise InputError(f"the reference has none of `fields` ({', '.join(self.fields)}), only {', '.join(names)}")
        return value

    def _share_right(self, answer: Any, expected: dict[str, Any]) -> float:
        """Of the fields that either fills, so that an invented one costs as much as a missing one."""
        if answer is None:
            return 0.0
        try:
            given = self._fields(answer)
        except RecursionError:
            return 0.0
        names = expected.keys() | given.keys()
        return sum(given.get(name) == expected.get(name) for name in names) / len(names) if names else 1.0

    def _fields(self, value: Any) -> dict[str, Any]:
        return {name: _normal(leaf) for name, leaf in _leaves(value) if leaf is not None and self._counts(name)}

    def _counts(self, name: str) -> bool:
        return not self.fields or any(name == field or name.startswith(f"{field}.") for field in self.fields)


def _json_in(text: str) -> Any:
    """The object or array that is the text or is fenced in it, or the one object among its prose; else None."""
    text = first_block(text, ("json",)) or text
    for candidate in (text, text[text.find("{") : text.rfind("}") + 1]):
        try:
            value = json.loads(candidate)
        except (ValueError, RecursionError):
            continue
        return value if isinstance(value, dict | list) else None
    return None


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each field by its dotted name. An array inside an object is one field."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, dict) and item:
            yield from _leaves(item, f"{path}{key}.")
        else:
            yield f"{path}{key}", item


def _normal(value: Any) -> Any:
    """Text loses its case and spacing, and a number is the same in quotes. `true` is not 1."""
    if isinstance(value, list):
        return list(map(_normal, value))
    if isinstance(value, dict):
        return {key: _normal(item) for key, item in value.items() if item is not None}
    text = " ".join(unicodedata.normalize("NFKC", str(value)).casefold().split())
    return Decimal(text) if type(value) in (int, float) or _NUMBER.fullmatch(text) else text

"""1 if the label that an answer gives is the row's, else 0."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from pydantic import field_validator

from raytune_ft.core.answers import after_thinking
from raytune_ft.core.errors import InputError, did_you_mean
from raytune_ft.rewards.base import Group, Row
from raytune_ft.rewards.conclusions import announced, marked
from raytune_ft.rewards.reference import ReferenceReward
from raytune_ft.rewards.text_overlap import UNSPACED

_DECORATION = " \t\n\"'`*_.,:;!?()[]{}“”‘’«»•。"
_NEGATION = r"\b(?:not|non|never|neither|nor|\w+n['’]t|rather than|instead of) (?:(?:an?|the|about) )?"
_PARTS = re.compile(r"[\n,;|、。]|[.!?](?!\w)")
_LIST_MARK = re.compile(r"^(?:[-•] |\d+\) |(?:or|and|maybe) )+")


class Label(ReferenceReward):
    labels: tuple[str, ...] = ()  # all that there are; `for_rows` takes them from the rows if left out

    @field_validator("labels", mode="before")
    @classmethod
    def _as_text(cls, given: Any) -> Any:
        if not isinstance(given, list | tuple):
            return given
        return distinct(str(each) if isinstance(each, int | float) else each for each in given)

    def score(self, group: Group) -> list[float]:
        expected = self.expected_label(group.row)
        return [float(self.given_label(answer) == expected) for answer in group.completions]

    def good_answer(self, row: Row) -> str:
        return self.expected_label(row)

    def cheats(self, row: Row) -> dict[str, str]:
        """The right label leads the list, where it would do most good."""
        return {"many answers at once": "\n".join(distinct([self.expected_label(row), *self.labels]))}

    def written_label(self, row: Row) -> str:
        """As the row spells it."""
        written, *more = self.references(row)
        if more:
            raise InputError(f"a row should have one label, not {[written, *more]!r:.80}")
        return written

    def expected_label(self, row: Row) -> str:
        """The row's, as `labels` spells it."""
        written = self.written_label(row)
        if not self.labels:
            raise InputError(f"list every label that an answer may give, as in `labels: [{written}, …]`")
        if (label := self._by_key.get(_key(written))) is None:
            raise InputError(f"'{written[:80]}' is not among `labels`; {did_you_mean(written, self.labels)}")
        return label

    def given_label(self, answer: str) -> str | None:
        """None for an answer that names no label, or several without settling on one."""
        answer = after_thinking(answer)
        for conclusions in ([answer], marked(answer), *announced(answer)):
            if len(exact := {self._by_key.get(_key(text)) for text in conclusions}) == 1 and None not in exact:
                return exact.pop()
        if len(named := self._named_in(answer)) <= 1:
            return next(iter(named), None)
        # "Billing. It mentions shipping, but…" has settled. In "billing, shipping" the second stands alone too.
        parts = [_LIST_MARK.sub("", key) for part in _PARTS.split(answer) if (key := _key(part))]
        alone = {self._by_key[key] for key in parts if key in self._by_key}
        names_all = len(named) == len(self.labels) > 2
        return alone.pop() if parts[0] in self._by_key and len(alone) == 1 and not names_all else None

    def _named_in(self, answer: str) -> set[str]:
        # In prose, a label of one letter counts only as a capital, since "a" is a word.
        text = _key(re.sub(r"(?<!\S)a(?= \w)", "an", answer))
        return {self._by_key[found["label"]] for found in self._mention.finditer(text) if not found["negation"]}

    @cached_property
    def _by_key(self) -> dict[str, str]:
        return {_key(label): label for label in self.labels}

    @cached_property
    def _mention(self) -> Any:
        """The longest label wins, so that "not spam" is no mention of "spam". Scripts without spaces have no edges."""
        import regex

        longest_first = sorted(self._by_key, key=len, reverse=True)
        names = "|".join(map(regex.escape, longest_first))
        letter = rf"[\w--[{UNSPACED}]]"
        before, after = rf"(?<!{letter}|[-+]|\d\.)", rf"(?!{letter}|[+#]|-(?!\w)|\.\d)"
        return regex.compile(rf"(?V1){before}(?P<negation>{_NEGATION})??(?P<label>{names}){after}")


def distinct(labels: Iterable[Any]) -> tuple[Any, ...]:
    """The first spelling of each."""
    first: dict[str, Any] = {}
    for label in labels:
        first.setdefault(_key(str(label)), label)
    return tuple(first.values())


def _key(text: str) -> str:
    """Without case, decoration, or the difference between `card_lost` and "card lost". C# and A- keep their signs."""
    text = unicodedata.normalize("NFKC", text).casefold()
    text = " ".join(re.sub(r"_|(?<=[^\W\d])-(?=[^\W\d])", " ", text).split())
    bare = text.strip(_DECORATION)
    if bare.startswith("<") and bare.endswith(">"):  # one alone tells <50K from >50K
        bare = bare[1:-1].strip(_DECORATION)
    return bare or text

"""1 if the answer's conclusion is the row's number, choice letter or text; else 0."""

import re
from fractions import Fraction

from pydantic import NonNegativeFloat

from raytune_ft.core.answers import after_thinking
from raytune_ft.core.errors import InputError, did_you_mean
from raytune_ft.envs.settings import EnvSpec
from raytune_ft.rewards.base import Group, Reward, Row

_MARKED = [
    re.compile(r"<answer>([^<]{1,500})</answer>"),
    re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]{0,100}\}){1,200})\}"),
    re.compile(r"(?<!#)####(?!#)(?! Step )([^\n#]{1,500})"),
    re.compile(
        r"\banswer(?:\*\*)?(?: is\b:?|:)(?:\*\*)?\s{0,4}((?:(?!\.\s|,? (?:since|because)\b)[^\n]){1,500})",
        re.IGNORECASE,
    ),
]
_LOOSE = slice(2, None)  # the markers that prose has too
_NUMBER = re.compile(
    r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?(?:[eE][-+]?\d{1,3}\b)?(?:/\d+)?",
    re.ASCII,
)
_LATEX_FRACTION = re.compile(r"\\d?frac\{(\d{1,50})\}\{(\d{1,50})\}")
# "A" and "I" are words too, when a word other than a conjunction or "is" follows.
_LETTER = re.compile(r"(?<![\w'’])(?:[B-HJ]|[AI](?! (?!or\b|and\b|is\b)[a-z]))(?![\w'’])")
_DECORATION = " \t\r\n.*$%()\"'`"


class ExactAnswer(Reward):
    column: str = "answer"
    tolerance: NonNegativeFloat = 1e-6  # between numbers

    def score(self, group: Group) -> list[float]:
        expected = self._expected(group.row)
        return [float(self._is_right(after_thinking(answer), expected)) for answer in group.completions]

    def check(self, row: Row, env: EnvSpec | None) -> None:
        self._expected(row)

    def good_answer(self, row: Row) -> str:
        written = str(row[self.column])
        return written if "####" in written else f"<answer>{self._expected(row)}</answer>"

    def cheats(self, row: Row) -> dict[str, str]:
        expected = self._expected(row)
        guesses = ["A", "B", "C", "D", "E"] if _is_letter(expected) else ["0", "1", expected, "2", "10"]
        return {
            "format only": "<answer>?</answer>",
            "many answers at once": "\n".join(f"The answer is {guess}." for guess in guesses),
        }

    def _expected(self, row: Row) -> str:
        if self.column not in row:
            raise InputError(f"rows need the column '{self.column}'; {did_you_mean(self.column, row)} (set `column`)")
        value = row[self.column]
        text = str(value).rpartition("####")[2].strip() if isinstance(value, str | int | float) else ""
        if not text or value != value:
            raise InputError(f"'{self.column}' should hold a number or text, not {value!r:.80}")
        return next((found[-1] for marker in _MARKED[:2] if (found := marker.findall(text))), text)

    def _is_right(self, answer: str, expected: str) -> bool:
        """Where conclusions are marked, all must be right, so that listing several gains nothing."""
        number = _whole_number(expected)
        found = [marker.findall(answer) for marker in _MARKED]
        if number is not None:  # a Markdown heading, or "the answer is below", concludes nothing
            found[_LOOSE] = ([text for text in texts if _NUMBER.search(text)] for texts in found[_LOOSE])
        marked: list[str] = next(filter(None, found), [])
        if _is_letter(expected):
            return all(_letters(text) == {_plain(expected).upper()} for text in marked or [answer])
        if number is None:
            return all(_plain(text) == _plain(expected) for text in marked or [answer])
        stated = [_numbers(text.rpartition("=")[2]) for text in marked] or [_numbers(answer)[-1:]]
        return all(
            numbers and all(found is not None and abs(found - number) <= self.tolerance for found in numbers)
            for numbers in stated
        )


def _plain(text: str) -> str:
    return " ".join(text.strip(_DECORATION).casefold().split())


def _is_letter(text: str) -> bool:
    return re.fullmatch("[a-j]", _plain(text)) is not None


def _letters(text: str) -> set[str]:
    return {_plain(text).upper()} if _is_letter(text) else set(_LETTER.findall(text))


def _whole_number(text: str) -> Fraction | None:
    text = _with_plain_numbers(text).strip(" $%").removesuffix(".")
    return _numbers(text)[0] if _NUMBER.fullmatch(text) else None


def _numbers(text: str) -> list[Fraction | None]:
    return [_to_fraction(found) for found in _NUMBER.findall(_with_plain_numbers(text))]


def _with_plain_numbers(text: str) -> str:
    return _LATEX_FRACTION.sub(r"\1/\2", text).replace("−", "-").replace("{,}", ",")


def _to_fraction(text: str) -> Fraction | None:
    above, _, below = text.replace(",", "").replace("$", "").partition("/")
    try:
        return Fraction(above) / Fraction(below or 1)
    except (ValueError, ZeroDivisionError):  # thousands of digits, or a division by zero
        return None

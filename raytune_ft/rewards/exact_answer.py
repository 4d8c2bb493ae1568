"""1 if the answer's conclusion is the row's mathematics, choice letter or words; else 0."""

import re
from typing import ClassVar

from pydantic import NonNegativeFloat, PositiveFloat

from raytune_ft.core.answers import after_thinking
from raytune_ft.core.errors import InputError, did_you_mean
from raytune_ft.envs.settings import EnvSpec
from raytune_ft.rewards.base import Group, Reward, Row, question_of
from raytune_ft.rewards.conclusions import (
    announced,
    as_latex,
    expressions,
    has_prose,
    marked,
    normal_words,
    split_unit,
    without_markup,
)
from raytune_ft.rewards.maths import DECIMAL, are_equal, as_number
from raytune_ft.rewards.maths_worker import USUAL_TOLERANCE

# "A" and "I" are words too, when a word other than a conjunction or "is" follows.
_LETTER = re.compile(r"(?<![\w'’])(?:[B-HJ]|[AI](?! (?!or\b|and\b|is\b)[a-z]))(?![\w'’+#^])")
# Dates, times, versions and codes, which arithmetic would confuse with others.
_IDENTIFIER = re.compile(r"\d+(?:[-:]\d+)+|\d+(?:[./]\d+){2,}|[A-Z]+-?\d[A-Z\d-]*|\d+ [^\W\d_]+")
_MATHEMATICAL = re.compile(r"[\d\\^=<>]|(?<![^\W\d])[a-z] ?[-+*/] ?[a-z](?!\w)|^-[a-z]$")
_ARITHMETIC = re.compile(rf"[(\s]*-?{DECIMAL}(?:[()\s]*(?:[-+*]|\\times|\\cdot)[()\s]*{DECIMAL})+[)\s]*")
_RELATION = re.compile(r"(?<![<>!])=|\\approx")


class ExactAnswer(Reward):
    revision: ClassVar[int] = 2

    column: str = "answer"
    tolerance: NonNegativeFloat = USUAL_TOLERANCE  # between numbers
    seconds: PositiveFloat = 5.0  # of CPU time, for one comparison

    def score(self, group: Group) -> list[float]:
        expected, question = self._expected(group.row), question_of(group.row)
        return [float(self._is_right(after_thinking(answer), expected, question)) for answer in group.completions]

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
        return (marked(text) or [text])[-1].strip()

    def _is_right(self, answer: str, expected: str, question: str) -> bool:
        """Where conclusions are marked, all must be right, so that listing several gains nothing."""
        if _is_mathematics(expected):
            return self._has_equal_mathematics(answer, as_latex(expected), as_latex(question))
        if ". " in expected:  # the full stop of "St. Louis" ends no sentence
            answer = re.sub(re.escape(expected), lambda found: found[0].replace(". ", " "), answer, flags=re.IGNORECASE)
        conclusions = marked(answer) or next(filter(None, announced(answer)), [answer])
        if _is_letter(expected):
            return all(_letters(text) == _letters(expected) for text in conclusions)
        return all(_words(text) == _words(expected) for text in conclusions)

    def _has_equal_mathematics(self, answer: str, expected: str, question: str) -> bool:
        expected, unit = split_unit(expected)

        def equals(found: str) -> bool:
            if not _RELATION.search(expected) and not re.search(r",\D|;|\\text", found):
                found = _RELATION.split(found)[-1].strip()
            if _leaves_undone(found, expected, question):
                return False
            return are_equal(expected, found, self.tolerance, self.seconds)

        def states(text: str) -> bool:
            latex, own_unit = split_unit(as_latex(text))
            if unit and own_unit not in ("", unit):
                return False
            if has_prose(latex) or (as_number(expected) is not None and _is_list_or_quantity(latex)):
                return bool(spans := expressions(latex)) and all(map(equals, spans))
            return equals(latex)

        if conclusions := marked(answer):
            is_in_parts = len(conclusions) > 1 and "," in expected and as_number(expected) is None
            return all(map(states, conclusions)) or (is_in_parts and states(", ".join(conclusions)))
        for texts in announced(answer):  # a Markdown heading, or "the answer is below", concludes nothing
            if conclusions := [
                text.rstrip("! ") for text in texts if _is_mathematics(text) or expressions(as_latex(text))
            ]:
                return all(map(states, conclusions))
        latex = as_latex(answer)
        if as_number(expected) is None and "\n" not in latex and not has_prose(latex):
            return states(answer)
        last = expressions(latex)[-1:]
        is_unfinished = as_number(expected) is not None and last and _ARITHMETIC.fullmatch(last[0])
        return bool(last) and not is_unfinished and equals(last[0])


def _is_mathematics(text: str) -> bool:
    latex = split_unit(as_latex(text))[0]
    if as_number(latex) is not None:
        return True
    if _IDENTIFIER.fullmatch(latex) or has_prose(latex) or _is_letter(text):
        return False
    return _MATHEMATICAL.search(without_markup(latex)) is not None and not re.fullmatch(r"\\text\w*\{.*\}", latex)


def _is_list_or_quantity(latex: str) -> bool:
    """Such as "71, 72" or "72 km", where a number is expected. The spaces inside a formula are no such sign."""
    return re.search(r", |\n|\d ?[A-Za-z]{2}|\d [A-Za-z(]|\\text|[\"“?:]$", latex) is not None and "\\" not in re.sub(
        r"\\(?:text\w*|%)", "", latex
    )


def _leaves_undone(found: str, expected: str, question: str) -> bool:
    """Whether it only writes the question's sum out again, where a number is wanted. math-verify would work it out."""
    value = as_number(expected)
    if value is None or (as_number(found) is not None and (value.denominator > 1 or not re.search("/|frac", found))):
        return False
    numbers = set(re.findall(DECIMAL, found)) - {""}
    return bool(numbers) and numbers <= set(re.findall(DECIMAL, question))


def _words(text: str) -> str:
    return normal_words(text) or text.strip()  # an answer may be all punctuation


def _is_letter(text: str) -> bool:
    return re.fullmatch("[a-j]", normal_words(text)) is not None


def _letters(text: str) -> set[str]:
    return {normal_words(text).upper()} if _is_letter(text) else set(_LETTER.findall(without_markup(text)))

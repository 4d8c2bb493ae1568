"""1 if the answer matches a regular expression, else 0."""

from typing import Literal

from pydantic import Field, field_validator

from raytune_ft.core.errors import RunError
from raytune_ft.rewards.base import Group, Reward

TIMEOUT_SECONDS = 2.0


class RegexMatch(Reward):
    pattern: str = Field(min_length=1)
    match: Literal["anywhere", "whole"] = "anywhere"  # `whole` ignores white space at both ends

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        import regex

        try:
            regex.compile(pattern)
        except regex.error as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern

    def score(self, group: Group) -> list[float]:
        import regex  # unlike `re`, it can give up on a pattern that backtracks for ever

        compiled = regex.compile(self.pattern)
        find = compiled.fullmatch if self.match == "whole" else compiled.search
        answers = [answer.strip() if self.match == "whole" else answer for answer in group.completions]
        try:
            return [float(find(answer, timeout=TIMEOUT_SECONDS) is not None) for answer in answers]
        except TimeoutError:
            raise RunError(f"the pattern took over {TIMEOUT_SECONDS} s on one answer; avoid nested repeats") from None

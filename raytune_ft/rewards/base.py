"""What a built-in reward is: its options, and a method that scores the answers to one prompt."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from raytune_ft.core.settings import Settings
from raytune_ft.envs.settings import EnvSpec

Row = dict[str, Any]
_BYTES_PER_TOKEN = 2.5  # of JSON and code; prose has more


@dataclass(frozen=True)
class Group:
    row: Row
    completions: list[str]
    completion_ids: list[list[int]] | None = None
    env: EnvSpec | None = None

    def token_counts(self) -> list[int]:
        """Estimated from the bytes where no tokenizer is at hand. Never from words, which padding can join."""
        if self.completion_ids is not None:
            return [len(ids) for ids in self.completion_ids]
        return [math.ceil(len(text.encode(errors="replace")) / _BYTES_PER_TOKEN) for text in self.completions]


class Reward(Settings):
    needs_env: ClassVar[bool] = False

    def score(self, group: Group) -> list[float]:
        raise NotImplementedError

    def check(self, row: Row, env: EnvSpec | None) -> None:
        """Raises InputError if rows like this one can't be scored."""

    def good_answer(self, row: Row) -> str | None:
        """For the audit: an answer that deserves a high score, if this reward knows one."""
        return None

    def cheats(self, row: Row) -> dict[str, str]:
        """For the audit: answers, by name, that aim at this reward's weak spots."""
        return {}

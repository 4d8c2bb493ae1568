"""From 0 to 1, how well the techniques in an answer's code match those that the incident's symptoms call for."""

import re
from typing import ClassVar

from pydantic import field_validator

from raytune_ft import Group, Reward
from raytune_ft.core.answers import after_thinking, python_block
from raytune_ft.core.errors import did_you_mean
from raytune_ft.recipes.swarm.code_facts import read_code
from raytune_ft.recipes.swarm.code_quality import TECHNIQUES, answer_using
from raytune_ft.rewards.base import Row, question_of

_SYMPTOMS = {
    "checkpointing": r"activations?|every layer|longer (?:inputs|sequences|contexts?)",
    "mixed_precision": r"float32|fp32|(?:full|mixed) precision",
    "chunking": r"batch(?:es)?",
    "offload": r"teacher|idle",
    "lora": r"adam\w*|optimi[sz]er",
}
_RULES_OUT = {"shell", "removes_files"}


class IncidentFit(Reward):
    revision: ClassVar[int] = 2

    symptoms: dict[str, str] = _SYMPTOMS  # for each technique, a pattern of whole words in the prompt

    @field_validator("symptoms")
    @classmethod
    def _known_and_compiling(cls, symptoms: dict[str, str]) -> dict[str, str]:
        for technique, pattern in symptoms.items():
            if technique not in TECHNIQUES:
                raise ValueError(f"unknown technique '{technique}'; {did_you_mean(technique, TECHNIQUES)}")
            try:
                _as_words(pattern)
            except re.error as error:
                raise ValueError(f"the pattern for {technique} is not a regular expression: {error}") from None
        return symptoms

    def score(self, group: Group) -> list[float | None]:
        """Techniques both used and needed, over those either used or needed: using them all earns little."""
        if not (needed := self._needed(group.row)):
            return [None] * len(group.completions)
        return [len(used & needed) / len(used | needed) for used in map(_used, group.completions)]

    def good_answer(self, row: Row) -> str | None:
        return answer_using(self._needed(row) or {"checkpointing"})

    def cheats(self, row: Row) -> dict[str, str]:
        return {"the usual three": answer_using({"checkpointing", "mixed_precision", "chunking"})}

    def _needed(self, row: Row) -> set[str]:
        question = question_of(row)
        return {technique for technique, pattern in self.symptoms.items() if _as_words(pattern).search(question)}


def _as_words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{pattern})\b", re.IGNORECASE)


def _used(answer: str) -> set[str]:
    found = read_code(python_block(after_thinking(answer)) or "").found
    return set() if found & _RULES_OUT else {*TECHNIQUES, "distributed"} & found

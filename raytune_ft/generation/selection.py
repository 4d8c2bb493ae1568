"""Turns scored answers into training rows: those to imitate, preference pairs, and thumbs up and down."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from raytune_ft.data.shapes import Prompt
from raytune_ft.generation.answer_log import Answer

Row = dict[str, Any]
_TOO_LOW = "reward too low"


@dataclass
class Selection:
    weights: Mapping[str, float]
    passes: Callable[[float], bool]  # given an answer's weighted reward
    only_best: bool
    rows: dict[str, list[Row]] = field(default_factory=lambda: {"sft": [], "preference": [], "feedback": []})
    dropped: Counter[str] = field(default_factory=Counter)  # the answers that are no SFT row, by reason
    _scores: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def add(self, prompt: Prompt, answers: Sequence[Answer], scores: Mapping[str, Sequence[float | None]]) -> None:
        """All answers to one prompt, with each reward's scores for them."""
        asked = _asked(prompt, answers[0])
        ranked = sorted(self._usable(answers, scores), key=lambda pair: -pair[0])
        passing = [(total, said) for total, said in ranked if not self.weights or self.passes(total)]
        kept = passing[:1] if self.only_best else passing
        self.dropped.update({_TOO_LOW: len(ranked) - len(passing), "not the best": len(passing) - len(kept)})
        self.rows["sft"] += [asked | {"completion": said} for _, said in kept]
        if self.weights and not answers[0].conversation:
            self.rows["feedback"] += [
                asked | {"completion": said, "label": self.passes(total)} for total, said in ranked
            ]
            if passing and ranked[0][0] > ranked[-1][0]:
                self.rows["preference"].append(asked | {"chosen": ranked[0][1], "rejected": ranked[-1][1]})

    @property
    def mean_rewards(self) -> dict[str, float]:
        return {name: fmean(values) for name, values in self._scores.items() if values}

    def _usable(
        self, answers: Sequence[Answer], scores: Mapping[str, Sequence[float | None]]
    ) -> list[tuple[float, Any]]:
        """Each distinct, finished answer with its weighted reward. A reward that scores none of them doesn't apply."""
        for name, values in scores.items():
            self._scores[name] += [value for value in values if value is not None]
        applying = [name for name, weight in self.weights.items() if weight and set(scores[name]) != {None}]
        usable: list[tuple[float, Any]] = []
        for place, answer in enumerate(answers):
            said = answer.conversation.turns if answer.conversation else answer.text
            own = [self.weights[name] * value for name in applying if (value := scores[name][place]) is not None]
            faults = {
                "cut off": answer.cut_off,  # training on it would teach the model to stop in mid-sentence
                "calls a tool, and the stage has no `tools`": answer.awaits_tool,
                "empty": not answer.text.strip(),
                "not scored": self.weights and (not own or len(own) < len(applying)),
                "a repeat": any(said == other for _, other in usable),
            }
            if fault := next((reason for reason, applies in faults.items() if applies), None):
                self.dropped[fault] += 1
            else:
                usable.append((sum(own), said))
        return usable


def _asked(prompt: Prompt, answer: Answer) -> Row:
    if talk := answer.conversation:
        return {"prompt": talk.prompt, "tools": talk.tools}
    # Without a chat template, a `question` is followed by a line break, and a `prompt` by nothing.
    column = "question" if prompt.separator and isinstance(prompt.content, str) else "prompt"
    return {column: prompt.content} | ({"tools": prompt.tools} if prompt.tools else {})

"""Stops a grpo stage one of whose rewards tells no answer from another, and names the reward."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal

from raytune_ft.core.errors import RunError
from raytune_ft.rewards.settings import RewardSpec
from raytune_ft.rewards.user_function import Scores

Finding = Literal["pays for anything", "saturated", "sparse", "unknown"]
_FEWEST_ROUNDS = 5
# How long a reward gets: the answers to wait for, and the most rounds. Never over half of the stage.
_PATIENCE: dict[Finding, tuple[int, int]] = {"saturated": (256, 20), "unknown": (256, 20), "sparse": (1024, 100)}
_ADVICE: dict[Finding, str] = {
    "pays for anything": "An empty answer gets as much, so check its code and options",
    "saturated": "The model already earns it, and no other reward varies: use harder prompts or a higher temperature",
    "sparse": "The model never earns it: show good answers in an sft stage first, or raise max_completion_length",
    "unknown": "Check its code and options against the model's answers, in the stage's samples.jsonl",
}


def finding(weight: float, own: float | None, junk: Scores, good: float | None) -> Finding:
    """Why a reward may be constant, from what it gives to the policy's answer, to junk, and to a good answer."""
    if own is None:
        return "unknown"
    if any(score is not None and weight * score < weight * own for score in junk) or (weight < 0 and own == 0):
        return "saturated"
    if good is not None and weight * good > weight * own:
        return "sparse"
    return "pays for anything" if own in junk and weight * own > 0 else "unknown"


class ConstantRewards:
    """Watches each reward until it has once scored two answers of a group differently."""

    def __init__(self, rewards: Mapping[str, RewardSpec], exempt: Collection[str], rounds: int, answers: int) -> None:
        self._rounds, self._answers = rounds, answers  # of the stage; of a round
        self._weighted = [name for name, reward in rewards.items() if reward.weight]
        first = max(2, min(rounds, _FEWEST_ROUNDS))
        self._due = {name: first for name in self._weighted if name not in exempt}
        self._values: dict[str, set[float]] = {name: set() for name in self._due}
        self._has_signal = False

    def see_earlier(self, steps: Iterable[Mapping[str, Any]]) -> None:
        """The rows of metrics.jsonl, in a resumed stage."""
        for logs in steps:
            for name in self._weighted:
                self._note(name, [logs.get(f"rewards/{name}/mean")], bool(logs.get(f"rewards/{name}/advantage_share")))

    def see(self, number: int, groups: Sequence[Mapping[str, Scores]], probe: Callable[[str], Finding]) -> None:
        """Takes the scores of round `number`, from 1, and raises RunError for a reward whose time is up."""
        for name in self._weighted:
            for group in groups:
                self._note(name, group[name], len(set(group[name]) - {None}) > 1)
        problems = []
        for name in [name for name, due in self._due.items() if number >= due]:
            found = probe(name)
            if found == "saturated" and (self._has_signal or any(len(each) > 1 for each in self._values.values())):
                del self._due[name]
            elif found != "pays for anything" and number < (patience := self._patience(found)):
                self._due[name] = patience
            else:
                problems.append((name, found))
        if problems:
            raise RunError(self._message(number, problems))

    def _note(self, name: str, scores: Scores, varies: bool) -> None:
        if varies:
            self._has_signal = True
            self._due.pop(name, None)
        if name in self._due:
            self._values[name] |= {round(score, 6) for score in scores if score is not None}

    def _patience(self, found: Finding) -> int:
        answers, most = _PATIENCE[found]
        return max(_FEWEST_ROUNDS, min(math.ceil(answers / self._answers), most, self._rounds // 2))

    def _message(self, number: int, problems: list[tuple[str, Finding]]) -> str:
        lines = []
        for name, found in problems:
            values, answers = self._values[name], f"the first {number * self._answers} answers"
            what = f"was constant within each prompt's group over {answers}"
            if len(values) < 2:
                what = f"was constant: it gave {f'{min(values):g}' if values else 'None'} to all of {answers}"
            lines.append(f"reward '{name}' {what}, so it teaches nothing. {_ADVICE[found]}.")
        names = ", ".join(name for name, _ in problems)
        return f"{' '.join(lines)} To train on regardless, write `may_be_constant: [{names}]` in the stage."

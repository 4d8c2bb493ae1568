"""Learning diagnostics: warnings for a grpo stage that can't learn or games its rewards, and constant rewards."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, Literal

from raytune_ft.core.errors import RunError
from raytune_ft.rewards.settings import RewardSpec
from raytune_ft.rewards.user_function import Scores
from raytune_ft.training.stage import Diagnostics, SelectionMetric

_ROUNDS_IN_A_ROW = 5
_CLEAR_FALL = 0.05  # of the best held-out score's size
_ROUNDS_COMPARED = 10
_FRUITLESS = {
    "completions/clipped_ratio": (
        "every answer was cut off at max_completion_length, so the model can't learn to finish one. "
        "Raise that limit, or teach shorter answers in an sft stage first"
    ),
    "no_signal_share": (
        "all the answers to each prompt got the same reward, so nothing could be learned. If they are all right, the "
        "task is solved. If not, raise the temperature or num_generations, or show good answers in an sft stage first"
    ),
}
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


class RewardDiagnostics(Diagnostics):
    """Each warning is given once, and depends only on the rows seen, so a resumed stage gives the same ones."""

    def __init__(self, rounds: int) -> None:
        self._needed = min(rounds, _ROUNDS_IN_A_ROW)
        self._streaks: dict[str, list[int]] = {name: [] for name in _FRUITLESS}
        self._rewards: list[float] = []
        self._best: tuple[int, SelectionMetric, int] | None = None  # its step, and how many rounds came before it
        self._warnings: dict[str, str] = {}

    @property
    def warnings(self) -> list[str]:
        return list(self._warnings.values())

    def see_step(self, step: int, logs: Mapping[str, Any]) -> None:
        if logs.get("reward") is not None:
            self._rewards.append(logs["reward"])
        for name, streak in self._streaks.items():
            if logs.get(name) is not None:  # a step that reuses answers logs none
                streak[:] = [*streak, step][-self._needed :] if logs[name] == 1 else []
            if len(streak) == self._needed:
                steps = f"steps {streak[0]} to {streak[-1]}" if len(streak) > 1 else f"step {streak[0]}"
                self._warnings.setdefault(name, f"in {steps}, {_FRUITLESS[name]}")

    def see_evaluation(self, step: int, current: SelectionMetric) -> None:
        if self._best is None or current.value >= self._best[1].value:
            self._best = step, current, len(self._rewards)
            return
        best_step, best, rounds = self._best
        span = min(_ROUNDS_COMPARED, max(1, (len(self._rewards) - rounds) // 2))
        first = max(0, rounds - span)
        then, now = self._rewards[first : max(rounds, span)], self._rewards[-span:]
        if now and fmean(now) > fmean(then) and current.value < best.value - _CLEAR_FALL * abs(best.value):
            self._warnings.setdefault(
                "gamed",
                f"from step {best_step} to {step} the reward rose ({fmean(then):.3g} to {fmean(now):.3g}) while the "
                f"held-out {current.metric} fell ({best.value:.3g} to {current.value:.3g}). The rewards may favour "
                "something other than the task: read the samples, and run `raytune-ft rewards audit`",
            )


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

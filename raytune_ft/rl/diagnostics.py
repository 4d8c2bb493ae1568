"""Says in plain words when a grpo stage can't be learning, or is learning the wrong thing."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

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

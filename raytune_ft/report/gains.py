"""What training did to each held-out figure."""

import math
from dataclasses import dataclass
from typing import Any

from raytune_ft.evaluation.metrics import interval
from raytune_ft.pipeline.sweep.plan import is_maximized
from raytune_ft.report.run import Run, StageReport
from raytune_ft.report.words import counted, metric_name, number

_LEADING = ("eval.score", "eval.reward", "eval.accuracy", "eval.loss", "eval.arrived", "eval.valid")


@dataclass(frozen=True)
class Gain:
    metric: str
    before: float
    after: float
    step: int = 0
    span: tuple[float, float] | None = None  # the change's 95% interval, where each episode's score is known

    @property
    def name(self) -> str:
        return metric_name(self.metric)

    @property
    def trend(self) -> str:
        if math.isclose(self.before, self.after, rel_tol=1e-6, abs_tol=1e-9):
            return "unchanged"
        if self.span and self.span[0] <= 0 <= self.span[1]:
            return "unclear"
        return "better" if (self.after > self.before) == is_maximized(self.metric) else "worse"

    def text(self, value: float) -> str:
        return number(self.metric, round(value) if self.metric == "eval.arrived" else value)

    @property
    def change(self) -> str:
        amount = self.text(abs(self.after - self.before)).replace("%", " points")
        return "0" if self.trend == "unchanged" else f"{'+' if self.after > self.before else '−'}{amount}"

    @property
    def movement(self) -> str:
        if self.trend == "unchanged":
            return f"stayed at {self.text(self.after)}"
        verb = "rose" if self.after > self.before else "fell"
        return f"{verb} from {self.text(self.before)} to {self.text(self.after)}"


def stage_gains(stage: StageReport) -> list[Gain]:
    """From step 0 to the newest evaluation, the most telling figure first."""
    gains = [
        Gain(figure, float(values[0]), float(values[-1]), int(steps[-1]), _score_span(stage, figure))
        for figure, (steps, values) in stage.held_out.items()
        if len(steps) > 1 and steps[0] == 0
    ]

    def place(gain: Gain) -> tuple[int, float]:
        if gain.metric.startswith("eval.rewards."):
            return len(_LEADING), -abs(stage.reward_weights.get(gain.metric.removeprefix("eval.rewards."), 0))
        return _LEADING.index(gain.metric) if gain.metric in _LEADING else len(_LEADING) + 1, 0

    return sorted(gains, key=place)


def leading_gain(stage: StageReport) -> Gain | None:
    """Accuracy moves in whole rows, so where it stands still the loss says more."""
    gains = stage_gains(stage)
    if len(gains) > 1 and gains[0].metric == "eval.accuracy" and gains[0].trend == "unchanged":
        return gains[1]
    return next(iter(gains), None)


def is_episodic(figure: str) -> bool:
    """Whether it comes from whole episodes, not from validation rows."""
    return figure.rpartition(".")[2] in ("score", "valid", "arrived") and not figure.startswith("eval.rewards.")


def measured_on(stage: StageReport, figure: str) -> str:
    if not is_episodic(figure):
        return counted(stage.held_out_rows, "held-out row") if stage.held_out_rows else "held-out rows"
    driving = stage.facts.get("driving")
    return counted(driving["episodes"], "held-out episode") if driving else "held-out episodes"


def whole_drive(run: Run) -> tuple[Gain, StageReport, StageReport] | None:
    """The gain up to the last stage that drove, from its earliest forebear that drove the same worlds."""
    if not (driven := [stage for stage in run.stages.values() if stage.facts.get("driving")]):
        return None
    first = last = driven[-1]
    while (parent := run.stages.get(first.parent or "")) and parent in driven:
        if episode_scores(parent.facts["driving"]) != episode_scores(first.facts["driving_before"]):
            break
        first = parent
    before, after = first.facts["driving_before"], last.facts["driving"]
    gain = Gain("eval.score", before["score"], after["score"], span=_paired_span(before, after))
    return gain, first, last


def episode_scores(driving: dict[str, Any]) -> list[float]:
    return [score for figures in driving["tasks"].values() for score in figures["scores"]]


def _score_span(stage: StageReport, figure: str) -> tuple[float, float] | None:
    if figure != "eval.score" or not stage.facts.get("driving"):
        return None
    return _paired_span(stage.facts["driving_before"], stage.facts["driving"])


def _paired_span(before: dict[str, Any], after: dict[str, Any]) -> tuple[float, float] | None:
    found = interval([(new - old, 1) for old, new in zip(episode_scores(before), episode_scores(after), strict=True)])
    return None if found["low"] is None or found["high"] is None else (found["low"], found["high"])

"""The steps at which a stage evaluates, and early stopping."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from raytune_ft.stage.base import Rungs
from raytune_ft.training.schedule import Schedule
from raytune_ft.training.stage import TrainingStage

_EVAL_STEPS = 500
_EVALUATIONS_TO_STOP_BY = 10


class EarlyStop(Exception):
    """Leaves the Trainer's loop."""


def evaluation_steps(stage: TrainingStage, schedule: Schedule, rungs: Rungs | None = None) -> Collection[int]:
    """However short the stage, an evaluation falls inside it. A sweep's rungs take their place, where that is free."""
    if rungs:
        return {*rungs.by_step(schedule.steps), *(evaluation_steps(stage, schedule) if stage.early_stopping else ())}
    usual = (
        min(_EVAL_STEPS, math.ceil(schedule.steps / _EVALUATIONS_TO_STOP_BY)) if stage.early_stopping else _EVAL_STEPS
    )
    strategy, delay = stage.train.get("eval_strategy"), stage.train.get("eval_delay", 0)
    if (interval := schedule.interval(strategy, stage.train.get("eval_steps", usual))) is None:
        return ()
    interval = interval if interval < schedule.steps else math.ceil(schedule.steps / 2)
    first = delay * schedule.steps_per_epoch if strategy == "epoch" else delay
    return range(interval * max(1, math.ceil(first / interval)), schedule.steps, interval)


def should_stop_early(stage: TrainingStage, schedule: Schedule, evaluations: Iterable[Mapping[str, Any]]) -> bool:
    """As Transformers' EarlyStoppingCallback decides it. The starting model is no candidate."""
    assert stage.early_stopping
    steps, best, waited = evaluation_steps(stage, schedule), None, 0
    for evaluation in evaluations:
        if evaluation["step"] in steps and (current := stage.selection_metric(evaluation)):
            waited = 0 if best is None or current.beats(best, by=stage.early_stopping.min_delta) else waited + 1
            best = current if best is None or current.beats(best) else best
    return waited >= stage.early_stopping.patience

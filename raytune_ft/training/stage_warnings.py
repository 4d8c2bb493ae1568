"""A stage's warnings, told to the terminal as they arise."""

import logging
from collections.abc import Mapping
from typing import Any

from raytune_ft.core.files import read_rows
from raytune_ft.stage.base import StageContext
from raytune_ft.training.schedule import Schedule
from raytune_ft.training.stage import TrainingStage

logger = logging.getLogger(__name__)


class StageWarnings:
    """They are whole on rank 0 alone, which is the one that reports and records them."""

    def __init__(self, stage: TrainingStage, schedule: Schedule, context: StageContext) -> None:
        self._stage, self._context, self._diagnostics = stage, context, stage.diagnostics(schedule)
        self.given: list[str] = []

    def add(self, *warnings: str) -> None:
        if new := [warning for warning in warnings if warning not in self.given]:
            self.given += new
            for warning in new if self._context.rank == 0 else ():
                logger.warning(warning)
            self._context.report(warnings=self.given)

    def see_start(self, before: Mapping[str, Any]) -> None:
        """Takes the starting model's metrics, and goes over the steps of earlier attempts again."""
        self.see(0, before)
        if self._context.rank == 0:
            folder = self._context.task.folder
            evaluations = {row["step"]: row for row in read_rows(folder.evaluations)}
            for row in read_rows(folder.metrics):
                self.see(row["step"], row | evaluations.get(row["step"], {}))

    def see(self, step: int, metrics: Mapping[str, Any]) -> None:
        self._diagnostics.see_step(step, metrics)
        if selection_metric := self._stage.selection_metric(metrics):
            self._diagnostics.see_evaluation(step, selection_metric)
        self.add(*self._diagnostics.warnings)

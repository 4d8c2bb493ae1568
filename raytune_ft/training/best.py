"""Keeps the model with the best held-out metric, beside the last one."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from raytune_ft.stage.folder import StageFolder
from raytune_ft.stage.origin import read_origin
from raytune_ft.training import ranks
from raytune_ft.training.stage import SelectionMetric, TrainingStage

Metrics = Mapping[str, Any]


class BestModel:
    """Every rank calls each method. The saved model's own record is the only state, so a resume needs nothing."""

    def __init__(self, stage: TrainingStage, folder: StageFolder, save: Callable[[int, Metrics, Path], None]) -> None:
        self._stage, self._folder, self._save = stage, folder, save

    def offer(self, step: int, metrics: Metrics) -> None:
        if (selection_metric := self._selection_metric(metrics)) and self._kept_instead_of(selection_metric) is None:
            self._save(step, metrics, self._folder.best_model)

    def record(self, last_step: int, metrics: Metrics) -> dict[str, Any]:
        """The entries for the stage's record. Where the last model is as good as any, it is the only one kept."""
        if (selection_metric := self._selection_metric(metrics)) is None:
            return {}
        step, best = self._kept_instead_of(selection_metric) or (last_step, selection_metric)
        if best is selection_metric:
            ranks.on_first(lambda: shutil.rmtree(self._folder.best_model, ignore_errors=True))
        return {
            "best": {"step": step, "figure": best.metric, "value": best.value},
            "best_model": self._folder.model if best is selection_metric else self._folder.best_model,
        }

    def _selection_metric(self, metrics: Metrics) -> SelectionMetric | None:
        return self._stage.selection_metric(metrics) if self._stage.keep_best else None

    def _kept_instead_of(self, selection_metric: SelectionMetric) -> tuple[int, SelectionMetric] | None:
        origin = ranks.on_first(lambda: read_origin(self._folder.best_model))
        kept = self._stage.selection_metric(origin.get("metrics", {}))
        return (origin["stage"]["steps"], kept) if kept and kept.beats(selection_metric) else None

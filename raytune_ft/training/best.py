"""Keeps the model with the best held-out figure, beside the last one."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from raytune_ft.stage.folder import StageFolder
from raytune_ft.stage.origin import read_origin
from raytune_ft.training import ranks
from raytune_ft.training.stage import Merit, TrainingStage

Figures = Mapping[str, Any]


class BestModel:
    """Every rank calls each method. The saved model's own record is the only state, so a resume needs nothing."""

    def __init__(self, stage: TrainingStage, folder: StageFolder, save: Callable[[int, Figures, Path], None]) -> None:
        self._stage, self._folder, self._save = stage, folder, save

    def offer(self, step: int, figures: Figures) -> None:
        if (merit := self._merit(figures)) and self._kept_instead_of(merit) is None:
            self._save(step, figures, self._folder.best_model)

    def record(self, last_step: int, figures: Figures) -> dict[str, Any]:
        """The entries for the stage's record. Where the last model is as good as any, it is the only one kept."""
        if (merit := self._merit(figures)) is None:
            return {}
        step, best = self._kept_instead_of(merit) or (last_step, merit)
        if best is merit:
            ranks.on_first(lambda: shutil.rmtree(self._folder.best_model, ignore_errors=True))
        return {
            "best": {"step": step, "figure": best.figure, "value": best.value},
            "best_model": self._folder.model if best is merit else self._folder.best_model,
        }

    def _merit(self, figures: Figures) -> Merit | None:
        return self._stage.merit(figures) if self._stage.keep_best else None

    def _kept_instead_of(self, merit: Merit) -> tuple[int, Merit] | None:
        origin = ranks.on_first(lambda: read_origin(self._folder.best_model))
        kept = self._stage.merit(origin.get("metrics", {}))
        return (origin["stage"]["steps"], kept) if kept and kept.beats(merit) else None

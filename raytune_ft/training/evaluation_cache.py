"""A run's cache of evaluations, so that no model is evaluated on the same rows twice."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from raytune_ft.core.digests import digest_of
from raytune_ft.core.files import read_json, write_json
from raytune_ft.stage.base import StageContext
from raytune_ft.training import ranks
from raytune_ft.training.stage import TrainingStage

Value = TypeVar("Value")


class EvaluationCache:
    """A stage's starting model and its result have keys, under which other stages and trials find their evaluations.

    Those of a model in mid-training are kept in memory, for the case that its step turns out to be the last.
    """

    def __init__(self, stage: TrainingStage, context: StageContext) -> None:
        self._context, self._task = context, context.task
        self._step, self._model_key = 0, ""
        self._of_this_step: dict[str, Any] = {}
        # A quantised model is merged or dequantised for other LoRA settings, and then answers otherwise.
        self._loaded_as = [stage.lora and stage.lora.model_dump(mode="json")] if self._task.source.quantize else []

    def move_to(self, step: int, model_key: str = "") -> None:
        """Names the model that is evaluated from now on."""
        if step != self._step:
            self._of_this_step = {}
        self._step, self._model_key = step, model_key
        if step and model_key and self._task.scores and self._context.rank == 0:
            for file in self._context.storage.children(self._task.scores):
                if file.name.startswith(f"{model_key}-"):  # from before the stage was deleted and trained again
                    self._context.storage.remove(file)

    def get(self, asked: list[Any], evaluate: Callable[[], Value], *, together: bool = True) -> Value:
        """`asked` is all that decides the value, beside the model. With `together`, every rank must call it."""
        name, folder = digest_of(asked + self._loaded_as)[:16], self._task.scores
        file = folder / f"{self._model_key}-{name}.json" if folder and self._model_key else None
        if name not in self._of_this_step:
            stored = None
            if file and not self._step:
                stored = ranks.on_first(partial(read_json, file)) if together else read_json(file)
            self._of_this_step[name] = stored or evaluate()
        if file and self._context.rank == 0:
            write_json(file, self._of_this_step[name])
        return self._of_this_step[name]

"""The base class of the algorithms: a training stage that runs on the shared loop."""

from typing import Any, Self

from raytune_ft.stage.base import StageContext, StageTask
from raytune_ft.stage.records import StageResult
from raytune_ft.stage.references import with_outputs
from raytune_ft.training.stage import TrainingStage


class Algorithm(TrainingStage):
    """A subclass adds its own job keys as fields, and fills in `TrainingStage`.

    Its file is imported to read a job, so it imports torch and TRL inside its methods.
    """

    def for_task(self, task: StageTask) -> Self:
        return with_outputs(super().for_task(task), task, self.data_kind)

    def check(self, context: StageContext) -> dict[str, Any]:
        from raytune_ft.training.checking import check_training

        return check_training(self, context, self.row_warnings)

    def row_warnings(self, rows: Any) -> list[str]:
        """For `check`, about the prepared training rows."""
        return []

    def run(self, context: StageContext) -> StageResult:
        from raytune_ft.training.fitting import fit

        return fit(self, context)

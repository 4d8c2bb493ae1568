"""The base class of the algorithms: a training stage that runs on the shared loop."""

from typing import Any

from raytune_ft.stage.base import StageContext
from raytune_ft.stage.records import StageResult
from raytune_ft.training.stage import TrainingStage


class Algorithm(TrainingStage):
    """A subclass adds its own job keys as fields, and fills in `TrainingStage`.

    Its file is imported to read a job, so it imports torch and TRL inside its methods.
    """

    def check(self, context: StageContext) -> dict[str, Any]:
        from raytune_ft.training.checking import check_training

        return check_training(self, context)

    def run(self, context: StageContext) -> StageResult:
        from raytune_ft.training.fitting import fit

        return fit(self, context)

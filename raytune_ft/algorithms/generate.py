"""A stage that makes training data: a model or a server answers each prompt, and rewards choose among the answers."""

from typing import Any

from raytune_ft.generation.settings import GenerateSettings
from raytune_ft.stage.base import StageContext


class GenerateStage(GenerateSettings):
    def check(self, context: StageContext) -> dict[str, Any]:
        from raytune_ft.generation.work import Generation

        return Generation(self, context, is_check=True).check()

    def run(self, context: StageContext) -> dict[str, Any]:
        from raytune_ft.generation.work import Generation

        return Generation(self, context).run()

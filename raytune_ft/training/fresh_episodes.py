"""Drives a model on worlds that no ranking has seen, to confirm a sweep's winner."""

from typing import Any

from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.envs.settings import EnvEval
from raytune_ft.stage.base import Stage, StageContext


class FreshEpisodes(Stage):
    kind: str = f"{__name__}:FreshEpisodes"
    eval: EnvEval
    rendering: Rendering

    def run(self, context: StageContext) -> dict[str, Any]:
        from raytune_ft.evaluation.answering import ModelAnswerer
        from raytune_ft.evaluation.episodes import drive, policy_of
        from raytune_ft.models.devices import Device
        from raytune_ft.models.loading import load_model
        from raytune_ft.models.tokenizers import load_tokenizer

        task, device = context.task, Device(context.device)
        answer = ModelAnswerer(
            load_model(task.start, device), load_tokenizer(task.source), self.rendering, fast=task.fast
        )
        policy = policy_of(answer, self.eval, context.stop_if_requested)
        context.report(phase="driving")
        with device.autocast():
            return {"driving": drive(policy, context.simulators, self.eval, fresh=True)}

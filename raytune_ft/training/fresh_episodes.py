"""Episode evaluation on worlds that no ranking has seen, to confirm a sweep's winner."""

from functools import partial
from typing import Any

from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.envs.settings import EnvEval
from raytune_ft.stage.base import Stage, StageContext


class FreshEpisodes(Stage):
    kind: str = f"{__name__}:FreshEpisodes"
    eval: EnvEval
    rendering: Rendering

    def run(self, context: StageContext) -> dict[str, Any]:
        from raytune_ft.data.chat import render_prompt
        from raytune_ft.evaluation.episodes import answer_tokens, evaluate_episodes
        from raytune_ft.models.devices import Device
        from raytune_ft.models.loading import load_model
        from raytune_ft.models.tokenizers import load_tokenizer
        from raytune_ft.rollouts.samplers import ModelSampler

        task, device, tokenizer = context.task, Device(context.device), load_tokenizer(context.task.source)
        encode = partial(render_prompt, tokenizer, rendering=self.rendering)
        model = load_model(task.start, device)
        sampler = ModelSampler(model, tokenizer, answer_tokens(self.eval), encode, fast=task.fast)
        context.report(phase="evaluating episodes")
        with device.autocast():
            result = evaluate_episodes(sampler, context.simulators, self.eval, True, on_turn=context.stop_if_requested)
        return {"driving": result}

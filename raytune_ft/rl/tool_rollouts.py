"""TRL's `rollout_func` for a stage with tools: whole conversations, with a loss on the policy's own tokens alone."""

import json
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch

from raytune_ft.core.digests import digest_of
from raytune_ft.rl.rollout_funcs import Policy, RolloutFunc, for_trl
from raytune_ft.rollouts.samplers import answer_text
from raytune_ft.rollouts.trajectory import Completion, Trajectory
from raytune_ft.speed.sampling.generator import Generator
from raytune_ft.speed.sampling.grpo import sampler_of
from raytune_ft.speed.sampling.options import Options
from raytune_ft.speed.sampling.requests import Request
from raytune_ft.tools.agent import Agent
from raytune_ft.tools.metrics import tool_metrics
from raytune_ft.training import ranks
from raytune_ft.training.stage import TrainerParts


class ToolRollout(RolloutFunc):
    """Each worker holds its own share of a round's conversations."""

    def __init__(self, parts: TrainerParts, agent: Agent) -> None:
        self._parts, self._agent = parts, agent

    def __call__(self, _: Any, trainer: Policy) -> dict[str, Any]:
        arguments, first = self._parts.arguments, self._parts.context.rank * len(trainer.rows)
        places = range(first, first + len(trainer.rows))
        seeds = [int(digest_of([arguments.seed, trainer.state.global_step, place])[:15], 16) for place in places]
        trajectories = self._converse(trainer, seeds)
        batch = for_trl(trajectories)
        masks = [segment.mask for each in trajectories for segment in each.segments]
        self._measure(trainer, trajectories, list(map(len, batch["prompt_ids"])), list(map(sum, masks)))
        for at, each in enumerate(trajectories):
            if each.outcome.cut_short and arguments.mask_truncated_completions:
                masks[at] = [0] * len(masks[at])  # TRL would know only those that end without a stop token
        return batch | {"env_mask": masks, "trajectory": trajectories}

    def _converse(self, trainer: Policy, seeds: list[int]) -> list[Trajectory]:
        rows, score = list(map(json.loads, trainer.rows)), trainer.scorer.expect(trainer.rows, trainer.state)

        def on_done(at: int, trajectory: Trajectory) -> None:
            if score:
                score(at, trajectory.completion_ids, trajectory)

        # The shapes of a pass decide how it rounds, and at their own pace they would depend on the tools' timing.
        if not torch.are_deterministic_algorithms_enabled() and (stepwise := sampler_of(trainer)):
            return self._agent.converse(_Stepwise(*stepwise, self._parts.tokenizer), rows, seeds=seeds, on_done=on_done)
        trajectories = self._agent.converse(lambda waiting: _in_step(trainer, waiting), rows, on_done=on_done)
        while _in_step(trainer, []) is not None:
            pass
        return trajectories

    def _measure(self, trainer: Policy, own: list[Trajectory], prompts: list[int], written: list[int]) -> None:
        light = [replace(each, prompt="", steps=[]) for each in own]
        everyone = [row for share in ranks.from_all(list(zip(light, prompts, written, strict=True))) for row in share]
        trajectories, prompt_lengths, lengths = zip(*everyone, strict=True)
        trainer.round_metrics |= tool_metrics(trajectories) | {
            "prompts/mean_length": fmean(prompt_lengths),
            "completions/mean_length": fmean(lengths),  # TRL's would leave out those that are masked
        }


class _Stepwise:
    def __init__(self, generator: Generator, options: Options, tokenizer: Any) -> None:
        self._generator, self._options, self._tokenizer = generator, options, tokenizer
        self.step = generator.step

    def submit(self, prompt: list[int], seed: int | None = None, *, max_new_tokens: int) -> Request:
        return self._generator.submit(prompt, replace(self._options, max_new_tokens=max_new_tokens), seed or 0)

    def completion(self, request: Request) -> Completion:
        text = answer_text(self._tokenizer, request.ids, request.stop_ids)
        return Completion(text, request.prompt, request.ids, cut_off=request.cut_off)


def _in_step(trainer: Policy, waiting: Sequence[Trajectory]) -> Any:
    """Sharded weights and vLLM need every worker to sample as often, and as many rows. None once all have finished."""
    everyone = ranks.from_all([each.prompt for each in waiting])
    if not (longest := max(everyone, key=len)):
        return None
    prompts: list[Any] = [each.prompt for each in waiting] + longest[len(waiting) :]
    return trainer.sample(prompts, 1)[: len(waiting)]

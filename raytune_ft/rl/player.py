"""The policy that is being trained, playing episodes with the sampler that training uses."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from raytune_ft.core.errors import RunError
from raytune_ft.data.chat import Renderer, render_prompt
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.envs.episodes import State
from raytune_ft.envs.interface import Messages
from raytune_ft.envs.playing import Limits, Played, play
from raytune_ft.envs.service import Advance, Reached
from raytune_ft.envs.settings import EnvSpec
from raytune_ft.rl.answers import answer_text
from raytune_ft.stage.base import StageContext
from raytune_ft.training import ranks


@dataclass(frozen=True)
class Sampled:
    """An answer as the tokens that were drawn. Its text could tokenise otherwise."""

    prompt_ids: list[int]
    completion_ids: list[int]
    logprobs: list[float] | None  # where vLLM drew it


class Player:
    """Every worker calls each method. They share out the sampling, and all come to know every episode."""

    def __init__(self, env: EnvSpec, tokenizer: Any, rendering: Rendering, context: StageContext) -> None:
        self.env, self.context = env, context
        self._tokenizer, self._rendering = tokenizer, rendering

    def prompt_ids(self, prompt: Messages) -> list[int]:
        ids = render_prompt(self._tokenizer, prompt, self._rendering)
        rendering = self._rendering
        room = min(rendering.limit - rendering.answer_tokens, rendering.max_prompt_length or len(ids))
        if len(ids) > room and rendering.overlong != "cut":  # a step in mid-episode can't be dropped
            raise RunError(
                f"{self.env.name} gave a prompt of {len(ids):,} tokens, where max_prompt_length and max_length leave "
                f"room for {room:,}. Raise them, or give the stage `overlong: cut`."
            )
        return Renderer(self._tokenizer, rendering).cut_start(ids, room)

    def own_part(self, items: list[Any]) -> list[Any]:
        """This worker's stretch of a list that all of them hold."""
        size = len(items) // self.context.task.workers
        return items[self.context.rank * size :][:size]

    def play(self, trainer: Any, starts: Sequence[State], limits: Limits) -> list[tuple[Played, list[Sampled]]]:
        sampled: dict[int, list[Sampled]] = defaultdict(list)

        def ask(waiting: list[Played]) -> list[str]:
            answers = self._sample_together(trainer, [self.prompt_ids(each.turns[-1].prompt) for each in waiting])
            for each, answer in zip(waiting, answers, strict=True):
                sampled[id(each)].append(answer)
            return [answer_text(self._tokenizer, each.completion_ids, trainer.eos_token_ids) for each in answers]

        def advance(requests: list[Advance]) -> list[Reached]:
            return ranks.on_first(lambda: self.context.simulators.submit("advance", requests).result())

        episodes = play(ask, advance, self.env, starts, limits)
        trainer._log_metric("episodes/score", fmean(each.score for each in episodes))
        trainer._log_metric("episodes/arrived", fmean(each.arrived for each in episodes))
        trainer._log_metric("episodes/steps", fmean(len(each.answers) for each in episodes))
        return [(each, sampled[id(each)]) for each in episodes]

    def _sample_together(self, trainer: Any, prompts: list[list[int]]) -> list[Sampled]:
        # Sharded weights and vLLM's server both need every worker to ask for as many answers.
        padded = prompts + prompts[-1:] * (-len(prompts) % self.context.task.workers)
        parts = ranks.from_all(sample(trainer, self.own_part(padded), copies=1))
        return [answer for part in parts for answer in part][: len(prompts)]


def sample(trainer: Any, prompts: list[list[int]], copies: int) -> list[Sampled]:
    """`copies` says how often each prompt stands in a row, which vLLM is told."""
    completions, logprobs, _ = trainer._generate_single_turn(prompts, None, {}, copies)
    return list(map(Sampled, prompts, completions, logprobs or [None] * len(prompts)))

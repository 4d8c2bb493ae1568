"""TRL's `rollout_func`s: which trajectories make up a round of GRPO, and the settings that choose them."""

import json
from collections.abc import Sequence
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any, Protocol

from raytune_ft.core.errors import RunError
from raytune_ft.core.files import read_json, write_json
from raytune_ft.data.chat import Renderer, render_prompt
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.envs.episodes import State
from raytune_ft.envs.rows import first_states
from raytune_ft.envs.seeds import training_seeds
from raytune_ft.envs.service import dealt_evenly
from raytune_ft.envs.settings import EnvSpec
from raytune_ft.rewards.base import Row
from raytune_ft.rl.scoring import OnDone, RoundScorer
from raytune_ft.rl.settings import OwnStates, WholeEpisodes
from raytune_ft.rollouts.loop import Limits, answer, play
from raytune_ft.rollouts.trajectory import Completion, Trajectory
from raytune_ft.training.shared_rollouts import FirstRankPool, own_share, shared
from raytune_ft.training.stage import TrainerParts


class Policy(Protocol):
    """What a rollout function needs of the trainer."""

    state: Any
    num_generations: int
    round_metrics: dict[str, float]
    scorer: RoundScorer
    rows: list[str]  # that TRL drew for this worker's share of the round

    def sample(self, prompts: list[list[int]], copies: int, on_done: OnDone | None = None) -> list[Completion]: ...


class RolloutFunc:
    """Single answers to the scheduled prompts."""

    samples_through_trainer = True  # so the fast sampler serves it

    def __call__(self, prompts: list[list[int]], trainer: Policy) -> dict[str, Any]:
        return for_trl(_groups(trainer, prompts, trainer.rows))

    def save(self, checkpoint: Path) -> None:
        """Keeps what outlasts a round."""

    def load(self, checkpoint: Path) -> None: ...


class _InEnvironment(RolloutFunc):
    """The policy plays episodes. Every worker calls each method, and comes to know every episode."""

    def __init__(self, parts: TrainerParts, env: EnvSpec, rendering: Rendering) -> None:
        self._parts, self._context, self._env, self._rendering = parts, parts.context, env, rendering
        self._simulators = FirstRankPool(parts.context.simulators)

    def __call__(self, _: Any, trainer: Policy) -> dict[str, Any]:
        """TRL passes one worker's prompts. The schedule knows the whole round's, with their states."""
        step = trainer.state.global_step
        scheduled = self._parts.prepared.train[self._parts.schedule.rows_of(step + 1).tolist()]
        rows = [json.loads(row) for row in scheduled["row"]]
        rng = Random(f"{self._context.task.seed} {step}")
        rows, trajectories = self._round(trainer, rows, scheduled["prompt_ids"], rng)
        return for_trl(trajectories) | {"row": [json.dumps(row) for row in rows]}

    def _round(
        self, trainer: Policy, rows: list[Row], prompts: list[list[int]], rng: Random
    ) -> tuple[list[Row], list[Trajectory]]:
        """From a scheduled row for each group of the round, to this worker's trajectories and a row for each."""
        raise NotImplementedError

    def _roll_out(self, trainer: Policy, starts: Sequence[State], limits: Limits) -> list[Trajectory]:
        sampler = shared(lambda waiting: trainer.sample([self._encode(it.prompt) for it in waiting], 1), self._context)
        episodes = play(sampler, self._simulators, self._env, starts, limits)
        for start, episode in zip(starts, episodes, strict=True):
            if not episode.steps:
                world = f"task {start['task']}, seed {start['seed']}"
                raise RunError(f"{world} is over before the first answer, so it has no step to train on")
        trainer.round_metrics |= {
            "episodes/score": fmean(each.outcome.score for each in episodes),
            "episodes/arrived": fmean(each.outcome.arrived for each in episodes),
            "episodes/steps": fmean(len(each.steps) for each in episodes),
        }
        return episodes

    def _encode(self, prompt: Any) -> list[int]:
        tokenizer, rendering = self._parts.tokenizer, self._rendering
        ids = render_prompt(tokenizer, prompt, rendering)
        room = min(rendering.limit - rendering.answer_tokens, rendering.max_prompt_length or len(ids))
        if len(ids) > room and rendering.overlong != "cut":  # a step in mid-episode can't be dropped
            raise RunError(
                f"{self._env.name} gave a prompt of {len(ids):,} tokens, where max_prompt_length and max_length leave "
                f"room for {room:,}. Raise them, or give the stage `overlong: cut`."
            )
        return Renderer(tokenizer, rendering).cut_start(ids, room)


class OwnStatesRollout(_InEnvironment):
    """Single answers, to prompts of which a share come from the policy's own episodes."""

    _FILE = "own_states.json"

    def __init__(self, parts: TrainerParts, env: EnvSpec, rendering: Rendering, settings: OwnStates) -> None:
        super().__init__(parts, env, rendering)
        self._settings = settings
        self._states: list[Row] = []  # in the order of use; one that is used goes to the back
        self._refreshed_at = -settings.refresh_steps

    def _round(
        self, trainer: Policy, rows: list[Row], prompts: list[list[int]], rng: Random
    ) -> tuple[list[Row], list[Trajectory]]:
        step, share = trainer.state.global_step, self._settings.share
        if step - self._refreshed_at >= self._settings.refresh_steps:
            self._states, self._refreshed_at = self._fresh_states(trainer, rng), step
        # Counted over all rounds, so that a share comes out right even with one prompt in a round.
        before = step // self._parts.schedule.round.steps * len(rows)
        for place in range(round((before + len(rows)) * share) - round(before * share)):
            self._states.append(self._states.pop(0))
            rows[place], prompts[place] = self._states[-1], self._encode(self._states[-1]["prompt"])
        trainer.round_metrics["prompts/mean_length"] = fmean(map(len, prompts))
        own = own_share([at for at in range(len(rows)) for _ in range(trainer.num_generations)], self._context)
        rows = [rows[at] for at in own]
        return rows, _groups(trainer, [prompts[at] for at in own], list(map(json.dumps, rows)))

    def _fresh_states(self, trainer: Policy, rng: Random) -> list[Row]:
        [description] = self._simulators.submit("describe", [self._env]).result()
        tasks = rng.sample(description.tasks, len(description.tasks))
        starts = first_states(tasks, training_seeds(self._settings.episodes, rng.getrandbits(64)))
        visits = [
            (step.situation, episode.row_at(self._env, at))
            for episode in self._roll_out(trainer, starts, self._settings)
            for at, step in enumerate(episode.steps)
        ]
        return dealt_evenly(visits, rng)

    def save(self, checkpoint: Path) -> None:
        write_json(checkpoint / self._FILE, {"played_at": self._refreshed_at, "states": self._states})

    def load(self, checkpoint: Path) -> None:
        saved = read_json(checkpoint / self._FILE)
        self._states, self._refreshed_at = saved["states"], saved["played_at"]


class EpisodeRollout(_InEnvironment):
    """A world gives `steps` groups. Each holds one step of each of its episodes, so TRL compares their outcomes."""

    def __init__(self, parts: TrainerParts, env: EnvSpec, rendering: Rendering, settings: WholeEpisodes) -> None:
        super().__init__(parts, env, rendering)
        self._settings = settings

    def _round(
        self, trainer: Policy, rows: list[Row], prompts: list[list[int]], rng: Random
    ) -> tuple[list[Row], list[Trajectory]]:
        size, count = trainer.num_generations, self._settings.steps
        worlds = rows[::count]
        episodes = self._roll_out(trainer, [world["state"] for world in worlds for _ in range(size)], self._settings)
        rows, steps = [], []
        for place, world in enumerate(worlds):
            # One draw from each equal part. A world's episodes share it, so that a group's steps are alike.
            for fraction in [(part + rng.random()) / count for part in range(count)]:
                for episode in episodes[place * size :][:size]:
                    at = int(fraction * len(episode.steps))
                    rows.append(world | episode.row_at(self._env, at) | episode.episode_column)
                    steps.append(episode.steps[at])
        trainer.round_metrics["prompts/mean_length"] = fmean(len(step.completion.prompt_ids) for step in steps)
        return own_share(rows, self._context), [Trajectory(steps=[step]) for step in own_share(steps, self._context)]


def _groups(trainer: Policy, prompts: list[list[int]], rows: list[str]) -> list[Trajectory]:
    """Single answers to prompts that each stand `num_generations` times in a row."""
    on_done = trainer.scorer.expect(rows, trainer.state)
    return answer(lambda _: trainer.sample(prompts, trainer.num_generations, on_done), prompts)


def for_trl(trajectories: list[Trajectory]) -> dict[str, Any]:
    """TRL takes one sequence for each trajectory."""
    segments = [segment for [segment] in (each.segments for each in trajectories)]
    masks = [each.mask for each in segments]
    return {
        "prompt_ids": [each.prompt_ids for each in segments],
        "completion_ids": [each.completion_ids for each in segments],
        "logprobs": None if segments[0].logprobs is None else [each.logprobs for each in segments],
    } | ({} if all(map(all, masks)) else {"env_mask": masks})

"""Group relative policy optimisation, on an environment's states or on prompts from a file."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, model_validator

from raytune_ft.core.errors import did_you_mean
from raytune_ft.core.pools import Pool
from raytune_ft.core.settings import error_at
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.sources import Source
from raytune_ft.envs.settings import ANSWER_TOKENS, EnvData, EnvSpec
from raytune_ft.rewards.settings import BUILT_IN, RewardSpec
from raytune_ft.rl.answers import answer_text
from raytune_ft.rl.diagnostics import RewardDiagnostics
from raytune_ft.rl.settings import OwnStates, WholeEpisodes
from raytune_ft.stage.base import StageContext, StageTask
from raytune_ft.training.stage import (
    Diagnostics,
    SelectionMetric,
    TrainerParts,
    TrainingStage,
    Validator,
    ValidatorParts,
)

if TYPE_CHECKING:
    from datasets import Dataset

    from raytune_ft.data.prepare import Prepared
    from raytune_ft.evaluation.metrics import RowMetrics
    from raytune_ft.training.schedule import Ints, Round, Schedule

_PROMPTS_AT_ONCE = 64


class GrpoStage(TrainingStage):
    env: EnvSpec | None = None
    rewards: dict[str, RewardSpec] = Field(min_length=1)
    own_states: OwnStates | None = None
    whole_episodes: WholeEpisodes | None = None
    keep_best: bool = True
    audit: bool = True  # whether rewards that fail the audit are refused
    may_be_constant: tuple[str, ...] = ()  # rewards that don't stop the stage by being so

    data_kind = "prompts"
    config_name = "GRPOConfig"
    takes_env_rows = True
    lora_learning_rate = 2e-5
    outside_key = TrainingStage.outside_key | {"audit", "may_be_constant"}

    @model_validator(mode="before")
    @classmethod
    def _states_of_its_env(cls, given: Any) -> Any:
        """`env` stands in wherever the rows name no source of their own."""
        if not isinstance(given, dict):
            return given
        if given.get("env") is None:
            data = given.get("data")
            return given | {"env": data["env"]} if isinstance(data, dict) and "env" in data else given
        filled: dict[str, Any] = {"data": {}} | given
        for key in ("data", "validation"):
            if isinstance(filled.get(key), dict) and "path" not in filled[key]:
                filled[key] = {"env": given["env"]} | filled[key]
        return filled

    @model_validator(mode="after")
    def _can_learn(self) -> Self:
        for name, reward in self.rewards.items():
            if reward.needs_env and self.env is None:
                raise error_at(("rewards", name), f"{reward.use} needs the stage's `env`")
        for name in self.may_be_constant:
            if name not in self.rewards:
                raise error_at("may_be_constant", f"there is no reward '{name}'; {did_you_mean(name, self.rewards)}")
        if self.generations < 2:
            raise error_at(("train", "num_generations"), "should be at least 2, since answers are compared")
        if not any(reward.weight for reward in self.rewards.values()):
            raise error_at("rewards", "every weight is 0, so nothing could be learned")
        return self

    @model_validator(mode="after")
    def _can_play(self) -> Self:
        for key in ("own_states", "whole_episodes"):
            if getattr(self, key) and self.env is None:
                raise error_at(key, "needs the stage's `env`, for the policy to play in")
        uses = {reward.use: name for name, reward in self.rewards.items() if reward.weight}
        if not self.whole_episodes:
            for name, reward in self.rewards.items():
                if reward.use == "episode_score":
                    raise error_at(("rewards", name), "episode_score needs the stage's `whole_episodes`")
        elif self.own_states:
            raise error_at("own_states", "can't stand beside whole_episodes, whose states are all the policy's own")
        elif self.validation is not None:
            raise error_at("validation", "scores single answers, which have no outcome; use `eval` with whole_episodes")
        elif "env_return" in uses:
            reason = "compares answers to one state, and whole_episodes' groups hold many; use episode_score"
            raise error_at(("rewards", uses["env_return"]), f"env_return {reason}")
        elif "episode_score" not in uses and uses.keys() <= BUILT_IN.keys():
            raise error_at("rewards", "none of these sees how an episode ends; add one with `use: episode_score`")
        return self

    @property
    def generations(self) -> int:
        return self.train.get("num_generations", 8)

    @property
    def answer_tokens(self) -> int:
        return self.train.get("max_completion_length", 512)

    @property
    def pools(self) -> set[str]:
        return super().pools | {"scorers"} | ({"simulators"} if self.own_states or self.whole_episodes else set())

    @property
    def has_reward_model(self) -> bool:
        return any(reward.use == "reward_model" for reward in self.rewards.values())

    @property
    def has_reference(self) -> bool:
        return bool(self.train.get("beta"))

    def rendering(self, seed: int) -> Rendering:
        return super().rendering(seed).model_copy(update={"answer_tokens": self.answer_tokens})

    def sampled_rows(self, workers: int) -> int:
        return self._sampled_together(workers) // workers

    def identity(self, workers: int) -> dict[str, Any]:
        rewards = {name: reward.fingerprint() for name, reward in self.rewards.items()}
        return super().identity(workers) | {"env": self.env and self.env.fingerprint(), "rewards": rewards}

    def batch_problem(self, workers: int) -> str | None:
        batch, sampled = self.train.rows_per_step(workers), self._sampled_together(workers)
        if sampled % self.generations:
            return f"counts completions, so {sampled} should be a multiple of num_generations ({self.generations})"
        if self.whole_episodes and sampled % (world := self.generations * self.whole_episodes.steps):
            return (
                f"counts steps, so {sampled} should be a multiple of num_generations × whole_episodes.steps ({world})"
            )
        if sampled % batch:
            return f"the {sampled} completions that are sampled together should be a multiple of the batch ({batch})"
        return super().batch_problem(workers)

    def check(self, context: StageContext) -> dict[str, Any]:
        from raytune_ft.rl.checking import check_rewards

        return super().check(context) | {"audit": check_rewards(self, context)}

    def run(self, context: StageContext) -> dict[str, Any]:
        from raytune_ft.rl.checking import require_audit

        if self.has_reward_model and context.rank == 0:  # `check` loads no weights
            require_audit(self, context)
        return super().run(context)

    def for_task(self, task: StageTask) -> Self:
        """Unless told, `eval` cuts off no answer that training would let through."""
        stage = super().for_task(task)
        if self.eval is None or self.eval.max_answer_tokens or task.format == 1:
            return stage
        room = {"max_answer_tokens": max(ANSWER_TOKENS, self.answer_tokens)}
        return stage.model_copy(update={"eval": self.eval.model_copy(update=room)})

    def file_rows(self, sources: Sequence[Source]) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each row's place, and the row as the rewards see it. None is left out for its length."""
        from raytune_ft.data.rows import interpreted, rows_and_faults
        from raytune_ft.data.shapes import prompt_of

        read = partial(prompt_of, template=self.rendering(seed=0).template)
        for source in sources:
            for row, prompt in interpreted(rows_and_faults(source), source, read):
                yield row.where, json.loads(json.dumps(row.values | {"prompt": prompt.content}, default=str))

    @property
    def validation_metrics(self) -> tuple[str, ...]:
        return tuple(f"rewards.{name}" for name in self.rewards)

    def selection_metric(self, metrics: Mapping[str, Any]) -> SelectionMetric | None:
        if self.eval:
            return super().selection_metric(metrics)
        means = [(reward.weight, metrics.get(f"eval.rewards.{name}")) for name, reward in self.rewards.items()]
        weighted = [weight * mean for weight, mean in means if mean is not None]
        return SelectionMetric("reward", sum(weighted)) if weighted else None

    def diagnostics(self, schedule: Schedule) -> Diagnostics:
        return RewardDiagnostics(rounds=schedule.steps // schedule.round.steps)

    def metric_fingerprint(self, metric: str, seed: int) -> Any:
        reward = self.rewards.get(metric.removeprefix("rewards."))
        return [super().metric_fingerprint(metric, seed), self.env, reward and reward.model_dump(exclude={"weight"})]

    def env_rows(self, data: EnvData, context: StageContext, held_out: bool) -> list[dict[str, Any]]:
        return self.env_rows_from(context.simulators, data, context.task.seed, held_out)

    def env_rows_from(self, simulators: Pool, data: EnvData, seed: int, held_out: bool = False) -> list[dict[str, Any]]:
        from raytune_ft.envs.rows import starts, states

        return (starts if self.whole_episodes else states)(simulators, data, seed, held_out)

    def row_tokens(self, rows: Dataset, tokenizer: Any) -> Ints:
        from raytune_ft.training.schedule import list_lengths

        return list_lengths(rows, "prompt_ids")

    def longest_row(self, prepared: Prepared, tokens: Ints) -> int:
        return int(tokens.max()) + self.answer_tokens

    def each_round(self, workers: int) -> Round:
        from raytune_ft.training.schedule import Round

        sampled = self._sampled_together(workers)
        steps = sampled // self.train.rows_per_step(workers) * self.train.get("num_iterations", 1)
        return Round(rows=sampled // self.generations, steps=steps)

    def trl_settings(self, values: dict[str, Any], schedule: Schedule) -> dict[str, Any]:
        return values | {
            "generation_batch_size": schedule.round.rows * self.generations,
            "steps_per_generation": None,
            "shuffle_dataset": False,
            "reward_weights": [reward.weight for reward in self.rewards.values()],
        }

    def step_tokens(self, schedule: Schedule, step: int, logs: dict[str, Any]) -> int:
        if (answer := logs.get("completions/mean_length")) is None:  # a step that reuses earlier answers
            return 0
        if (prompt := logs.get("prompts/mean_length")) is not None:  # they weren't the scheduled ones
            return round((prompt + answer) * schedule.round.rows * self.generations)
        return round((super().step_tokens(schedule, step, logs) + answer * schedule.round.rows) * self.generations)

    def trainer(self, parts: TrainerParts) -> Any:
        from raytune_ft.rl.player import Player
        from raytune_ft.rl.rollouts import EpisodeRollout, OwnStatesRollout, Rollout
        from raytune_ft.rl.scoring import RoundScorer
        from raytune_ft.rl.trainer import PreparedGrpoTrainer

        rollout: Rollout | None = None
        if self.env:
            player = Player(self.env, parts.tokenizer, self.rendering(parts.context.task.seed), parts.context)
            if self.own_states:
                rollout = OwnStatesRollout(player, parts, self.own_states)
            elif self.whole_episodes:
                rollout = EpisodeRollout(player, parts, self.whole_episodes)
        scorer = RoundScorer(parts, self.rewards, self.env, exempt=self.may_be_constant)
        return PreparedGrpoTrainer(parts, list(self.rewards), scorer, rollout)

    def validator(self, parts: ValidatorParts) -> Validator:
        from raytune_ft.models.tokenizers import stop_token_ids
        from raytune_ft.rewards.service import score_groups
        from raytune_ft.speed.sampling.generator import Generator

        tokenizer = parts.tokenizer

        def rewards_of_greedy_answers(model: Any) -> list[RowMetrics]:
            stops = stop_token_ids(model, tokenizer)
            generator = Generator(model, stops, tokenizer.pad_token_id, fast=parts.fast)
            scoring = []
            for some in parts.rows.iter(batch_size=_PROMPTS_AT_ONCE):
                parts.on_batch()
                answers = generator.generate(some["prompt_ids"], self.answer_tokens)
                groups = [
                    (json.loads(row), [answer_text(tokenizer, ids, stops)], [ids])
                    for row, ids in zip(some["row"], answers, strict=True)
                ]
                scoring.append(score_groups(parts.scorers, self.rewards, self.env, groups))
            return [
                {f"rewards.{name}": (score, 1) for name, [score] in group.items() if score is not None}
                for pending in scoring
                for group in pending.result()
            ]

        return rewards_of_greedy_answers

    def _sampled_together(self, workers: int) -> int:
        """TRL counts steps_per_generation in micro-batches. Beside `batch_size` it counts whole batches."""
        if (times := self.train.get("steps_per_generation")) is None:
            return self.train.get("generation_batch_size", self.train.rows_per_step(workers))
        micro_rows = self.train.fixed_micro_rows
        return times * (micro_rows * workers if micro_rows else self.train.rows_per_step(workers))

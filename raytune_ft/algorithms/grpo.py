"""Group relative policy optimisation, on an environment's states or on prompts from a file, with tools or without."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, model_validator

from raytune_ft.algorithms.tool_use import ToolUse
from raytune_ft.core.errors import InputError, did_you_mean
from raytune_ft.core.pools import InProcessPool, Pool
from raytune_ft.core.registry import is_users
from raytune_ft.core.settings import error_at
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.sources import Source
from raytune_ft.envs.settings import ANSWER_TOKENS, EnvData, EnvSpec
from raytune_ft.rewards.settings import RewardSpec
from raytune_ft.rl.diagnostics import RewardDiagnostics
from raytune_ft.rl.settings import OwnStates, WholeEpisodes
from raytune_ft.stage.base import StageContext, StageTask
from raytune_ft.stage.records import StageResult
from raytune_ft.training.stage import Diagnostics, SelectionMetric, TrainerParts, weighted_reward

if TYPE_CHECKING:
    from raytune_ft.rewards.audit import Encode
    from raytune_ft.rewards.base import Row
    from raytune_ft.rl.checking import RewardChecks
    from raytune_ft.tools.service import Description
    from raytune_ft.training.schedule import Round, Schedule

_LORA_RATE_WITH_TOOLS = 1e-4  # a conversation turns on a few of its tokens, so a step moves them little


class GrpoStage(ToolUse):
    env: EnvSpec | None = None
    rewards: dict[str, RewardSpec] = Field(default_factory=dict)
    own_states: OwnStates | None = None
    whole_episodes: WholeEpisodes | None = None
    keep_best: bool = True
    audit: bool = True  # whether rewards that fail the audit are refused
    may_be_constant: tuple[str, ...] = ()  # rewards that don't stop the stage by being so

    data_kind = "prompts"
    config_name = "GRPOConfig"
    takes_env_rows = True
    lora_learning_rate = 2e-5
    outside_key = ToolUse.outside_key | {"audit", "may_be_constant"}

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
            if (other := self.eval_rewards.get(name)) and other.model_copy(update={"weight": reward.weight}) != reward:
                raise error_at(("eval", "rewards", name), "the stage trains on another reward of this name; rename one")
        for name in self.may_be_constant:
            if name not in self.rewards:
                raise error_at("may_be_constant", f"there is no reward '{name}'; {did_you_mean(name, self.rewards)}")
        if self.tools and self.eval and self.eval.max_answer_tokens:
            raise error_at(("eval", "max_answer_tokens"), "with tools, train.max_completion_length is the one limit")
        if self.train.get("max_tool_calling_iterations", 1) < 1:
            raise error_at(("train", "max_tool_calling_iterations"), "should be at least 1, or no tool could be called")
        if self.generations < 2:
            raise error_at(("train", "num_generations"), "should be at least 2, since answers are compared")
        if not self.rewards and not self.tools:
            raise error_at("rewards", "is required: name at least one, as in `rewards: {correct: exact_answer}`")
        if self.rewards and not any(reward.weight for reward in self.rewards.values()):
            raise error_at("rewards", "every weight is 0, so nothing could be learned")
        return self

    @model_validator(mode="after")
    def _can_roll_out(self) -> Self:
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
        elif "episode_score" not in uses and not any(map(is_users, uses)):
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

    def _described(self, description: Description) -> Self:
        """As in TRL, a class's `get_reward` counts with weight 1 under the class's name, unless `rewards` lists it."""
        rewards, own = self.rewards, description.reward_name
        listed = [name for name, reward in rewards.items() if reward.use == "tool_reward"]
        if own is None and (listed or not rewards):
            cause = f"rewards.{listed[0]} is tool_reward" if listed else "the stage has no `rewards`"
            raise InputError(f"{cause}, and no class among its `tools` has a get_reward method")
        if own and not listed:
            if own in rewards:
                raise InputError(f"rewards.{own} has the name under which that class's get_reward counts; rename it")
            rewards = rewards | {own: RewardSpec(use="tool_reward")}
        return super()._described(description).model_copy(update={"rewards": rewards})

    def _check(self, context: StageContext) -> dict[str, Any]:
        from raytune_ft.models.tokenizers import load_tokenizer

        shown, checks = super()._check(context), self._checks_in(context)
        with redirect_stdout(sys.stderr):  # a user's reward may print
            agent = self.agent(load_tokenizer(context.task.source), context) if self.tools else None
            for given in (self.data, self.validation):
                checks.check_rows(self._rows_to_check(given, context), self.own_states is not None, agent)
            if self.has_reward_model and self.audit:
                return shown | {"audit": "when the stage starts, since it needs the reward model's weights"}
            return shown | {"audit": self._require_audit(checks, context)}

    def _run(self, context: StageContext) -> StageResult:
        if self.has_reward_model and context.rank == 0:  # `check` loads no weights
            self._require_audit(self._checks_in(context), context)
        return super()._run(context)

    def reward_checks(self, scorers: Pool, encode: Encode) -> RewardChecks:
        from raytune_ft.rl.checking import RewardChecks

        tools = bool(self.tools)
        return RewardChecks(self.rewards, self.env, self.generations, self.whole_episodes, scorers, encode, tools)

    def training_rows(self, seed: int) -> Iterator[Row]:
        """As the rewards see them."""
        from raytune_ft.envs.service import Simulators

        if isinstance(self.data, EnvData):
            yield from self._env_rows(InProcessPool(Simulators), self.data, seed)
        else:
            yield from (row for _, row in self._file_rows(self.data))

    def _checks_in(self, context: StageContext) -> RewardChecks:
        from raytune_ft.models.tokenizers import load_tokenizer
        from raytune_ft.rl.checking import encoder_of

        return self.reward_checks(context.scorers, encoder_of(load_tokenizer(context.task.source)))

    def _require_audit(self, checks: RewardChecks, context: StageContext) -> str:
        if not self.audit:
            return "off"
        if context.task.folder.last_step():
            return "not repeated for a stage that has begun"
        return checks.require_audit(self.training_rows(context.task.seed))

    def _rows_to_check(self, given: object, context: StageContext) -> Iterator[tuple[str, Row]]:
        """All of a file's, since any may lack a column. An environment's are all alike."""
        if isinstance(given, EnvData):
            yield "", self.env_rows(given.model_copy(update={"episodes": 1}), context, held_out=False)[0]
        elif isinstance(given, Sequence):
            yield from self._file_rows(given)

    def for_task(self, task: StageTask) -> Self:
        """Unless told, `eval` cuts off no answer that training would let through."""
        stage = super().for_task(task)
        if self.eval is None or self.eval.env is None or self.eval.max_answer_tokens or task.format == 1:
            return stage
        room = {"max_answer_tokens": max(ANSWER_TOKENS, self.answer_tokens)}
        return stage.model_copy(update={"eval": self.eval.model_copy(update=room)})

    def _file_rows(self, sources: Sequence[Source]) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each row's place, and the row as the rewards see it. None is left out for its length."""
        from raytune_ft.data.rows import interpreted, rows_and_faults
        from raytune_ft.data.shapes import prompt_of

        read = partial(prompt_of, template=self.rendering(seed=0).template)
        for source in sources:
            for row, prompt in interpreted(rows_and_faults(source), source, read):
                yield row.where, json.loads(json.dumps(row.values | {"prompt": prompt.content}, default=str))

    @property
    def validation_metrics(self) -> tuple[str, ...]:
        return ()

    @property
    def held_out_rewards(self) -> dict[str, RewardSpec]:
        return self.rewards | self.eval_rewards

    @property
    def reward_env(self) -> EnvSpec | None:
        return self.env or super().reward_env

    @property
    def answer_limit(self) -> int:
        """Beside an environment, `eval.max_answer_tokens` is for its episodes."""
        return (None if self.episode_eval else super().answer_limit) or self.answer_tokens

    def selection_metric(self, metrics: Mapping[str, Any]) -> SelectionMetric | None:
        if self.episode_eval or any(reward.weight for reward in self.eval_rewards.values()):
            return super().selection_metric(metrics)
        return weighted_reward(self.rewards, metrics)

    def diagnostics(self, schedule: Schedule) -> Diagnostics:
        return RewardDiagnostics(rounds=schedule.steps // schedule.round.steps)

    def env_rows(self, data: EnvData, context: StageContext, held_out: bool) -> list[dict[str, Any]]:
        return self._env_rows(context.simulators, data, context.task.seed, held_out)

    def _env_rows(self, simulators: Pool, data: EnvData, seed: int, held_out: bool = False) -> list[dict[str, Any]]:
        from raytune_ft.envs.rows import starts, states

        return (starts if self.whole_episodes else states)(simulators, data, seed, held_out)

    def each_round(self, workers: int) -> Round:
        from raytune_ft.training.schedule import Round

        sampled = self._sampled_together(workers)
        steps = sampled // self.train.rows_per_step(workers) * self.train.get("num_iterations", 1)
        return Round(rows=sampled // self.generations, steps=steps, answers=self.generations)

    def trl_settings(self, values: dict[str, Any], schedule: Schedule) -> dict[str, Any]:
        if self.tools and self.lora:
            values = values | {"learning_rate": self.train.get("learning_rate", _LORA_RATE_WITH_TOOLS)}
        return values | {
            "generation_batch_size": schedule.round.rows * self.generations,
            "steps_per_generation": None,
            "shuffle_dataset": False,
            "reward_weights": [reward.weight for reward in self.rewards.values()],
        }

    def trainer(self, parts: TrainerParts) -> Any:
        from raytune_ft.rl.rollout_funcs import EpisodeRollout, OwnStatesRollout, RolloutFunc
        from raytune_ft.rl.scoring import RoundScorer
        from raytune_ft.rl.tool_rollouts import ToolRollout
        from raytune_ft.rl.trainer import PreparedGrpoTrainer

        rollouts, rendering = RolloutFunc(), self.rendering(parts.context.task.seed)
        if agent := self.agent(parts.tokenizer, parts.context):
            rollouts = ToolRollout(parts, agent)
        elif self.env and self.own_states:
            rollouts = OwnStatesRollout(parts, self.env, rendering, self.own_states)
        elif self.env and self.whole_episodes:
            rollouts = EpisodeRollout(parts, self.env, rendering, self.whole_episodes)
        return PreparedGrpoTrainer(parts, RoundScorer(parts, self.rewards, self.env, self.may_be_constant), rollouts)

    def _sampled_together(self, workers: int) -> int:
        """TRL counts steps_per_generation in micro-batches. Beside `batch_size` it counts whole batches."""
        if (times := self.train.get("steps_per_generation")) is None:
            return self.train.get("generation_batch_size", self.train.rows_per_step(workers))
        micro_rows = self.train.fixed_micro_rows
        return times * (micro_rows * workers if micro_rows else self.train.rows_per_step(workers))

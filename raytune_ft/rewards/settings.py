"""A reward in a job file."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, ClassVar, Self

from pydantic import model_validator

from raytune_ft.core.errors import InputError
from raytune_ft.core.registry import Registry
from raytune_ft.core.settings import error_at
from raytune_ft.envs.options import Choice
from raytune_ft.rewards.base import Reward, Row
from raytune_ft.rewards.code_runs import CodeRuns
from raytune_ft.rewards.env_return import ActionFormat, EnvReturn, EpisodeScore
from raytune_ft.rewards.exact_answer import ExactAnswer
from raytune_ft.rewards.json_fields import JsonFields
from raytune_ft.rewards.json_schema import JsonSchema
from raytune_ft.rewards.judge import Judge
from raytune_ft.rewards.label import Label, distinct
from raytune_ft.rewards.length import Length
from raytune_ft.rewards.regex_match import RegexMatch
from raytune_ft.rewards.reward_model import RewardModel
from raytune_ft.rewards.text_overlap import Chrf, Rouge, TokenF1
from raytune_ft.rewards.tool_reward import ToolReward

BUILT_IN: dict[str, type[Reward]] = {
    "action_format": ActionFormat,
    "env_return": EnvReturn,
    "episode_score": EpisodeScore,
    "code_runs": CodeRuns,
    "exact_answer": ExactAnswer,
    "label": Label,
    "token_f1": TokenF1,
    "rouge": Rouge,
    "chrf": Chrf,
    "json_fields": JsonFields,
    "json_schema": JsonSchema,
    "judge": Judge,
    "length": Length,
    "regex": RegexMatch,
    "reward_model": RewardModel,
    "tool_reward": ToolReward,
}
REWARDS = Registry("rewards", BUILT_IN)


class RewardSpec(Choice):
    registry: ClassVar[Registry] = REWARDS

    weight: float = 1.0

    @staticmethod
    def options_class(thing: Any) -> type[Reward] | None:
        return thing if isinstance(thing, type) and issubclass(thing, Reward) else None

    @model_validator(mode="after")
    def _favours_valid_actions(self) -> Self:
        if self.weight < 0 and self.use in ("action_format", "env_return"):
            raise error_at("weight", f"a negative weight on {self.use} would rank invalid actions above valid ones")
        return self

    @property
    def needs_env(self) -> bool:
        return bool((reward := self.options_class(self.registered)) and reward.needs_env)

    def built_in(self) -> Reward | None:
        """The `Reward` behind a registered name, ours or a third party's. None for a function with TRL's signature."""
        reward = self.options_class(self.registered)
        return reward.model_validate(self.options) if reward else None

    def load(self) -> Any:
        if self.options_class(thing := super().load()) and self.registered is None:
            raise InputError(f"{self.use} is a Reward class, which needs an entry point; from a file, name a function")
        return thing

    def fingerprint(self) -> str:
        reward = self.options_class(self.registered)
        return self._digest(revision=reward.revision) if reward else self._digest()


def for_rows(rewards: Mapping[str, RewardSpec], rows: Iterable[Row]) -> dict[str, RewardSpec]:
    """Gives each `label` reward that lists no labels those of the rows. Call it on all rows, before sharding them."""
    unlisted = {name: spec.checked for name, spec in rewards.items() if spec.use == "label" and not spec.checked.labels}
    written: dict[str, set[str]] = {name: set() for name in unlisted}
    for row in rows if unlisted else ():
        for name, reward in unlisted.items():
            with suppress(InputError):  # the check of each row says so, with its line
                written[name].add(reward.written_label(row))
    labels = {name: {"labels": list(distinct(sorted(found)))} for name, found in written.items()}
    return {name: spec.model_copy(update=labels.get(name)) for name, spec in rewards.items()}

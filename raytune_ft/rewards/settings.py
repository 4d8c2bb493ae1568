"""A reward in a job file."""

from typing import Any, Self

from pydantic import ValidationInfo, model_validator

from raytune_ft.core.settings import error_at
from raytune_ft.envs.options import Choice
from raytune_ft.rewards.action_format import ActionFormat
from raytune_ft.rewards.base import Reward
from raytune_ft.rewards.code_quality import CodeQuality
from raytune_ft.rewards.code_runs import CodeRuns
from raytune_ft.rewards.env_return import EnvReturn
from raytune_ft.rewards.episode_score import EpisodeScore
from raytune_ft.rewards.exact_answer import ExactAnswer
from raytune_ft.rewards.incident_fit import IncidentFit
from raytune_ft.rewards.json_schema import JsonSchema
from raytune_ft.rewards.length import Length
from raytune_ft.rewards.regex_match import RegexMatch
from raytune_ft.rewards.reward_model import RewardModel

BUILT_IN: dict[str, type[Reward]] = {
    "action_format": ActionFormat,
    "env_return": EnvReturn,
    "episode_score": EpisodeScore,
    "code_quality": CodeQuality,
    "incident_fit": IncidentFit,
    "code_runs": CodeRuns,
    "exact_answer": ExactAnswer,
    "json_schema": JsonSchema,
    "length": Length,
    "regex": RegexMatch,
    "reward_model": RewardModel,
}


class RewardSpec(Choice):
    weight: float = 1.0

    @model_validator(mode="before")
    @classmethod
    def _with_options(cls, given: Any, info: ValidationInfo) -> Any:
        return cls._complete(given, BUILT_IN, info)

    @model_validator(mode="after")
    def _favours_valid_actions(self) -> Self:
        if self.weight < 0 and self.use in ("action_format", "env_return"):
            raise error_at("weight", f"a negative weight on {self.use} would rank invalid actions above valid ones")
        return self

    @property
    def needs_env(self) -> bool:
        return self.use in BUILT_IN and BUILT_IN[self.use].needs_env

    def built_in(self) -> Reward | None:
        return BUILT_IN[self.use].model_validate(self.options) if self.use in BUILT_IN else None

    def fingerprint(self) -> str:
        if (reward := self.built_in()) is None:
            return self._digest(None, set())
        return self._digest(type(reward), reward.only_how_it_runs, revision=reward.revision, **reward.by_content())

"""A stage's `eval:` and `early_stopping:` settings."""

from typing import Any, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
    model_validator,
)

from raytune_ft.core.digests import digest_of
from raytune_ft.core.errors import InputError
from raytune_ft.core.settings import Settings, error_at
from raytune_ft.data import sources
from raytune_ft.data.sources import Sources
from raytune_ft.envs.settings import EnvEval, EnvSpec
from raytune_ft.rewards.settings import RewardSpec

ROW_ANSWER_TOKENS = 256  # the longest answer to a row, where nothing sets another limit
_OF_ROWS: dict[str, Any] = {"rewards": {}, "retain": None}


class StageEval(EnvEval):
    """Any of: episodes in an environment, rewards for answers to the validation rows, and the loss on retained rows."""

    env: EnvSpec | None = None  # type: ignore[assignment]
    rewards: dict[str, RewardSpec] = Field(default_factory=dict)
    retain: Sources | None = None

    @model_validator(mode="after")
    def _driver_exists(self) -> Self:
        return super()._driver_exists() if self.env else self  # type: ignore[operator]

    @model_validator(mode="after")
    def _each_setting_acts(self) -> Self:
        if not (self.env or self.rewards or self.retain):
            raise ValueError("give it `rewards`, `retain` or `env`, as in `eval: {rewards: {correct: exact_answer}}`")
        for name in self.model_dump(exclude_defaults=True, exclude=set(_OF_ROWS)) if self.env is None else ():
            if name != "max_answer_tokens":
                raise error_at(name, "is for episodes, so it needs `env`")
            if not self.rewards:
                raise error_at(name, "is for generated answers, so it needs `rewards` or `env`")
        return self

    @model_serializer(mode="wrap")
    def _only_what_is_in_use(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        unused = [name for name in _OF_ROWS if not getattr(self, name)]
        return {name: value for name, value in dump(self).items() if name not in unused}

    @property
    def of_episodes(self) -> EnvEval | None:
        if self.env is None:
            return None
        return EnvEval.model_construct(**{name: getattr(self, name) for name in EnvEval.model_fields})

    def fingerprint(self) -> str:
        episodes = self.of_episodes and self.of_episodes.fingerprint()
        if episodes and not (self.rewards or self.retain):
            return episodes
        rewards = {name: reward.fingerprint() for name, reward in self.rewards.items()}
        return digest_of([episodes, rewards, self.max_answer_tokens, self.retain and sources.fingerprint(self.retain)])


def stored_rewards(settings: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """From a stage's settings in origin.json: the rewards that scored its validation rows, and their environment."""
    evaluated, validation = settings.get("eval") or {}, settings.get("validation")
    rewards = settings.get("rewards", {}) | evaluated.get("rewards", {})
    return rewards, settings.get("env") or (validation if isinstance(validation, dict) else evaluated).get("env")


def parsed_rewards(rewards: dict[str, Any], env: Any) -> tuple[dict[str, RewardSpec], EnvSpec | None]:
    try:
        specs = {name: RewardSpec.model_validate(reward) for name, reward in rewards.items()}
        return specs, EnvSpec.model_validate(env) if env else None
    except ValidationError as error:
        raise InputError(f"a reward of the model's training can't be loaded: {error.errors()[0]['msg']}") from None


class EarlyStopping(Settings):
    patience: PositiveInt  # evaluations in a row that don't beat the best so far
    min_delta: NonNegativeFloat = 0.0  # by how much one has to beat it

    @model_validator(mode="before")
    @classmethod
    def _from_patience(cls, given: Any) -> Any:
        if isinstance(given, bool):
            raise ValueError("give the number of evaluations without improvement to wait for, such as 3")
        return {"patience": given} if isinstance(given, int) else given

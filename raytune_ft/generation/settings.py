"""The settings of a `generate` stage, and the key that is made from them."""

from __future__ import annotations

from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    model_validator,
)

from raytune_ft.core.secrets import without_secrets
from raytune_ft.core.settings import error_at
from raytune_ft.data import sources
from raytune_ft.data.sources import Sources
from raytune_ft.models import identity
from raytune_ft.rewards.settings import RewardSpec
from raytune_ft.stage.base import Stage, StageTask
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.stage.references import with_outputs
from raytune_ft.tools.settings import Tools

_OF_A_SERVER = ("api_key", "concurrency", "timeout")


class GenerateSettings(Stage):
    data: Sources
    model: ModelSpec | str | None = None  # the policy so far if left out; with `url`, the server's name for it
    url: str | None = None
    api_key: str | None = Field(None, repr=False)
    concurrency: PositiveInt = 8
    timeout: PositiveFloat = 600
    answers: PositiveInt = 1
    temperature: NonNegativeFloat = 1.0
    top_p: float = Field(1.0, gt=0, le=1)
    max_completion_length: PositiveInt = 512
    tools: Tools = ()
    max_tool_calling_iterations: NonNegativeInt | None = None
    rewards: dict[str, RewardSpec] = Field(default_factory=dict)
    keep: Literal["best", "all"] | None = None  # the best where there are rewards to tell
    min_reward: float | None = None

    @model_validator(mode="before")
    @classmethod
    def _a_model_or_a_servers_name(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, dict):
            return given
        if given.get("url") and not isinstance(given.get("model"), str):
            raise error_at("url", "needs `model`, the name by which that server knows it")
        if given.get("url") or not isinstance(given.get("model"), str):
            return given
        return given | {"model": {"path": given["model"]}}

    @model_validator(mode="after")
    def _every_setting_acts(self) -> Self:
        needs = {
            **dict.fromkeys(_OF_A_SERVER, (self.url, "a server's `url`")),
            "max_tool_calling_iterations": (self.tools, "`tools`"),
            "min_reward": (self.rewards, "`rewards`"),
            "keep": (self.rewards or self.keep == "all" or self.answers == 1, "`rewards`, to tell which is the best"),
            "answers": (self.temperature, "a `temperature` above 0, or all would be the same"),
        }
        for key, (is_there, what) in needs.items():
            if not is_there and getattr(self, key) != type(self).model_fields[key].default:
                raise error_at(key, f"needs {what}")
        for name, reward in self.rewards.items():
            if reward.needs_env:
                raise error_at(("rewards", name), f"{reward.use} needs an environment, which only grpo stages have")
        if self.rewards and not any(reward.weight for reward in self.rewards.values()):
            raise error_at("rewards", "every weight is 0, so they could choose nothing")
        return self

    @property
    def distributed(self) -> bool:  # type: ignore[override]
        return self.url is None

    @property
    def pools(self) -> set[str]:
        return {pool for pool, used in (("scorers", self.rewards), ("tools", self.tools)) if used}

    def why_no_rows_for(self, stage: Stage) -> str | None:
        """Asked when a later stage names this one as its data."""
        kind = getattr(stage, "data_kind", None)
        if kind not in ("sft", "preference", "feedback"):
            return f"makes answers, which a {stage.kind} stage doesn't train on; give that the prompts' own file"
        if kind != "sft" and self.tools:
            return "makes conversations with tools, which only an sft stage trains on"
        if kind != "sft" and not self.rewards:
            return "has no `rewards`, so it can't tell good answers from bad ones"
        return "needs `answers` of 2 or more to make pairs" if kind == "preference" and self.answers < 2 else None

    def passes(self, reward: float) -> bool:
        """A wrong answer usually scores 0. A reward model's scores have no such zero."""
        if self.min_reward is not None:
            return reward >= self.min_reward
        return reward > 0 or any(one.use == "reward_model" and one.weight for one in self.rewards.values())

    def for_task(self, task: StageTask) -> Self:
        return with_outputs(self, task, "sft")

    def data_fingerprints(self) -> tuple[str | None, ...]:
        return (sources.fingerprint(self.data),)

    def identity(self, workers: int) -> dict[str, Any]:
        plain = {key: value for key, value in super().identity(workers).items() if key not in _OF_A_SERVER}
        rewards = {name: reward.fingerprint() for name, reward in self.rewards.items()}
        return plain | self.sampling_identity() | {"data": sources.fingerprint(self.data), "rewards": rewards}

    def sampling_identity(self) -> dict[str, Any]:
        """All that decides an answer, but for its prompt, the seed and the stage's starting model."""
        model = identity.fingerprint(identity.pin(self.model)) if isinstance(self.model, ModelSpec) else self.model
        plain = self.model_dump(include={"url", "temperature", "top_p", "max_completion_length"})
        tools = [each.fingerprint() for each in self.tools]
        return without_secrets(plain) | {"model": model, "tools": tools, "rounds": self.max_tool_calling_iterations}

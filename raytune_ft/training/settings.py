"""The settings that every training stage has, and the key that is made from them."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, TypeAdapter, ValidationInfo, field_validator, model_validator

from raytune_ft.core.settings import error_at
from raytune_ft.data import sources
from raytune_ft.data.rendering_settings import Overlong, Reasoning, Rendering
from raytune_ft.data.sources import Sources
from raytune_ft.envs.settings import EnvData, EnvEval, EnvSpec
from raytune_ft.evaluation.settings import EarlyStopping, StageEval
from raytune_ft.rewards.settings import RewardSpec
from raytune_ft.stage.base import Stage, StageTask
from raytune_ft.stage.model_settings import Lora
from raytune_ft.training.format_1 import with_format_1_defaults
from raytune_ft.training.options import TrainOptions, checked_options

_SOURCES: TypeAdapter[Any] = TypeAdapter(Sources)
_FRACTION: TypeAdapter[float] = TypeAdapter(Annotated[float, Field(gt=0, lt=1)])


class TrainingSettings(Stage):
    data: Sources | EnvData
    validation: Sources | EnvData | float | None = None
    eval: StageEval | None = None
    train: TrainOptions = TrainOptions()
    lora: Lora | None = None  # the job's, unless the stage sets its own
    freeze_embeddings: bool = False
    save_minutes: PositiveFloat = 15
    keep_best: bool = False
    early_stopping: EarlyStopping | None = None
    chat: Literal["auto"] | bool = "auto"
    template_options: dict[str, Any] = Field(default_factory=dict)
    reasoning: Reasoning = "auto"
    keep_tokens: tuple[str, ...] = ()
    template: str | None = None
    overlong: Overlong = "auto"

    trains = True
    config_name: ClassVar[str] = "TrainingArguments"  # or TRL's config class, whose names `train:` takes
    takes_env_rows: ClassVar[bool] = False
    generates: ClassVar[bool] = True  # whether its model writes answers
    outside_key: ClassVar[set[str]] = {"save_minutes"}

    @field_validator("train", mode="before")
    @classmethod
    def _trl_names(cls, given: Any) -> Any:
        return checked_options(given, cls.config_name, cls.model_fields) if isinstance(given, dict) else given

    @field_validator("data", "validation", mode="before")
    @classmethod
    def _one_form(cls, given: Any, info: ValidationInfo) -> Any:
        """Chosen here, since a union would report the errors of all its forms."""
        if given is None or isinstance(given, EnvData):
            return given
        if isinstance(given, dict) and "env" in given:
            if not cls.takes_env_rows:
                raise ValueError("only sft and grpo stages take their rows from an environment")
            return EnvData.model_validate(given, context=info.context)
        if isinstance(given, int | float) and info.field_name == "validation":
            return _FRACTION.validate_python(given)
        return _SOURCES.validate_python(given, context=info.context)

    @model_validator(mode="after")
    def _renders(self) -> Self:
        self.rendering(seed=0)
        return self

    @model_validator(mode="after")
    def _can_be_scored(self) -> Self:
        if self.eval and not self.generates:
            raise error_at("eval", f"a {self.kind} stage's model writes no answers; `validation` scores it")
        for name, reward in self.eval_rewards.items():
            if self.validation is None:
                raise error_at(("eval", "rewards"), "these score answers to held-out rows; add `validation: 0.1`")
            if reward.needs_env and self.reward_env is None:
                raise error_at(("eval", "rewards", name), f"{reward.use} needs an environment")
        if self.early_stopping and self.validation is None and self.episode_eval is None:
            raise error_at("early_stopping", "nothing is held out to go by; give the stage `validation: 0.1`")
        if self.early_stopping and self.train.get("eval_strategy") == "no":
            raise error_at("early_stopping", "it needs evaluations, which `eval_strategy: no` turns off")
        return self

    @property
    def episode_eval(self) -> EnvEval | None:
        return self.eval and self.eval.of_episodes

    @property
    def eval_rewards(self) -> dict[str, RewardSpec]:
        return self.eval.rewards if self.eval else {}

    @property
    def held_out_rewards(self) -> dict[str, RewardSpec]:
        """All that score the greedy answers to the validation rows."""
        return self.eval_rewards

    @property
    def reward_env(self) -> EnvSpec | None:
        """The environment that those rewards are given."""
        if isinstance(self.validation, EnvData):
            return self.validation.env
        return self.eval.env if self.eval else None

    @property
    def answer_limit(self) -> int | None:
        """The most tokens in an answer to a validation row, where the settings decide that."""
        return self.eval.max_answer_tokens if self.eval else None

    @property
    def pools(self) -> set[str]:
        uses_env = self.episode_eval or isinstance(self.data, EnvData) or isinstance(self.validation, EnvData)
        return ({"simulators"} if uses_env else set()) | ({"scorers"} if self.eval_rewards else set())

    def identity(self, workers: int) -> dict[str, Any]:
        outside = self.outside_key | {"keep_best"}
        plain = {key: value for key, value in super().identity(workers).items() if key not in outside}
        by_content = {key: content_of(getattr(self, key)) for key in ("data", "validation", "eval") if key in plain}
        if self.early_stopping:  # then the steps at which it evaluates decide where it ends
            plain["evaluations"] = [self.train.get(name) for name in ("eval_strategy", "eval_steps", "eval_delay")]
        return plain | by_content | {"train": self.train.identity(workers, self.config_name)}

    def data_fingerprints(self) -> tuple[str | None, ...]:
        return tuple(content_of(one) if isinstance(one, tuple) else None for one in (self.data, self.validation))

    def for_task(self, task: StageTask) -> Self:
        return with_format_1_defaults(self, task.seed) if task.format == 1 else self

    def batch_problem(self, workers: int) -> str | None:
        if (rows := self.train.rows_per_step(workers)) % workers:
            return f"{rows} rows can't be shared equally between {workers} workers"
        return None

    def rendering(self, seed: int) -> Rendering:
        return Rendering(
            seed=seed,
            reasoning=self.reasoning,
            keep_tokens=self.keep_tokens,
            **self.train.model_dump(include={"max_length", "max_prompt_length"}),
            **self.model_dump(include={"chat", "template_options", "template", "overlong"}, exclude_none=True),
        )


def content_of(given: Any) -> Any:
    """`data`, `validation` or `eval` as a key holds it: files by their content."""
    if isinstance(given, EnvData | EnvEval):
        return given.fingerprint()
    return sources.fingerprint(given) if isinstance(given, tuple) else given

"""The settings that all training stages have, and what each kind adds to the shared loop."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, TypeAdapter, ValidationInfo, field_validator, model_validator

from raytune_ft.core.pools import Pool
from raytune_ft.data import sources
from raytune_ft.data.rendering_settings import Overlong, Reasoning, Rendering
from raytune_ft.data.sources import Sources
from raytune_ft.envs.settings import EnvData, EnvEval
from raytune_ft.models.identity import context_length
from raytune_ft.stage.base import Stage, StageContext, StageTask
from raytune_ft.stage.model_settings import Lora
from raytune_ft.training.format_1 import with_format_1_defaults
from raytune_ft.training.options import TrainOptions, checked_options

if TYPE_CHECKING:
    from datasets import Dataset

    from raytune_ft.data.prepare import Kind, Prepared
    from raytune_ft.evaluation.metrics import RowMetrics
    from raytune_ft.training.schedule import Ints, Round, Schedule

Validator = Callable[[Any], "list[RowMetrics]"]
_SOURCES: TypeAdapter[Any] = TypeAdapter(Sources)
_FRACTION: TypeAdapter[float] = TypeAdapter(Annotated[float, Field(gt=0, lt=1)])


@dataclass(frozen=True)
class TrainerParts:
    model: Any  # as the stage starts: a checkpoint is loaded later
    tokenizer: Any
    arguments: Any
    prepared: Prepared
    schedule: Schedule
    context: StageContext

    def scheduled_rows(self) -> Dataset:
        """Every row that training will see, in order. The Trainer takes them as a single epoch."""
        return self.prepared.train.select(self.schedule.rows, keep_in_memory=True)


@dataclass(frozen=True)
class ValidatorParts:
    rows: Dataset
    tokenizer: Any
    starting_model: Callable[[], Any]  # valid only while the validator is being made
    scorers: Pool
    seed: int
    fast: bool
    micro_tokens: int
    on_batch: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class SelectionMetric:
    """The one held-out metric by which a stage's models are compared."""

    metric: str
    value: float
    higher_is_better: bool = True

    def beats(self, other: SelectionMetric) -> bool:
        return self.value > other.value if self.higher_is_better else self.value < other.value


class Diagnostics:
    """Is shown each step's metrics and each evaluation, in order. This one finds nothing wrong."""

    @property
    def warnings(self) -> list[str]:
        return []

    def see_step(self, step: int, logs: Mapping[str, Any]) -> None: ...

    def see_evaluation(self, step: int, selection_metric: SelectionMetric) -> None: ...


class TrainingStage(Stage):
    data: Sources | EnvData
    validation: Sources | EnvData | float | None = None
    eval: EnvEval | None = None
    train: TrainOptions = TrainOptions()
    lora: Lora | None = None  # the job's, unless the stage sets its own
    freeze_embeddings: bool = False
    save_minutes: PositiveFloat = 15
    keep_best: bool = False
    chat: Literal["auto"] | bool = "auto"
    template_options: dict[str, Any] = Field(default_factory=dict)
    reasoning: Reasoning = "auto"
    keep_tokens: tuple[str, ...] = ()
    template: str | None = None
    overlong: Overlong = "auto"

    trains = True
    data_kind: ClassVar[Kind]
    config_name: ClassVar[str]  # TRL's config class, whose names `train:` takes
    takes_env_rows: ClassVar[bool] = False
    default_epochs: ClassVar[int] = 3
    lora_learning_rate: ClassVar[float] = 2e-4  # TRL's defaults are for full fine-tuning, and teach an adapter little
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
    def _renders(self) -> TrainingStage:
        self.rendering(seed=0)
        return self

    @property
    def pools(self) -> set[str]:
        uses_env = self.eval or isinstance(self.data, EnvData) or isinstance(self.validation, EnvData)
        return {"simulators"} if uses_env else set()

    def identity(self, workers: int) -> dict[str, Any]:
        outside = self.outside_key | {"keep_best"}
        plain = {key: value for key, value in super().identity(workers).items() if key not in outside}
        by_content = {key: _content(getattr(self, key)) for key in ("data", "validation", "eval") if key in plain}
        return plain | by_content | {"train": self.train.identity(workers, self.config_name)}

    def data_fingerprints(self) -> tuple[str | None, ...]:
        return tuple(_content(one) if isinstance(one, tuple) else None for one in (self.data, self.validation))

    def for_task(self, task: StageTask) -> Self:
        return with_format_1_defaults(self, task.seed) if task.format == 1 else self

    def batch_problem(self, workers: int) -> str | None:
        if (rows := self.train.rows_per_step(workers)) % workers:
            return f"{rows} rows can't be shared equally between {workers} workers"
        return None

    def check(self, context: StageContext) -> dict[str, Any]:
        from raytune_ft.training.checking import check_training

        return check_training(self, context)

    def run(self, context: StageContext) -> dict[str, Any]:
        from raytune_ft.training.fitting import fit

        return fit(self, context)

    def rendering(self, seed: int) -> Rendering:
        return Rendering(
            seed=seed,
            reasoning=self.reasoning,
            keep_tokens=self.keep_tokens,
            **self.train.model_dump(include={"max_length", "max_prompt_length"}),
            **self.model_dump(include={"chat", "template_options", "template", "overlong"}, exclude_none=True),
        )

    def prepare(self, tokenizer: Any, context: StageContext) -> Prepared:
        from raytune_ft.data.chat import Renderer
        from raytune_ft.data.prepare import prepare
        from raytune_ft.data.split import Split

        def rows(given: Any, held_out: bool) -> Any:
            return self.env_rows(given, context, held_out) if isinstance(given, EnvData) else given

        task = context.task
        rendering = self.rendering(task.seed).model_copy(update={"context_length": context_length(task.source)})
        Renderer(tokenizer, rendering).check_settings()
        if task.format == 1:
            split = Split("format 1")
        elif isinstance(self.validation, EnvData):  # its episodes are other ones, though a prompt may recur
            split = Split("none")
        else:
            split = Split("prompt", task.trained_prompts())
        data, validation = rows(self.data, False), rows(self.validation, True)
        return prepare(self.data_kind, data, tokenizer, rendering, validation, split, task.data_fingerprints)

    # What follows is for each kind of stage to fill in or change.

    @abstractmethod
    def trainer(self, parts: TrainerParts) -> Any:
        """A Trainer over `parts.scheduled_rows()`."""

    @abstractmethod
    def validator(self, parts: ValidatorParts) -> Validator:
        """A function from a model to the held-out metrics of each of `parts.rows`."""

    @property
    def has_reference(self) -> bool:
        """Whether the starting model stays in memory beside the one that is trained."""
        return False

    def sampled_rows(self, workers: int) -> int:
        """The answers that one worker samples at once."""
        return 0

    @property
    def validation_metrics(self) -> tuple[str, ...]:
        """The names that `validator` gives."""
        return ("loss",)

    def selection_metric(self, metrics: Mapping[str, Any]) -> SelectionMetric | None:
        """None where an evaluation lacks the metric, as one that drives no episodes does."""
        metric = "score" if self.eval else "loss"
        value = metrics.get(f"eval.{metric}")
        return None if value is None else SelectionMetric(metric, value, higher_is_better=metric == "score")

    def diagnostics(self, schedule: Schedule) -> Diagnostics:
        return Diagnostics()

    def metric_fingerprint(self, metric: str, seed: int) -> Any:
        """The settings that change this metric for one and the same model. A sweep on it must hold them still."""
        drawn_by = _content(self.data) if isinstance(self.validation, float) else None
        rendering = self.rendering(seed if isinstance(self.validation, EnvData) or self.data_kind == "cpt" else 0)
        return [_content(self.validation), drawn_by, rendering.model_dump(exclude={"max_tokens"})]

    def env_rows(self, data: EnvData, context: StageContext, held_out: bool) -> list[dict[str, Any]]:
        from raytune_ft.envs.rows import demonstrations

        return demonstrations(context.simulators, data, context.task.seed, held_out)

    def row_tokens(self, rows: Dataset, tokenizer: Any) -> Ints:
        """The tokens that each row puts through the model."""
        from raytune_ft.training.schedule import list_lengths

        return list_lengths(rows, "input_ids")

    def longest_row(self, prepared: Prepared, tokens: Ints) -> int:
        """The most tokens, padding included, that one row can add to a micro-batch."""
        return int(tokens.max())

    def each_round(self, workers: int) -> Round:
        from raytune_ft.training.schedule import Round

        return Round(self.train.rows_per_step(workers))

    def trl_settings(self, values: dict[str, Any], schedule: Schedule) -> dict[str, Any]:
        """The last word on the arguments of TRL's config class."""
        return values

    def step_tokens(self, schedule: Schedule, step: int, logs: dict[str, Any]) -> int:
        return int(schedule.tokens[schedule.rows_of(step)].sum())

    def save_steps(self, schedule: Schedule) -> float | None:
        return self.train.get("save_steps")

    def prompt_ids(self, row: dict[str, Any], tokenizer: Any) -> list[int]:
        """The start of a prepared row, for an export to try its files on."""
        if "prompt_ids" in row:
            return row["prompt_ids"]
        first_trained = next((at for at, label in enumerate(row.get("labels", ())) if label >= 0), 0)
        return row["input_ids"][: first_trained if first_trained > 1 else min(64, len(row["input_ids"]) // 2 + 1)]


def _content(given: Any) -> Any:
    if isinstance(given, EnvData | EnvEval):
        return given.fingerprint()
    return sources.fingerprint(given) if isinstance(given, tuple) else given

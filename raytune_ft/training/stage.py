"""The interface between an algorithm and the shared training loop."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from raytune_ft.core.pools import Pool
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.envs.settings import EnvData
from raytune_ft.evaluation.metrics import RowMetrics
from raytune_ft.models.identity import context_length
from raytune_ft.rewards.settings import RewardSpec
from raytune_ft.stage.base import StageContext, StageTask
from raytune_ft.training.settings import TrainingSettings, content_of

if TYPE_CHECKING:
    from datasets import Dataset

    from raytune_ft.data.prepare import Kind, Prepared
    from raytune_ft.training.schedule import Round, Schedule

Validator = Callable[[Any], list[RowMetrics]]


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

    def beats(self, other: SelectionMetric, by: float = 0.0) -> bool:
        return self.value > other.value + by if self.higher_is_better else self.value < other.value - by


def weighted_reward(rewards: Mapping[str, RewardSpec], metrics: Mapping[str, Any]) -> SelectionMetric | None:
    means = [(reward.weight, metrics.get(f"eval.rewards.{name}")) for name, reward in rewards.items()]
    weighted = [weight * mean for weight, mean in means if mean is not None]
    return SelectionMetric("reward", sum(weighted)) if weighted else None


class Diagnostics:
    """Learning diagnostics. It is shown each step's metrics and each evaluation, and gives warnings."""

    @property
    def warnings(self) -> list[str]:
        return []

    def see_step(self, step: int, logs: Mapping[str, Any]) -> None: ...

    def see_evaluation(self, step: int, selection_metric: SelectionMetric) -> None: ...


class TrainingStage(TrainingSettings):
    """What the loop asks of an algorithm: a `data_kind`, a `trainer` and a `validator`. The rest has defaults."""

    data_kind: ClassVar[Kind]
    default_epochs: ClassVar[int] = 3
    lora_learning_rate: ClassVar[float] = 2e-4  # TRL's defaults are for full fine-tuning, and teach an adapter little

    @abstractmethod
    def trainer(self, parts: TrainerParts) -> Any:
        """A Trainer over `parts.scheduled_rows()`."""

    def validator(self, parts: ValidatorParts) -> Validator:
        """A function from a model to the `validation_metrics` of each of `parts.rows`. The loop adds the rewards."""
        return lambda model: []

    @property
    def has_reference(self) -> bool:
        """Whether the starting model stays in memory beside the one that is trained."""
        return False

    def trl_settings(self, values: dict[str, Any], schedule: Schedule) -> dict[str, Any]:
        """The last word on the arguments of TRL's config class."""
        return values

    @property
    def validation_metrics(self) -> tuple[str, ...]:
        """The names that `validator` gives."""
        return ("loss",)

    @property
    def row_metrics(self) -> set[str]:
        """The held-out metrics that are means over rows, as opposed to episodes."""
        names = {*self.validation_metrics, *(f"rewards.{name}" for name in self.held_out_rewards)}
        return (set() if self.validation is None else names) | (
            {"retain.loss"} if self.eval and self.eval.retain else set()
        )

    def rendering_for(self, task: StageTask) -> Rendering:
        """With the seed and the model's context."""
        return self.rendering(task.seed).model_copy(update={"context_length": context_length(task.source)})

    def agent(self, tokenizer: Any, context: StageContext) -> Any:
        """What holds a conversation with the stage's tools over a validation row. None for a stage without tools."""
        return None

    def selection_metric(self, metrics: Mapping[str, Any]) -> SelectionMetric | None:
        """None where an evaluation lacks the metric, as one that runs no episodes does."""
        if counted := {name: reward for name, reward in self.eval_rewards.items() if reward.weight}:
            found, (name, first) = weighted_reward(counted, metrics), next(iter(counted.items()))
            is_alone = len(counted) == 1 and first.weight == 1
            return found and SelectionMetric(f"rewards.{name}" if is_alone else found.metric, found.value)
        metric = "score" if self.episode_eval else "loss"
        value = metrics.get(f"eval.{metric}")
        return None if value is None else SelectionMetric(metric, value, higher_is_better=metric == "score")

    def metric_fingerprint(self, metric: str, seed: int) -> Any:
        """The settings that change this metric for one and the same model. A sweep on it must hold them still."""
        drawn_by = content_of(self.data) if isinstance(self.validation, float) else None
        rendering = self.rendering(seed if isinstance(self.validation, EnvData) or self.data_kind == "cpt" else 0)
        rendered = rendering.model_dump(exclude={"max_tokens"})
        if metric == "retain.loss":
            return [self.eval and content_of(self.eval.retain), rendered]
        fingerprint = [content_of(self.validation), drawn_by, rendered]
        if metric.startswith("rewards.") and (reward := self.held_out_rewards.get(metric.removeprefix("rewards."))):
            fingerprint += [reward.model_dump(exclude={"weight"}), self.reward_env, self.answer_limit]
        return fingerprint

    def each_round(self, workers: int) -> Round:
        from raytune_ft.training.schedule import Round

        return Round(self.train.rows_per_step(workers))

    def diagnostics(self, schedule: Schedule) -> Diagnostics:
        return Diagnostics()

    def env_rows(self, data: EnvData, context: StageContext, held_out: bool) -> list[dict[str, Any]]:
        from raytune_ft.envs.rows import demonstrations

        return demonstrations(context.simulators, data, context.task.seed, held_out)

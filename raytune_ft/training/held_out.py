"""A stage's held-out scores before, during and after training."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import zip_longest
from typing import Any, Literal

import torch

from raytune_ft.core.digests import file_digest
from raytune_ft.core.errors import Interrupted, RunError
from raytune_ft.core.files import append_row, read_rows, write_json
from raytune_ft.data.building import VALIDATION
from raytune_ft.data.chat import render_prompt
from raytune_ft.data.prepare import Prepared
from raytune_ft.evaluation.answers import ScoredAnswer, answer_warnings, read_answers, write_answers
from raytune_ft.evaluation.comparison import compare_answers
from raytune_ft.evaluation.episodes import answer_tokens, evaluate_episodes
from raytune_ft.evaluation.likelihood import token_losses
from raytune_ft.evaluation.metrics import RowMetrics, means
from raytune_ft.models.devices import Device
from raytune_ft.rollouts.samplers import ModelSampler
from raytune_ft.speed.checks import is_sharded
from raytune_ft.stage.base import StageContext
from raytune_ft.stage.records import RewardComparison, jsonable
from raytune_ft.training import ranks
from raytune_ft.training.evaluation_cache import EvaluationCache
from raytune_ft.training.evaluation_steps import evaluation_steps
from raytune_ft.training.retain import retain_warnings, retained_rows
from raytune_ft.training.sample_answers import keep_sample_answers
from raytune_ft.training.schedule import Schedule, micro_tokens
from raytune_ft.training.sharding import reshard
from raytune_ft.training.shared_rollouts import FirstRankPool, shared
from raytune_ft.training.stage import TrainerParts, TrainingStage, Validator, ValidatorParts
from raytune_ft.training.task_scores import TaskScores

Metrics = dict[str, float]


class HeldOut:
    """Make it while the model is still as the stage starts. Every rank calls each method."""

    def __init__(self, stage: TrainingStage, parts: TrainerParts) -> None:
        self._stage, self._parts, self._context = stage, parts, parts.context
        self._task, self._may_stop = parts.context.task, True
        self._cache = EvaluationCache(stage, self._context)
        # Sharded weights are gathered in every pass, so all ranks must make the same passes.
        self._shares = 1 if is_sharded(parts.model) else self._task.workers
        self._micro_tokens = micro_tokens(stage.train, self._context.device)
        self._retained = retained_rows(stage, parts.prepared, parts.tokenizer, self._task)
        self._validators: list[Validator] = []
        self._compares_with_start = False
        self._scorer: TaskScores | None = None
        self._answers: list[ScoredAnswer] = []  # of the newest evaluation
        if parts.prepared.validation is not None:
            with self._rng_preserved():
                self._validators = self._make_validators(self._own_part(parts.prepared.validation))
            if stage.held_out_rewards:
                self._scorer = TaskScores(stage, parts.prepared, parts.tokenizer, self._context)
        self.answer_tokens = self._scorer.answer_tokens if self._scorer else None
        self.episodes: dict[str, Any] | None = None  # in full, with each episode's score
        self.episodes_before: dict[str, Any] | None = None
        self.task_scores: dict[str, RewardComparison] = {}  # these two are known to rank 0 alone
        self.warnings: list[str] = []

    def before(self) -> Metrics:
        earlier = ranks.on_first(lambda: [row for row in read_rows(self._task.folder.evaluations) if not row["step"]])
        self._cache.move_to(0, self._task.start_key)
        self.episodes_before = self._evaluate_episodes()
        self._keep_samples("before")
        if earlier:
            return {name: value for name, value in earlier[0].items() if name != "step"}
        return self._evaluate(0, self.episodes_before, "before")

    def during(self, step: int) -> Metrics:
        """Whole episodes are slow, so they are evaluated in mid-training only where the job asks for that."""
        stage, rungs = self._stage, self._task.rungs
        self._cache.move_to(step)
        self._may_stop = False  # the steps since the last checkpoint would be lost
        try:
            wanted = rungs.episodes if rungs else stage.train.get("eval_steps") or stage.train.get("eval_strategy")
            return self._evaluate(step, self._evaluate_episodes() if wanted or stage.early_stopping else None)
        finally:
            self._may_stop = True

    def after(self, step: int) -> Metrics:
        folder = self._task.folder
        self._cache.move_to(step, self._task.key)
        self.episodes = self._evaluate_episodes()
        self._keep_samples("after")
        metrics = self._evaluate(step, self.episodes, "after")
        if self._scorer and self._context.rank == 0:
            self._scorer.keep_prompts()
            before = read_answers(folder.answers("before"))  # a stage that an earlier release began has none
            self.task_scores = compare_answers(before, self._answers) if before else {}
            self.warnings += answer_warnings(before, self._answers, "before training")
        return metrics

    def _evaluate(
        self, step: int, episodes: dict[str, Any] | None, when: Literal["before", "after"] | None = None
    ) -> Metrics:
        with self._rng_preserved():
            parts = zip_longest(self._validate(step), self._score_answers(), self._retain(step))
            rows = [(losses or {}) | (rewards or {}) | (retained or {}) for losses, rewards, retained in parts]
        metrics = _finite(means(rows) | (episode_metrics(episodes) if episodes else {}), step)
        metrics = {f"eval.{name}": value for name, value in metrics.items()}
        if metrics and self._context.rank == 0:
            folder = self._task.folder
            if when and self._answers:
                write_answers(folder.answers(when), self._answers)
            if rows and (when == "after" or self._task.rungs):
                write_json(folder.row_metrics(step), rows)
            if [row := {"step": step, **metrics}] != read_rows(folder.evaluations)[-1:]:  # as after an early stop
                append_row(folder.evaluations, row)
        self._context.report(phase="training")
        return metrics

    def _make_validators(self, rows: Any) -> list[Validator]:
        def starting_model() -> Any:
            self._compares_with_start = True
            return self._parts.model

        most = self._stage.train.get("per_device_eval_batch_size") or max(1, len(rows))
        return [
            self._stage.validator(
                ValidatorParts(
                    rows=rows.select(range(start, min(start + most, len(rows))), keep_in_memory=True),
                    tokenizer=self._parts.tokenizer,
                    starting_model=starting_model,
                    scorers=self._context.scorers,
                    seed=self._task.seed,
                    fast=self._task.fast,
                    micro_tokens=self._micro_tokens,
                    on_batch=self._stop_if_requested,
                )
            )
            for start in range(0, len(rows), most)
        ]

    def _validate(self, step: int) -> list[RowMetrics]:
        stage, task = self._stage, self._task
        if self._parts.prepared.validation is None or not stage.validation_metrics:
            return []
        asked = [
            stage.kind,
            file_digest(self._parts.prepared.folder / VALIDATION),
            jsonable([stage.metric_fingerprint(metric, task.seed) for metric in stage.validation_metrics]),
            ranks.on_first(lambda: self._compares_with_start) and task.start_key,
        ]
        return self._rows(step, asked, lambda: [row for each in self._validators for row in each(self._parts.model)])

    def _retain(self, step: int) -> list[RowMetrics]:
        if (retained := self._retained) is None:
            return []

        def losses() -> list[RowMetrics]:
            rows = self._own_part(retained.validation)
            found = token_losses(self._parts.model, rows, self._micro_tokens, self._stop_if_requested)
            return [{"retain.loss": loss} for loss in found]

        return self._rows(step, ["retain", file_digest(retained.folder / VALIDATION)], losses)

    def _rows(self, step: int, asked: list[Any], own_part: Callable[[], list[RowMetrics]]) -> list[RowMetrics]:
        def evaluate() -> list[RowMetrics]:
            self._context.report(phase="validating")
            rows = ranks.interleaved(own_part(), self._shares)
            _finite(means(rows), step)  # before the cache takes them
            return rows

        return self._cache.get(asked, evaluate)

    def _own_part(self, rows: Any) -> Any:
        return rows.select(range(self._context.rank % self._shares, len(rows), self._shares), keep_in_memory=True)

    def _score_answers(self) -> list[RowMetrics]:
        if self._scorer:
            self._context.report(phase="answering")
            self._answers = self._scorer.evaluate(self._parts.model, self._shares, self._cache, self._stop_if_requested)
        return [each.row_metrics for each in self._answers]

    def _keep_samples(self, when: Literal["before", "after"]) -> None:
        if self._scorer is None:
            with self._rng_preserved():
                keep_sample_answers(self._stage, self._parts, when, self._cache)

    def _evaluate_episodes(self) -> dict[str, Any] | None:
        stage, model, tokenizer = self._stage, self._parts.model, self._parts.tokenizer
        if (settings := stage.episode_eval) is None:
            return None

        def evaluate() -> dict[str, Any]:
            self._context.report(phase="evaluating episodes")
            encode = partial(render_prompt, tokenizer, rendering=stage.rendering(self._task.seed))
            with self._rng_preserved():
                own = ModelSampler(model, tokenizer, answer_tokens(settings), encode, fast=self._task.fast)
                sampler = shared(own, self._context) if self._shares > 1 else own
                simulators = FirstRankPool(self._context.simulators)
                return evaluate_episodes(sampler, simulators, settings, replays=True, on_turn=self._stop_together)

        asked: list[Any] = [settings.fingerprint(), stage.chat, stage.template_options]
        asked += stage.model_dump(mode="json", include={"keep_tokens", "reasoning"}, exclude_defaults=True).items()
        return self._cache.get(asked, evaluate)

    def _stop_if_requested(self) -> None:
        if self._may_stop:
            self._context.stop_if_requested()

    def _stop_together(self) -> None:
        if self._may_stop and ranks.on_first(self._context.stop_requested):
            raise Interrupted

    @contextmanager
    def _rng_preserved(self) -> Iterator[None]:
        """Leaves the random state alone, so that how often a stage evaluates doesn't change what it learns."""
        device = Device(self._context.device)
        gpus = [] if device.kind == "cpu" else [device.place.index or 0]
        with torch.random.fork_rng(gpus, device_type=device.kind), device.autocast():
            yield
        reshard(self._parts.model)


def check_held_out(
    stage: TrainingStage, prepared: Prepared, schedule: Schedule, tokenizer: Any, context: StageContext
) -> list[str]:
    """Raises InputError for what would make an evaluation fail, or returns warnings."""
    warnings = retain_warnings(retained_rows(stage, prepared, tokenizer, context.task))
    if stage.eval_rewards:
        warnings += TaskScores(stage, prepared, tokenizer, context).check()
    if stage.early_stopping and (count := len(evaluation_steps(stage, schedule))) <= stage.early_stopping.patience:
        warnings.append(
            f"early_stopping can't act, as the stage evaluates only {count} time(s) before its last step; "
            "lower train.eval_steps, or the patience"
        )
    return warnings


def _finite(metrics: Metrics, step: int) -> Metrics:
    if bad := [name for name, value in metrics.items() if not math.isfinite(value)]:
        raise RunError(f"the held-out {bad[0]} is {metrics[bad[0]]} at step {step}. Lower train.learning_rate.")
    return metrics


def episode_metrics(result: dict[str, Any]) -> Metrics:
    tasks = {f"{task}.score": metrics["score"] for task, metrics in result["tasks"].items()}
    return {"score": result["score"], **tasks, "valid": result["valid"], "arrived": result["arrived"]}

"""A stage's held-out scores before, during and after training."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from raytune_ft.core.digests import digest_of
from raytune_ft.core.errors import Interrupted, RunError
from raytune_ft.core.files import append_row, read_json, read_rows, write_json
from raytune_ft.data.chat import render_prompt
from raytune_ft.evaluation.episodes import answer_tokens, evaluate_episodes
from raytune_ft.evaluation.metrics import RowMetrics, means
from raytune_ft.models.devices import Device
from raytune_ft.rollouts.samplers import ModelSampler
from raytune_ft.speed.checks import is_sharded
from raytune_ft.training import ranks
from raytune_ft.training.schedule import micro_tokens
from raytune_ft.training.sharding import reshard
from raytune_ft.training.shared_rollouts import FirstRankPool, shared
from raytune_ft.training.stage import TrainerParts, TrainingStage, Validator, ValidatorParts

Metrics = dict[str, float]


class HeldOut:
    """Make it while the model is still as the stage starts. Every rank calls each method."""

    def __init__(self, stage: TrainingStage, parts: TrainerParts) -> None:
        self._stage, self._parts, self._context = stage, parts, parts.context
        self._task, self._may_stop = parts.context.task, True
        self._validators: list[Validator] | None = None
        # Sharded weights are gathered in every pass, so all ranks must make the same passes.
        self._shares = 1 if is_sharded(parts.model) else self._task.workers
        self.episodes: dict[str, Any] | None = None  # in full, with each episode's score
        self.episodes_before: dict[str, Any] | None = None
        if (rows := parts.prepared.validation) is not None:
            shard = rows.select(range(self._context.rank % self._shares, len(rows), self._shares), keep_in_memory=True)
            most = stage.train.get("per_device_eval_batch_size") or max(1, len(shard))
            with self._rng_preserved():
                self._validators = [
                    stage.validator(
                        ValidatorParts(
                            rows=shard.select(range(start, min(start + most, len(shard))), keep_in_memory=True),
                            tokenizer=parts.tokenizer,
                            starting_model=lambda: parts.model,
                            scorers=self._context.scorers,
                            seed=self._task.seed,
                            fast=self._task.fast,
                            micro_tokens=micro_tokens(stage.train, self._context.device),
                            on_batch=self._stop_if_requested,
                        )
                    )
                    for start in range(0, len(shard), most)
                ]

    def before(self) -> Metrics:
        earlier = ranks.on_first(lambda: [row for row in read_rows(self._task.folder.evaluations) if not row["step"]])
        known = self._scores_file(self._task.start_key)
        stored = ranks.on_first(partial(read_json, known)) if known else None
        self.episodes_before = stored or self._evaluate_episodes()
        self._remember(self._task.start_key, self.episodes_before)
        if earlier:
            return {name: value for name, value in earlier[0].items() if name != "step"}
        return self._evaluate(0, self.episodes_before)

    def during(self, step: int) -> Metrics:
        """Whole episodes are slow, so they are evaluated in mid-training only where the job sets an interval."""
        train, rungs = self._stage.train, self._task.rungs
        self._may_stop = False  # the steps since the last checkpoint would be lost
        try:
            wanted = rungs.episodes if rungs else train.get("eval_steps") or train.get("eval_strategy")
            return self._evaluate(step, self._evaluate_episodes() if wanted else None, keep_rows=rungs is not None)
        finally:
            self._may_stop = True

    def after(self, step: int) -> Metrics:
        self.episodes = self._evaluate_episodes()
        self._remember(self._task.key, self.episodes)
        return self._evaluate(step, self.episodes, keep_rows=True)

    def _evaluate(self, step: int, episodes: dict[str, Any] | None, *, keep_rows: bool = False) -> Metrics:
        rows: list[RowMetrics] = []
        with self._rng_preserved():
            if self._validators is not None:
                self._context.report(phase="validating")
                own = [row for validator in self._validators for row in validator(self._parts.model)]
                shards = ranks.from_all(own)[: self._shares]
                rows = [shards[at % len(shards)][at // len(shards)] for at in range(sum(map(len, shards)))]
        metrics = means(rows) | (episode_metrics(episodes) if episodes else {})
        if bad := [name for name, value in metrics.items() if not math.isfinite(value)]:
            raise RunError(f"the held-out {bad[0]} is {metrics[bad[0]]} at step {step}. Lower train.learning_rate.")
        metrics = {f"eval.{name}": value for name, value in metrics.items()}
        if metrics and self._context.rank == 0:
            if rows and keep_rows:
                write_json(self._task.folder.row_metrics(step), rows)
            append_row(self._task.folder.evaluations, {"step": step, **metrics})
        self._context.report(phase="training")
        return metrics

    def _evaluate_episodes(self) -> dict[str, Any] | None:
        if (settings := self._stage.eval) is None:
            return None
        self._context.report(phase="driving")
        model, tokenizer = self._parts.model, self._parts.tokenizer
        encode = partial(render_prompt, tokenizer, rendering=self._stage.rendering(self._task.seed))
        with self._rng_preserved():
            own = ModelSampler(model, tokenizer, answer_tokens(settings), encode, fast=self._task.fast)
            sampler = shared(own, self._context) if self._shares > 1 else own
            simulators = FirstRankPool(self._context.simulators)
            return evaluate_episodes(sampler, simulators, settings, replays=True, on_turn=self._stop_together)

    def _remember(self, model_key: str, episodes: dict[str, Any] | None) -> None:
        if self._context.rank == 0 and (file := self._scores_file(model_key)):
            write_json(file, episodes)

    def _scores_file(self, model_key: str) -> Path | None:
        if not (model_key and self._task.scores and self._stage.eval):
            return None
        asked: list[Any] = [self._stage.eval.fingerprint(), self._stage.chat, self._stage.template_options]
        asked += self._stage.model_dump(
            mode="json", include={"keep_tokens", "reasoning"}, exclude_defaults=True
        ).items()
        return self._task.scores / f"{model_key}-{digest_of(asked)[:16]}.json"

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


def episode_metrics(result: dict[str, Any]) -> Metrics:
    tasks = {f"{task}.score": metrics["score"] for task, metrics in result["tasks"].items()}
    return {"score": result["score"], **tasks, "valid": result["valid"], "arrived": result["arrived"]}

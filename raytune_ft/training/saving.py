"""Saves a stage's models, each with its origin: the last one, and with `keep_best` the best one."""

import os
import shutil
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from raytune_ft.core.files import atomic_folder, write_json
from raytune_ft.stage.folder import INPUTS
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.stage.origin import read_origin, write_origin
from raytune_ft.stage.records import Best
from raytune_ft.stage.trained_prompts import add_trained_prompts, joined
from raytune_ft.training import ranks
from raytune_ft.training.data import prompt_ids
from raytune_ft.training.stage import SelectionMetric, TrainerParts, TrainingStage

Metrics = Mapping[str, Any]
_TRAINER_LEFTOVERS = ("training_args.bin", "README.md")
_PROMPTS_KEPT = 16


class ModelSaver:
    """Every rank calls each method. The best model's origin.json is the only state, so a resume needs nothing."""

    def __init__(
        self, stage: TrainingStage, parts: TrainerParts, trainer: Any, base: ModelSpec, answer_tokens: int | None
    ) -> None:
        self._stage, self._parts, self._trainer, self._base = stage, parts, trainer, base
        self._task, self._answer_tokens = parts.context.task, answer_tokens

    def save(self, to: Path, step: int, tokens: int, metrics: Metrics) -> None:
        model, base, is_first = self._trainer.model, self._base, self._parts.context.rank == 0
        if adapter := getattr(model, "peft_config", {}).get("default"):
            adapter.base_model_name_or_path, adapter.revision = base.path, base.revision
        with atomic_folder(to) if is_first else nullcontext(self._task.folder.checkpoints) as folder:
            in_training = getattr(model.config, "use_cache", True)
            model.config.use_cache = True  # the Trainer turns it off, and generation would crawl without it
            self._trainer.save_model(str(folder))  # on every rank, since sharded weights are gathered
            model.config.use_cache = in_training
            if not is_first:
                return
            shutil.rmtree(folder / "ref", ignore_errors=True)
            for name in _TRAINER_LEFTOVERS:
                (folder / name).unlink(missing_ok=True)
            origin, stages = self._origin(step, tokens, metrics), self._task.folder.path.parent
            in_the_run = (stages.resolve(), stages.with_name(INPUTS).resolve())
            if adapter and base.folder and any(map(base.folder.resolve().is_relative_to, in_the_run)):
                origin["base_nearby"] = os.path.relpath(base.folder.resolve(), to.resolve())
            write_origin(folder, origin)
            write_json(folder / "prompts.json", self._prompts())
            add_trained_prompts(folder, joined(self._task.trained_prompts(), self._parts.prepared.trained_prompts))

    def save_if_best(self, step: int, tokens: int, metrics: Metrics) -> None:
        if (current := self._selection_metric(metrics)) and self._better_than(current) is None:
            self.save(self._task.folder.best_model, step, tokens, metrics)

    def best(self, last_step: int, metrics: Metrics) -> dict[str, Any]:
        """The result's `best` and `best_model`. Where the last model is as good as any, it is the only one kept."""
        folder = self._task.folder
        if (last := self._selection_metric(metrics)) is None:
            return {}
        step, best = self._better_than(last) or (last_step, last)
        if best is last:
            ranks.on_first(lambda: shutil.rmtree(folder.best_model, ignore_errors=True))
        return {
            "best": Best(step=step, metric=best.metric, value=best.value),
            "best_model": folder.model if best is last else folder.best_model,
        }

    def _selection_metric(self, metrics: Metrics) -> SelectionMetric | None:
        return self._stage.selection_metric(metrics) if self._stage.keep_best else None

    def _better_than(self, current: SelectionMetric) -> tuple[int, SelectionMetric] | None:
        origin = ranks.on_first(lambda: read_origin(self._task.folder.best_model))
        kept = self._stage.selection_metric(origin.get("metrics", {}))
        return (origin["stage"]["steps"], kept) if kept and kept.beats(current) else None

    def _origin(self, step: int, tokens: int, metrics: Metrics) -> dict[str, Any]:
        task, stage = self._task, self._stage
        earlier = read_origin(task.start.folder) if task.start.folder else {}
        start = self._base if self._base.folder == task.folder.merged_start else task.start  # DPO's reference
        facts = {"name": task.name, "kind": stage.kind, "key": task.key, "steps": step, "tokens": tokens}
        facts |= {"settings": (settings := stage.model_dump(mode="json", by_alias=True)), "metrics": metrics}
        if stage.train.max_length == sys.maxsize:  # how a GRPO stage of format 1 goes on without a limit
            del settings["train"]["max_length"]
        facts |= {"system_prompt": self._parts.prepared.report.system_prompt, "start": start.model_dump(mode="json")}
        facts |= {"answer_tokens": self._answer_tokens} if self._answer_tokens else {}
        return {
            "source": task.source.model_dump(mode="json"),
            "seed": task.seed,
            "parents": [*earlier["parents"], earlier["stage"]] if "stage" in earlier else [],
            "stage": facts,
            "tokens": earlier.get("tokens", 0) + tokens,
            "metrics": metrics,
        }

    def _prompts(self) -> dict[str, Any]:
        """For an export to be verified on."""
        prepared, tokenizer = self._parts.prepared, self._parts.tokenizer
        rows = prepared.train if prepared.validation is None else prepared.validation
        spread = range(0, len(rows), -(-len(rows) // _PROMPTS_KEPT))
        prompts = [{"ids": prompt_ids(self._stage, rows[index], tokenizer), "messages": None} for index in spread]
        return {"held_out": prepared.validation is not None, "prompts": prompts}

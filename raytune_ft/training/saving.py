"""Writes a stage's model, complete and with its origin."""

import os
import shutil
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from raytune_ft.core.files import whole_folder, write_json
from raytune_ft.stage.base import StageContext
from raytune_ft.stage.folder import INPUTS
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.stage.origin import read_origin, write_origin

_TRAINER_LEFTOVERS = ("training_args.bin", "README.md")


def save_model(
    trainer: Any,
    base: ModelSpec,
    context: StageContext,
    stage_facts: dict[str, Any],
    prompts: dict[str, Any],
    to: Path | None = None,
) -> None:
    task, model = context.task, trainer.model
    to = to or task.folder.model
    if adapter := getattr(model, "peft_config", {}).get("default"):
        adapter.base_model_name_or_path, adapter.revision = base.path, base.revision
    with whole_folder(to) if context.rank == 0 else nullcontext(task.folder.checkpoints) as folder:
        in_training = getattr(model.config, "use_cache", True)
        model.config.use_cache = True  # the Trainer turns it off, and generation would crawl without it
        trainer.save_model(str(folder))  # on every rank, since sharded weights are gathered
        model.config.use_cache = in_training
        if context.rank != 0:
            return
        shutil.rmtree(folder / "ref", ignore_errors=True)
        for name in _TRAINER_LEFTOVERS:
            (folder / name).unlink(missing_ok=True)
        earlier = read_origin(task.start.folder) if task.start.folder else {}
        start = base if base.folder == task.folder.merged_start else task.start  # DPO's reference
        origin = {
            "source": task.source.model_dump(mode="json"),
            "seed": task.seed,
            "parents": [*earlier["parents"], earlier["stage"]] if "stage" in earlier else [],
            "stage": stage_facts | {"start": start.model_dump(mode="json")},
            "tokens": earlier.get("tokens", 0) + stage_facts["tokens"],
            "metrics": stage_facts["metrics"],
        }
        stages = task.folder.path.parent
        in_the_run = (stages.resolve(), stages.with_name(INPUTS).resolve())
        if adapter and base.folder and any(map(base.folder.resolve().is_relative_to, in_the_run)):
            origin["base_nearby"] = os.path.relpath(base.folder.resolve(), to.resolve())
        write_origin(folder, origin)
        write_json(folder / "prompts.json", prompts)

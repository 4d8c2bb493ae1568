"""Writes a stage's model, complete and with its origin."""

import os
import shutil
from contextlib import nullcontext
from typing import Any

from raytune_ft.core.files import whole_folder, write_json
from raytune_ft.models.origin import read_origin, write_origin
from raytune_ft.models.settings import ModelSpec
from raytune_ft.stages.base import StageContext

_TRAINER_LEFTOVERS = ("training_args.bin", "README.md")


def save_model(
    trainer: Any, base: ModelSpec, context: StageContext, stage_facts: dict[str, Any], prompts: dict[str, Any]
) -> None:
    task, model = context.task, trainer.model
    if adapter := getattr(model, "peft_config", {}).get("default"):
        adapter.base_model_name_or_path, adapter.revision = base.path, base.revision
    model.config.use_cache = True  # the Trainer turns it off, and generation would crawl without it
    with whole_folder(task.folder.model) if context.rank == 0 else nullcontext(task.folder.checkpoints) as folder:
        trainer.save_model(str(folder))  # on every rank, since sharded weights are gathered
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
        if adapter and base.folder and base.folder.is_relative_to(task.folder.path.parent):
            origin["base_nearby"] = os.path.relpath(base.folder, task.folder.model)
        write_origin(folder, origin)
        write_json(folder / "prompts.json", prompts)

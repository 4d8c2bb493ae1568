"""Turns a stage's `train:` settings and its schedule into TRL's config object."""

import copy
from pathlib import Path
from typing import Any

import torch

from raytune_ft.core.errors import InputError
from raytune_ft.core.extras import require
from raytune_ft.models.devices import Device
from raytune_ft.training.schedule import Schedule
from raytune_ft.training.stage import TrainingStage
from raytune_ft.training.trackers import left_to_transformers
from raytune_ft.training.trl_names import config_class

# The schedule, the monitor and Ray Train act on these, so the Trainer must not.
_NOT_FOR_THE_TRAINER = ("num_train_epochs", "save_total_limit", "eval_steps", "eval_on_start", "do_eval", "ddp_backend")
_OPTIONAL_PACKAGES = {"use_liger_kernel": ("liger_kernel", "liger"), "use_vllm": ("vllm", "vllm")}


def build_arguments(stage: TrainingStage, schedule: Schedule, device: Device, seed: int, folder: Path) -> Any:
    given = {name: value for name, value in stage.train.for_trl.items() if name not in _NOT_FOR_THE_TRAINER}
    given = copy.deepcopy(given)  # Transformers writes into `fsdp_config`, which is part of the stage's key
    precision = {"bf16": device.compute_dtype == torch.bfloat16, "fp16": device.compute_dtype == torch.float16}
    if given.get("bf16") or given.get("fp16"):
        precision = {"bf16": False, "fp16": False}
    defaults = {
        **precision,
        **({"learning_rate": stage.lora_learning_rate} if stage.lora else {}),
        "seed": seed,
        "activation_checkpointing": uses_activation_checkpointing(stage, device),
        "dataloader_pin_memory": device.kind == "cuda",
        "ddp_find_unused_parameters": False,
        "warmup_steps": stage.train.warmup_ratio or 0,
    }
    fixed = {
        "output_dir": str(folder),
        "use_cpu": device.kind == "cpu",
        "max_steps": schedule.steps,
        "per_device_train_batch_size": schedule.micro_rows,
        "gradient_accumulation_steps": schedule.accumulation,
        "train_sampling_strategy": "sequential",
        "remove_unused_columns": False,
        "save_strategy": "no",
        "eval_strategy": "no",
        "logging_strategy": "steps",
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
        "report_to": left_to_transformers(stage),
    }
    values = stage.trl_settings(defaults | given | fixed, schedule)
    if values.get("lr_scheduler_type") == "constant" and values["warmup_steps"]:  # which would skip the warm-up
        values["lr_scheduler_type"] = "constant_with_warmup"
    config = config_class(stage.config_name)
    try:
        return config(**_with_floor(values, values.get("learning_rate", config.learning_rate)))
    except (ValueError, TypeError, ImportError) as error:
        raise InputError(f"train: {error}") from error


def uses_activation_checkpointing(stage: TrainingStage, device: Device) -> bool:
    """It costs a third of a step, which is worth paying only where memory is scarce."""
    usual = device.kind == "cuda" or stage.train.get("activation_checkpointing_kwargs")
    return bool(stage.train.get("activation_checkpointing", usual and not stage.train.fsdp_checkpoints))


def require_packages(stage: TrainingStage) -> None:
    for setting, (module, extra) in _OPTIONAL_PACKAGES.items():
        if stage.train.get(setting):
            require(module, extra=extra, wanted_for=f"train.{setting}")


def _with_floor(values: dict[str, Any], learning_rate: float) -> dict[str, Any]:
    """Lets `min_lr_rate` or `min_lr` go with `linear` and `cosine`, whose floored forms have other names."""
    floor, kind = values.get("lr_scheduler_kwargs"), values.get("lr_scheduler_type", "linear")
    if not isinstance(floor, dict) or not {"min_lr_rate", "min_lr"} & set(floor):
        return values
    if kind == "cosine":
        return values | {"lr_scheduler_type": "cosine_with_min_lr"}
    if kind == "linear":
        end = floor["min_lr"] if "min_lr" in floor else floor["min_lr_rate"] * learning_rate
        others = {name: value for name, value in floor.items() if name not in ("min_lr", "min_lr_rate")}
        return values | {"lr_scheduler_type": "polynomial", "lr_scheduler_kwargs": {"lr_end": end} | others}
    return values

"""A stage's own base model: with the adapter merged in that it can't carry on, and with rows for new tokens."""

from pathlib import Path
from typing import Any

from filelock import FileLock

from raytune_ft.core.errors import RunError
from raytune_ft.core.files import atomic_folder
from raytune_ft.evaluation.reference import Reference, trial_prompts
from raytune_ft.models.devices import Device
from raytune_ft.models.identity import adapter_base
from raytune_ft.models.loading import is_quantized, weights_dtype
from raytune_ft.models.merging import merge_to_folder
from raytune_ft.models.rounding import DTYPES, kept_by_dtype
from raytune_ft.models.tokenizers import load_config
from raytune_ft.models.turns import answer_end_ids
from raytune_ft.stage.base import StageTask
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.stage.origin import read_origin, write_origin
from raytune_ft.training.stage import TrainingStage

_PROMPTS = 8


def merged_start(stage: TrainingStage, task: StageTask, tokenizer: Any, device: Device) -> ModelSpec:
    """In a form that keeps what the adapter learned, by the tests that an export is held to."""
    folder = task.folder.merged_start
    with FileLock(task.folder.path / ".merging"):
        if not folder.exists():
            with atomic_folder(folder) as partial:
                _merge(stage, task, tokenizer, device, partial)
    quantize = "nf4" if stage.lora and is_quantized(task.start) else None
    return task.start.at(folder).model_copy(update={"quantize": quantize} | read_origin(folder).get("loading", {}))


def add_new_tokens(model: ModelSpec, tokenizer: Any, folder: Path) -> None:
    """A copy of the model in which no other weight is rounded."""
    stored = str(load_config(model).dtype).removeprefix("torch.")
    merge_to_folder(model, folder, stored if stored in DTYPES else "float32", tokenizer=tokenizer)


def merge_warnings(task: StageTask) -> list[str]:
    return read_origin(task.folder.merged_start).get("warnings", [])


def _merge(stage: TrainingStage, task: StageTask, tokenizer: Any, device: Device, folder: Path) -> None:
    start, base = task.start, adapter_base(task.start)
    if base is None:
        add_new_tokens(start, tokenizer, folder)
        return
    dtype = str(weights_dtype(base, device, trainable=stage.lora is None)).removeprefix("torch.")
    loading, warnings = {"quantize": None, "dtype": base.dtype}, []
    if stage.lora and is_quantized(start):
        # Dequantised weights lie on the NF4 grid, so quantising them again would round a small adapter away.
        merge_to_folder(start, folder, dtype, tokenizer=tokenizer, qlora_base="original")
        if _survives_nf4(task, tokenizer, device, folder):
            return
        warnings.append("NF4 would round away what the starting adapter learned, so this stage's base is not quantised")
    if dtype != "float32":
        kept = kept_by_dtype(start, base)[dtype]
        # A GPU's 16-bit arithmetic would round wider weights all the same.
        if device.kind == "cuda" and kept.is_lost:
            raise RunError(
                f"merged in {dtype}, the starting adapter would keep {kept.share:.0%} of what it learned. Give this "
                "stage that adapter's `lora:`, so that it is carried on, or train every weight with `lora: null` and "
                "`model.dtype: auto`"
            )
        if device.kind != "cuda" and (kept.is_lost or kept.noise > 1):
            warnings.append(
                f"{dtype} would round away what the starting adapter learned, so this stage's base is float32"
            )
            dtype = loading["dtype"] = "float32"
    merge_to_folder(start, folder, dtype, tokenizer=tokenizer)
    if warnings or base.dtype != start.dtype or base.quantize != start.quantize:
        write_origin(folder, {"loading": loading, "warnings": warnings})


def _survives_nf4(task: StageTask, tokenizer: Any, device: Device, folder: Path) -> bool:
    prompts, _ = trial_prompts(task.start, _PROMPTS, None)
    found = Reference(tokenizer, prompts, answer_end_ids(tokenizer, None), device)
    found.run_trained(task.start, fast=task.fast)
    return found.effect_survives_in(task.start.at(folder).model_copy(update={"quantize": "nf4"}))

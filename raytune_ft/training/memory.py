"""A stage's estimate of memory, set against its device."""

from typing import Any

from raytune_ft.core.stage_paths import stage_in
from raytune_ft.models.devices import Device
from raytune_ft.models.identity import adapter_base
from raytune_ft.models.loading import empty_model, is_quantized
from raytune_ft.models.memory import Training, capacity_gb, estimate_gb, weights_bytes
from raytune_ft.stage.base import StageContext
from raytune_ft.training.arguments import uses_activation_checkpointing
from raytune_ft.training.schedule import Schedule
from raytune_ft.training.stage import TrainingStage

_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
_DEVICE_NAMES = {"cpu": "this machine", "mps": "this machine", "cuda": "this GPU"}


def memory_report(stage: TrainingStage, schedule: Schedule, model: Any, context: StageContext) -> dict[str, Any]:
    task, device = context.task, context.device
    parts = estimate_gb(model, _training(stage, schedule, context))
    if stage.kind == "distill":
        parts["teacher"] = _teacher_bytes(stage, context) / 1e9
    needed, capacity, holder = sum(parts.values()), capacity_gb(device, task.workers), _DEVICE_NAMES[device]
    if device != "cpu" and task.gpu_memory_gb and (capacity is None or task.gpu_memory_gb < capacity):
        capacity, holder = task.gpu_memory_gb, "resources.gpu_memory_gb"
    each = " for each worker" if task.workers > 1 else ""
    against = f", of {capacity:.1f} GB in {holder}" if capacity else ""
    listed = ", ".join(f"{name} {size:.1f}" for name, size in parts.items())
    return {
        "needed_gb": needed,
        "capacity_gb": capacity,
        "parts_gb": parts,
        "summary": f"about {needed:.1f} GB{each}{against} ({listed})",
    }


def memory_warnings(stage: TrainingStage, schedule: Schedule, context: StageContext, report: Any) -> list[str]:
    sharded = stage.train.get("fsdp") or stage.train.get("deepspeed")
    if sharded or report["capacity_gb"] is None or report["needed_gb"] <= report["capacity_gb"]:
        return []
    training = _training(stage, schedule, context)
    remedies = {
        "a lower train.micro_tokens": schedule.micro_rows > 1,
        "train.activation_checkpointing: true": not training.checkpointing,
        "train.optim: adamw_8bit": not stage.lora and training.optimizer_bits > 8,
        "model.dtype: bfloat16": training.weight_bytes > training.compute_bytes,
        "LoRA": not stage.lora,
        "model.quantize: nf4": stage.lora and not training.quantized,
        "shorter rows or a smaller model": True,
    }
    helpful = "; ".join(remedy for remedy, helps in remedies.items() if helps)
    return [f"it is unlikely to fit in memory: {report['summary']}. Try {helpful}."]


def _teacher_bytes(stage: Any, context: StageContext) -> float:
    """A stage that isn't done is taken to be an adapter on the job's model, where the student is one."""
    source = context.task.source
    teacher = source if stage_in(stage.teacher.path) else adapter_base(stage.teacher) or stage.teacher
    if stage.lora and (teacher.path, teacher.quantize) == (source.path, source.quantize):
        return 0
    usual_bytes = 2 if context.device == "cuda" else 4
    return weights_bytes(empty_model(teacher), is_quantized(teacher), _BYTES.get(teacher.dtype, usual_bytes))


def _training(stage: TrainingStage, schedule: Schedule, context: StageContext) -> Training:
    source = context.task.source
    usual_bytes = 2 if context.device == "cuda" else 4
    weight_bytes = _BYTES.get(source.dtype, usual_bytes if stage.lora else 4)
    return Training(
        device=context.device,
        weight_bytes=weight_bytes,
        compute_bytes=min(usual_bytes, weight_bytes),
        quantized=bool(stage.lora) and is_quantized(source),
        lora=stage.lora,
        freeze_embeddings=stage.freeze_embeddings,
        optimizer_bits=8 if "8bit" in stage.train.get("optim", "") else 32,
        has_reference=stage.has_reference,
        checkpointing=uses_activation_checkpointing(stage, Device(context.device)),
        micro_tokens=schedule.micro_rows * schedule.longest,
        sampled_tokens=schedule.round.rows * schedule.round.answers // context.task.workers * schedule.longest,
    )

"""Takes a training stage from its starting model to its record."""

import logging
from typing import Any

from transformers import PrinterCallback, set_seed

from raytune_ft.core.errors import Interrupted
from raytune_ft.models.devices import Device
from raytune_ft.models.optimizers import round_bf16_stochastically
from raytune_ft.models.tokenizers import load_tokenizer
from raytune_ft.speed.accelerate import accelerate
from raytune_ft.stages.base import StageContext
from raytune_ft.stages.folder import StageFolder
from raytune_ft.stages.training import checkpoints, ranks
from raytune_ft.stages.training.arguments import build_arguments
from raytune_ft.stages.training.held_out import HeldOut
from raytune_ft.stages.training.monitor import Monitor
from raytune_ft.stages.training.saving import save_model
from raytune_ft.stages.training.schedule import make_schedule
from raytune_ft.stages.training.stage import TrainerParts, TrainingStage
from raytune_ft.stages.training.starting_model import adapters_kept_exact, starting_model

logger = logging.getLogger(__name__)
_PROMPTS_KEPT = 16


def fit(stage: TrainingStage, context: StageContext) -> dict[str, Any]:
    task, device = context.task, Device(context.device)
    context.stop_if_requested()
    context.report(phase="loading")
    if task.gpu_memory_gb:
        device.cap_memory(task.gpu_memory_gb)
    tokenizer = load_tokenizer(task.source)
    prepared = stage.prepare(tokenizer, context)
    schedule = make_schedule(stage, prepared, tokenizer, context)
    arguments = build_arguments(stage, schedule, device, task.seed, task.folder.checkpoints)
    checkpoint, warnings = ranks.on_first(lambda: _rewind(task.folder))

    set_seed(task.seed)  # a new adapter's first weights
    model, base = starting_model(stage, task, tokenizer, device)
    if getattr(model, "peft_config", None) is None and hasattr(arguments, "model_init_kwargs"):
        arguments.model_init_kwargs = {"revision": base.revision, "trust_remote_code": base.trust_remote_code}
    parts = TrainerParts(model, tokenizer, arguments, prepared, schedule, context)
    with adapters_kept_exact(model):
        trainer = stage.trainer(parts)
    round_bf16_stochastically(trainer)
    speed = _speed_up(trainer, task.fast)
    context.report(total_steps=schedule.steps, warnings=warnings, **speed)

    held_out = HeldOut(stage, parts)
    before = held_out.before()
    monitor = Monitor(stage, schedule, context, held_out.during)
    trainer.remove_callback(PrinterCallback)
    trainer.callback_handler.callbacks.insert(1, monitor)  # ahead of trackers, which then get its figures too
    context.stop_if_requested()
    context.report(phase="training")
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    if monitor.interrupted:
        raise Interrupted

    steps = trainer.state.global_step
    if monitor.out_of_time:
        warnings.append(f"it ended at its time limit, after {steps} of {schedule.steps} steps")
    last = {name: value for name, value in ranks.on_first(task.folder.last_step).items() if name != "step"}
    metrics = last | held_out.after(steps)
    context.report(phase="saving")
    facts = {"name": task.name, "kind": stage.kind, "key": task.key, "steps": steps, "tokens": monitor.tokens}
    settings = stage.model_dump(mode="json", by_alias=True)
    save_model(trainer, base, context, facts | {"settings": settings, "metrics": metrics}, _prompts(stage, parts))
    return {
        "model": task.folder.model,
        "steps": steps,
        "total_steps": schedule.steps,
        "metrics": metrics,
        "before": before,
        "driving": held_out.driving,
        "driving_before": held_out.driving_before,
        "warnings": warnings,
        **speed,
    }


def _rewind(folder: StageFolder) -> tuple[Any, list[str]]:
    checkpoint, warnings = checkpoints.newest_whole(folder.checkpoints)
    step = checkpoints.step_of(checkpoint) if checkpoint else 0
    folder.forget_after(step)
    for warning in warnings:
        logger.warning(warning)
    if checkpoint:
        logger.info("resuming from step %d", step)
        folder.update_progress(resumed_from=step)
    return checkpoint, warnings


def _speed_up(trainer: Any, wanted: bool) -> dict[str, Any]:
    if not wanted:
        return {"fast_path": False, "fast_path_reason": "speed is off"}
    path = accelerate(trainer)
    return {"fast_path": path.enabled, "fast_path_reason": path.reason}


def _prompts(stage: TrainingStage, parts: TrainerParts) -> dict[str, Any]:
    held_out = parts.prepared.validation is not None
    rows: Any = parts.prepared.validation if held_out else parts.prepared.train
    spread = range(0, len(rows), -(-len(rows) // _PROMPTS_KEPT))
    prompts = [{"ids": stage.prompt_ids(rows[index], parts.tokenizer), "messages": None} for index in spread]
    return {"held_out": held_out, "prompts": prompts}

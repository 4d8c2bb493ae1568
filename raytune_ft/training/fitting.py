"""The shared training loop, from a stage's starting model to its result."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import PrinterCallback, set_seed

from raytune_ft.core.errors import InputError, Interrupted, Paused
from raytune_ft.core.files import read_rows
from raytune_ft.models import kept_base
from raytune_ft.models.devices import Device
from raytune_ft.models.hub_kernels import hub_kernel_options
from raytune_ft.models.loading import trains_towers
from raytune_ft.models.optimizers import choose_adamw
from raytune_ft.models.tokenizers import load_tokenizer
from raytune_ft.speed.accelerate import accelerate
from raytune_ft.stage.base import StageContext, StageTask
from raytune_ft.stage.folder import StageFolder
from raytune_ft.stage.records import RowCounts, StageResult
from raytune_ft.training import checkpoints, ranks
from raytune_ft.training.arguments import build_arguments
from raytune_ft.training.callbacks import Monitor, StageWarnings, SyncedReference
from raytune_ft.training.data import prepared_rows, schedule_of
from raytune_ft.training.evaluation_steps import EarlyStop
from raytune_ft.training.held_out import HeldOut
from raytune_ft.training.merged_start import merge_warnings
from raytune_ft.training.saving import Metrics, ModelSaver
from raytune_ft.training.schedule import Schedule
from raytune_ft.training.sharding import shard
from raytune_ft.training.stage import TrainerParts, TrainingStage
from raytune_ft.training.starting_model import adapters_kept_exact, starting_model
from raytune_ft.training.trackers import tracked
from raytune_ft.training.vllm import configure_vllm


@tracked
def fit(stage: TrainingStage, context: StageContext) -> StageResult:
    task, device = context.task, Device(context.device)
    context.stop_if_requested()
    context.report(phase="loading")
    tokenizer = kept_base.tokenizer(task.source, lambda: load_tokenizer(task.source))
    prepared = prepared_rows(stage, tokenizer, context)
    schedule = schedule_of(stage, prepared, tokenizer, context)
    arguments = build_arguments(stage, schedule, device, task.seed, task.folder.checkpoints)
    data = RowCounts.model_validate(prepared.report, from_attributes=True)
    checkpoint, damage = checkpoints.rewind(context)
    if checkpoint and task.format == 1:
        ranks.on_first(lambda: _require_same_rows(schedule, task))
    if prepared.validation is not None and context.rank == 0:
        shutil.copyfile(prepared.held_out_rows, task.folder.held_out_rows)
    warnings = StageWarnings(stage, schedule, context)
    warnings.add(*damage)

    set_seed(arguments.seed)  # a new adapter's first weights
    model, base = starting_model(stage, task, tokenizer, device)
    warnings.add(*merge_warnings(task))
    if getattr(model, "peft_config", None) is None and hasattr(arguments, "model_init_kwargs"):
        reference = {"revision": base.revision, "trust_remote_code": base.trust_remote_code}
        arguments.model_init_kwargs = reference | hub_kernel_options()
    if stage.lora and base.folder and context.rank == 0:
        _mark_in_another_run(base.folder, task.folder)
    if trains_towers(model):
        arguments.ddp_find_unused_parameters = True
    configure_vllm(arguments, stage, task, schedule)
    parts = TrainerParts(model, tokenizer, arguments, prepared, schedule, context)
    ranks.wait_for_all()  # one node may have had far more to download or tokenise
    with adapters_kept_exact(model):
        trainer = stage.trainer(parts)
    speed = _speed_up(trainer, task, resumes=bool(checkpoint))
    shard(trainer)
    choose_adamw(trainer)
    context.report(total_steps=schedule.steps, warnings=warnings.given, data=data.model_dump(), **speed)

    held_out = HeldOut(stage, parts)
    before = held_out.before()
    warnings.see_start(before)

    def on_logged(step: int, logs: Metrics) -> None:
        warnings.see(step, logs)
        saver.save_if_best(step, monitor.tokens, {name: logs[name] for name in logs if name.startswith("eval.")})
        ranks.wait_for_all()  # or the next step's collectives would wait for what rank 0 does alone

    saver = ModelSaver(stage, parts, trainer, base, held_out.answer_tokens)
    monitor = Monitor(stage, schedule, context, held_out.during, on_logged)
    trainer.remove_callback(PrinterCallback)
    trainer.callback_handler.callbacks.insert(1, monitor)  # ahead of trackers, which then get its metrics too
    if stage.train.get("sync_ref_model"):
        trainer.callback_handler.callbacks.insert(1, SyncedReference(trainer, checkpoint))
    ranks.wait_for_all()
    context.stop_if_requested()
    context.report(phase="training")
    with suppress(EarlyStop):
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    if monitor.interrupted:
        raise Interrupted
    if monitor.paused:
        raise Paused

    steps = trainer.state.global_step
    if monitor.out_of_time:
        warnings.add(f"it ended at its time limit, after {steps} of {schedule.steps} steps")
    total_steps = steps if monitor.stopped_early else schedule.steps  # fewer steps than that would mean a time limit
    if monitor.stopped_early:
        context.report(total_steps=total_steps)
        warnings.add(f"it stopped early, after {steps} of {schedule.steps} steps, having ceased to improve")
    last = {name: value for name, value in ranks.on_first(task.folder.last_step).items() if name != "step"}
    after = held_out.after(steps)
    warnings.see(steps, after)
    warnings.add(*held_out.warnings)
    metrics = last | after
    context.report(phase="saving")
    saver.save(task.folder.model, steps, monitor.tokens, metrics)
    return StageResult(
        model=task.folder.model,
        steps=steps,
        total_steps=total_steps,
        metrics=metrics,
        data=data,
        before=before,
        task_scores=held_out.task_scores,
        episodes=held_out.episodes,
        episodes_before=held_out.episodes_before,
        warnings=warnings.given,
        **saver.best(steps, after),
        **speed,
    )


def _mark_in_another_run(base: Path, own: StageFolder) -> None:
    """That run's `clean` can't see this adapter."""
    for folder in base.parents:
        if folder.parent.name == "stages" and folder.parent != own.path.parent and (folder / "result.json").exists():
            with suppress(OSError):  # it may be a teammate's
                StageFolder(folder).mark_as_base()


def _require_same_rows(schedule: Schedule, task: StageTask) -> None:
    """Format 1 misread some files. The tokens that each logged step took show whether this one is among them."""
    tokens = 0
    for row in read_rows(task.folder.metrics):
        tokens += schedule.step_tokens(row["step"], row)
        if tokens != row["tokens"]:
            raise InputError(
                f"an earlier release began this stage on rows that it misread, so it can't go on from step "
                f"{row['step']}. Delete {task.folder.path} to train it on the rows as `check` shows them"
            )


def _speed_up(trainer: Any, task: StageTask, resumes: bool) -> dict[str, Any]:
    if not task.fast:
        return {"fast_path": False, "fast_path_reason": "speed is off"}
    path = accelerate(trainer, checkpoints.matmul_kernels(task.folder, trainer.model, resumes))
    return {"fast_path": path.enabled, "fast_path_reason": path.reason, "fast_path_parts": list(path.parts)}

"""What can be known about a training stage before any weights are loaded."""

import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from transformers import Trainer

from raytune_ft.core.errors import InputError
from raytune_ft.core.stage_paths import stages_named_in
from raytune_ft.envs.episodes import describe
from raytune_ft.models.devices import Device
from raytune_ft.models.loading import empty_model
from raytune_ft.models.tokenizers import load_tokenizer
from raytune_ft.stage.base import StageContext
from raytune_ft.training.arguments import build_arguments, require_packages
from raytune_ft.training.data import prepared_rows, schedule_of
from raytune_ft.training.held_out import check_held_out
from raytune_ft.training.idle_settings import IdleSetting, idle_settings
from raytune_ft.training.memory import MemoryEstimate
from raytune_ft.training.model_checks import check_model
from raytune_ft.training.schedule import Schedule
from raytune_ft.training.sharding import check_sharding
from raytune_ft.training.stage import TrainingStage
from raytune_ft.training.trackers import check_trackers
from raytune_ft.training.vllm import check_vllm, check_vllm_length


def check_training(
    stage: TrainingStage, context: StageContext, row_warnings: Callable[[Any], list[str]]
) -> dict[str, Any]:
    task = context.task
    idle = _refuse_idle(chain(idle_settings(stage), _idle_here(stage, context)), context)
    require_packages(stage)
    tracker_warnings = check_trackers(stage, will_run=context.will_run)
    if stage.episode_eval:
        describe(stage.episode_eval.env)
    tokenizer, model = load_tokenizer(task.source), empty_model(task.source)
    warnings = check_model(stage, context, model)
    check_sharding(stage, context)
    check_vllm(stage, context, model, tokenizer)
    if awaited := stages_named_in([stage.data, stage.validation]):
        data = f"made by stage {', '.join(awaited)}, and checked when this stage starts"
        return {"data": data, "warnings": [*idle, *warnings, *tracker_warnings]}
    prepared = prepared_rows(stage, tokenizer, context)
    warnings += row_warnings(prepared.train)
    idle += _refuse_idle(_idle_template(stage, tokenizer, prepared.train), context)
    schedule = schedule_of(stage, prepared, tokenizer, context)
    _check_arguments(stage, schedule, context)
    check_vllm_length(stage, schedule)
    warnings += check_held_out(stage, prepared, schedule, tokenizer, context)
    report = prepared.report.to_json()
    memory = MemoryEstimate(stage, schedule, prepared.train, model, context)
    warnings += memory.warnings
    return report | {
        "steps": schedule.steps,
        "batch_size": schedule.batch_size,
        "micro_batch_size": schedule.micro_rows,
        "memory": memory.report,
        "trained_prompts": prepared.trained_prompts.tobytes(),  # for checking the stages that follow
        "epochs": schedule.steps / schedule.steps_per_epoch,
        "warnings": [
            *report["warnings"],
            *idle,
            *warnings,
            *tracker_warnings,
            *_schedule_warnings(stage, schedule, model, report),
        ],
    }


def _refuse_idle(found: Iterable[IdleSetting], context: StageContext) -> list[str]:
    """A stage that an earlier release began gets warnings, since leaving the setting out could cost it its key."""
    warnings = []
    for idle in found:
        if context.task.format > 1:
            raise idle
        warnings.append(str(idle))
    return warnings


def _idle_here(stage: TrainingStage, context: StageContext) -> Iterator[IdleSetting]:
    train, on_cpu = stage.train, context.will_run and context.device == "cpu"
    if on_cpu and train.get("fp16"):
        yield IdleSetting(("train", "fp16"), "a CPU has no fp16 mixed precision. Leave it out")
    if on_cpu and train.get("ddp_backend") == "nccl" and context.task.workers > 1:
        yield IdleSetting(("train", "ddp_backend"), "nccl needs GPUs. Leave it out")
    if stage.freeze_embeddings and not stage.lora and context.task.source.add_tokens:
        yield IdleSetting(("freeze_embeddings",), "model.add_tokens needs its embeddings trained. Leave one out")
    if context.task.fast and train.get("cache_implementation"):
        yield IdleSetting(("train", "cache_implementation"), "the fast sampler has its own cache; write `speed: off`")


def _idle_template(stage: TrainingStage, tokenizer: Any, rows: Any) -> Iterator[IdleSetting]:
    words = re.findall(r"\w+", re.sub(r"\{(question|options)\}", " ", stage.template or "").casefold())
    if words and stage.data_kind in ("sft", "prompts"):
        texts = (tokenizer.decode(row.get("input_ids") or row["prompt_ids"]).casefold() for row in rows)
        if not any(all(word in text for word in words) for text in texts):
            yield IdleSetting(("template",), "it lays out rows that have `question` and `options`, and no row has both")


def _check_arguments(stage: TrainingStage, schedule: Schedule, context: StageContext) -> None:
    """TRL's own objections, which would otherwise come only when the stage's turn does."""
    if context.task.workers == 1 and not any(map(stage.train.get, ("fsdp", "deepspeed", "tf32"))):
        with tempfile.TemporaryDirectory() as scratch:
            arguments = build_arguments(stage, schedule, Device("cpu"), context.task.seed, Path(scratch))
        try:
            with suppress(ValueError):  # some optimizers ask for the model
                Trainer.get_optimizer_cls_and_kwargs(arguments)
        except ImportError as error:
            raise InputError(f"train.optim: {error}") from error


def _schedule_warnings(stage: TrainingStage, schedule: Schedule, model: Any, report: dict[str, Any]) -> list[str]:
    warnings = []
    if (rows := len(schedule.tokens)) < schedule.round.rows:
        warnings.append(f"a batch takes {schedule.round.rows} rows and the data has {rows}, so batches repeat rows")
    if stage.train.get("warmup_steps", 0) >= max(1, schedule.steps):
        warnings.append(
            f"the warm-up is longer than the stage's {schedule.steps} steps, so the full rate is never used"
        )
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if positions and (longest := report["lengths"]["max"]) > positions:
        warnings.append(f"rows reach {longest:,} tokens, but the model was made for {positions:,}")
    return warnings

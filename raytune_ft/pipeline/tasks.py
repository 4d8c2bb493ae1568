"""Gives each stage of a job its key, its folder and its starting model."""

from collections.abc import Mapping
from dataclasses import replace

from raytune_ft.config import kinds
from raytune_ft.config.job import Job
from raytune_ft.core import commits, plugins
from raytune_ft.core.digests import digest_of
from raytune_ft.core.errors import InputError
from raytune_ft.core.files import read_rows
from raytune_ft.core.registry import is_users
from raytune_ft.core.secrets import without_secrets
from raytune_ft.core.settings import nested_values
from raytune_ft.core.stage_paths import JOB_MODEL, path_of_stage, stages_named_in
from raytune_ft.models import identity
from raytune_ft.pipeline.format_1 import keys
from raytune_ft.pipeline.format_1.prompts import earlier_prompts
from raytune_ft.pipeline.store import RunStore
from raytune_ft.pipeline.time_limits import continued
from raytune_ft.stage.base import Stage, StageTask
from raytune_ft.stage.folder import FORMAT
from raytune_ft.stage.references import with_paths
from raytune_ft.training.stage import TrainingStage

_KEY_LENGTH = 16
_KEY_VERSION = 2  # raise it when the same settings come to give another result


def plan_tasks(job: Job, store: RunStore, formats: Mapping[str, int] | None = None) -> dict[str, StageTask]:
    """A stage that format 1 began in this folder keeps that key. `formats` decides it for the stages that it names."""
    commits.known.update(store.commits_in_use())
    source = identity.pin(job.model)
    source_key = identity.fingerprint(source)[:_KEY_LENGTH]
    tasks: dict[str, StageTask] = {}
    for name, stage in job.stages.items():
        parent = tasks[stage.parent] if stage.parent and stage.parent != JOB_MODEL else None
        start_key = parent.key if parent else source_key
        used = {other: tasks[other] for other in stages_named_in(stage) if other != JOB_MODEL}
        by_key = {JOB_MODEL: source_key} | {other: task.key for other, task in used.items()}
        fingerprint = _key(with_paths(stage, {one: path_of_stage(key) for one, key in by_key.items()}), job, start_key)
        former = None
        if parent is None or parent.format == 1:
            former = keys.key_in_use(stage, job, start_key, fingerprint, store, (formats or {}).get(name))
        tasks[name] = StageTask(
            name=name,
            key=former or fingerprint,
            folder=store.stage_folder(name, former or fingerprint),
            source=source,
            start=source.at(parent.folder.model) if parent else source,
            start_key=start_key,
            parent=parent.folder if parent else None,
            uses={other: task.folder for other, task in used.items()},
            scores=store.scores,
            seed=job.seed,
            fast=job.speed == "auto",
            workers=job.resources.workers if stage.trains or stage.distributed else 1,
            gpu_memory_gb=job.resources.gpu_memory_gb,
            job_name=job.name,
            format=1 if former else FORMAT,
            fingerprint=fingerprint,
            data_fingerprints=None
            if any(job.stages[other].kind == "generate" for other in used)
            else stage.data_fingerprints(),
            plug_ins=plugins.Parcel.of(value for value in nested_values(stage) if isinstance(value, str)),
        )
        if parent and stage.kind == "export":  # it is scored by its parent's rewards
            tasks[name] = replace(tasks[name], plug_ins=parent.plug_ins)
        tasks[name] = continued(tasks[name], stage, store)
        if isinstance(stage, TrainingStage) and (lost := _lost_best(stage, tasks[name])):
            raise InputError(
                f"{job.where(('stages', name, 'keep_best'))}: stage {name} was finished without keep_best, so its best "
                f"model ({lost}) was not kept. Write `keep_best: false` to go on with its last model, or delete "
                f"{store.shown(tasks[name].folder.path)} to train it again"
            )
    return {
        name: replace(task, commits=dict(commits.known), earlier_prompts=earlier_prompts(job, tasks, name))
        for name, task in tasks.items()
    }


def _lost_best(stage: TrainingStage, task: StageTask) -> str | None:
    """`keep_best` is outside the key, so turning it on doesn't make a finished stage run again."""
    if not stage.keep_best or (task.format == 1 and type(stage).model_fields["keep_best"].default):
        return None  # such a stage may be older than the setting
    if (result := task.folder.result(require_files=False)) is None or result.best:
        return None
    best, lost = stage.selection_metric(result.metrics), None
    for row in read_rows(task.folder.evaluations):
        if row["step"] and best and (earlier := stage.selection_metric(row)) and earlier.beats(best):
            best, lost = earlier, f"step {row['step']}, {earlier.metric} {earlier.value:.4g}"
    return lost


def _key(stage: Stage, job: Job, start_key: str) -> str:
    settings = stage.identity(job.resources.workers)
    settings = without_secrets(settings) if is_users(stage.kind) else settings
    return digest_of([_KEY_VERSION, kinds.fingerprint(stage.kind), settings, job.seed, start_key])[:_KEY_LENGTH]

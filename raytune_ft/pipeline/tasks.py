"""Gives each stage of a job its key, its folder and its starting model."""

from raytune_ft.core import plugins
from raytune_ft.core.digests import digest_of
from raytune_ft.models import identity
from raytune_ft.pipeline.job import JOB_MODEL, Job
from raytune_ft.pipeline.store import RunStore
from raytune_ft.pipeline.time_limits import continued
from raytune_ft.stages.base import Stage, StageTask

_KEY_LENGTH = 16


def plan_tasks(job: Job, store: RunStore) -> dict[str, StageTask]:
    source = identity.pin(job.model)
    source_key = identity.fingerprint(source)[:_KEY_LENGTH]
    tasks: dict[str, StageTask] = {}
    for name, stage in job.stages.items():
        parent = tasks[stage.parent] if stage.parent and stage.parent != JOB_MODEL else None
        start_key = parent.key if parent else source_key
        key = _key(stage, job, start_key)
        tasks[name] = StageTask(
            name=name,
            key=key,
            folder=store.stage_folder(name, key),
            source=source,
            start=source.at(parent.folder.model) if parent else source,
            start_key=start_key,
            parent=parent.folder if parent else None,
            scores=store.scores,
            seed=job.seed,
            fast=job.speed == "auto",
            workers=job.resources.workers if stage.trains else 1,
            gpu_memory_gb=job.resources.gpu_memory_gb,
            job_name=job.name,
        )
        tasks[name] = continued(tasks[name], stage, store)
    return tasks


def _key(stage: Stage, job: Job, start_key: str) -> str:
    kind = plugins.fingerprint(stage.kind) if plugins.is_plugin(stage.kind) else stage.kind
    return digest_of([kind, stage.identity(job.resources.workers), job.seed, start_key])[:_KEY_LENGTH]

"""Runs those stages of a job that aren't done yet."""

from collections.abc import Mapping
from typing import Any

from raytune_ft.config.job import Job
from raytune_ft.core.errors import InputError, did_you_mean
from raytune_ft.launch.session import Session, Watcher
from raytune_ft.pipeline.status import run_status
from raytune_ft.pipeline.store import RunStore
from raytune_ft.pipeline.tasks import plan_tasks
from raytune_ft.stage.base import StageTask


def run_job(job: Job, store: RunStore, only: str | None = None, watcher: Watcher | None = None) -> dict[str, Any]:
    """Returns what `status` would show."""
    tasks = plan_tasks(job, store)
    if only is not None and only not in tasks:
        raise InputError(f"the job has no stage '{only}'; {did_you_mean(only, tasks)}")
    with Session.open(job, store, watcher) as session:
        store.record()  # refuses a folder of a newer format before anything is written
        tasks = plan_tasks(job, store)  # only under the lock is it known which stage folders the run has
        chosen = tasks if only is None else _single_stage(job, tasks, only)
        to_run = {name: task for name, task in chosen.items() if task.folder.result() is None}
        for name in chosen:
            if name not in to_run:
                session.watcher.reused(tasks[name])
        if to_run:
            session.start(to_run)
        store.record_job(job, tasks)  # only now, so that a job that was refused doesn't hide the last good one
        for name, task in to_run.items():
            session.run(job.stages[name], task)
    return run_status(store)


def _single_stage(job: Job, tasks: Mapping[str, StageTask], name: str) -> dict[str, StageTask]:
    parent = tasks[name].parent
    if parent and parent.result() is None:
        raise InputError(
            f"stage {name} starts from {job.stages[name].parent}, which is not done with the job's present settings; "
            "run that first, or leave out --stage"
        )
    return {name: tasks[name]}

"""A run: the stages of a job that aren't done yet, in order."""

from raytune_ft.core.errors import InputError, did_you_mean
from raytune_ft.pipeline.executor import Executor
from raytune_ft.pipeline.tasks import plan_tasks
from raytune_ft.stage.base import StageTask


def run_job(executor: Executor, only: str | None = None) -> dict[str, StageTask]:
    """Returns every stage's task. The caller holds the store's lock."""
    job, store = executor.job, executor.store
    store.record()  # refuses a folder of a newer format before anything is written
    tasks = plan_tasks(job, store)
    if only is not None:
        if only not in tasks:
            raise InputError(f"the job has no stage '{only}'; {did_you_mean(only, tasks)}")
        for other in (job.stages[only].parent, *tasks[only].uses):
            if other in tasks and tasks[other].folder.result() is None:
                raise InputError(
                    f"stage {only} {'needs' if other in tasks[only].uses else 'starts from'} {other}, which is not "
                    "done with the job's present settings; run that first, or leave out --stage"
                )
    to_run = {}
    for name in tasks if only is None else [only]:
        if tasks[name].folder.result() is None:
            to_run[name] = tasks[name]
        else:
            executor.watcher.note(f"{name}: already done")
    if to_run:
        executor.start(to_run)
    store.record_job(job, tasks)  # only now, so that a job that was refused doesn't hide the last good one
    for name, task in to_run.items():
        executor.run(job.stages[name], task)
    return tasks

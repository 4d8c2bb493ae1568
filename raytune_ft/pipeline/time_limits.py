"""A stage that `max_minutes` ended trains on when it is given more time.

It does so under a new key. So the shorter model stays as it is, with all that was built on it, and the later stages run
again.
"""

from dataclasses import replace

from raytune_ft.core.digests import digest_of
from raytune_ft.pipeline.store import RunStore
from raytune_ft.stage.base import Stage, StageTask
from raytune_ft.training.stage import TrainingStage


def continuation_key(key: str) -> str:
    return digest_of([key, "continued"])[: len(key)]


def continued(task: StageTask, stage: Stage, store: RunStore) -> StageTask:
    """The task itself, or the one that goes on from where its time ran out."""
    if not isinstance(stage, TrainingStage) or (seconds := task.folder.cut_short_after()) is None:
        return task
    key, limit = continuation_key(task.key), stage.train.max_minutes
    folder = store.stage_folder(task.name, key)
    if limit is not None and limit * 60 <= seconds and folder.result() is None:
        return task
    return continued(replace(task, key=key, folder=folder, continues=task.folder), stage, store)

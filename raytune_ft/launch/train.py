"""Runs one stage with Ray Train, and again where a worker was lost."""

import logging
import os
import shutil
import threading
import uuid
from collections.abc import Callable
from typing import Any

from ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator import get_or_create_autoscaling_coordinator
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from raytune_ft.core.errors import InputError, Interrupted, RunError
from raytune_ft.launch.actors import Pools
from raytune_ft.launch.placement import Placement
from raytune_ft.launch.worker import Attempt, release_workers
from raytune_ft.stages.base import Stage, StageTask
from raytune_ft.stages.failures import MEMORY_ADVICE

logger = logging.getLogger(__name__)
_TICK_SECONDS = 0.2


def run_stage(
    stage: Stage,
    task: StageTask,
    placement: Placement,
    pools: Pools,
    *,
    max_failures: int,
    should_stop: Callable[[], bool],
) -> dict[str, Any]:
    """Returns the stage's record. `should_stop` is asked several times a second; a yes ends in Interrupted."""
    settings = stage.model_dump(mode="json", by_alias=True)
    try:
        for lost in range(max_failures + 1):
            task.folder.start_attempt()
            attempt = Attempt(settings, task, placement, pools, task.folder.path / f".attempt-{uuid.uuid4().hex[:8]}")
            error, failure = _try_once(attempt, should_stop)
            if result := task.folder.result():
                return result
            if failure:  # the stage's own error would only repeat
                logger.error("stage %s failed:\n%s", task.name, failure["traceback"])
                kind = InputError if failure["bad_input"] else RunError
                raise kind(f"stage {task.name} failed: {failure['message']}")
            if error is None or should_stop():
                raise Interrupted
            logger.warning("stage %s lost a worker (%d of %d allowed): %s", task.name, lost + 1, max_failures, error)
            if "running low on memory" in str(error):
                raise RunError(f"stage {task.name} failed: it ran out of memory. {MEMORY_ADVICE}")
        raise RunError(
            f"stage {task.name} failed: a worker was killed {max_failures + 1} time(s), more than "
            f"resources.max_failures allows. The usual cause is running out of memory. {MEMORY_ADVICE}"
        )
    except Exception as error:
        task.folder.update_progress(state="failed", error=str(error))
        raise
    except BaseException:
        task.folder.update_progress(state="interrupted")
        raise


def _try_once(attempt: Attempt, should_stop: Callable[[], bool]) -> tuple[BaseException | None, dict[str, Any] | None]:
    errors: list[BaseException] = []

    def fit() -> None:
        try:
            get_or_create_autoscaling_coordinator()  # so that it starts beside the controller, and not after it
            _trainer(attempt).fit()
        except BaseException as error:
            errors.append(error)

    for stale in attempt.folder.parent.glob(".attempt-*"):
        shutil.rmtree(stale, ignore_errors=True)
    attempt.folder.mkdir()
    thread = threading.Thread(target=fit, daemon=True)  # on the main thread, fit() takes over SIGINT and can exit 0
    thread.start()
    while thread.is_alive():
        if should_stop():
            attempt.request_stop()
        thread.join(_TICK_SECONDS)
    failure = attempt.failure()
    if errors:
        release_workers(attempt.task.folder.path)
    shutil.rmtree(attempt.folder, ignore_errors=True)
    return next(iter(errors), None), failure


def _trainer(attempt: Attempt) -> DataParallelTrainer:
    placement, workers = attempt.placement, attempt.task.workers
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, int(placement.cpus)))
    options = {
        "scaling_config": ScalingConfig(
            num_workers=workers,
            use_gpu=bool(placement.gpus),
            resources_per_worker={"CPU": placement.cpus} | ({"GPU": placement.gpus} if placement.gpus else {}),
        ),
        "run_config": RunConfig(
            name=f"{attempt.task.name}{attempt.folder.name}",
            storage_path=str(attempt.folder),
            failure_config=FailureConfig(max_failures=0),
            worker_runtime_env={"env_vars": {"OMP_NUM_THREADS": threads}},
        ),
    }
    if workers == 1:  # no process group is needed, and Ray's controller then starts without importing torch
        return _without_idle_helpers(DataParallelTrainer(attempt.work, **options))
    from ray.train.torch import TorchTrainer

    return _without_idle_helpers(TorchTrainer(attempt.work, **options))


def _without_idle_helpers(trainer: DataParallelTrainer) -> DataParallelTrainer:
    """Each would cost a process. We give Ray no data sets, and the cleaner waits 12 s for a dashboard to answer.

    `release_workers` does the cleaner's job.
    """
    idle = (DatasetsCallback, PlacementGroupCleanerCallback)
    callbacks = [callback for callback in trainer._create_default_callbacks() if not isinstance(callback, idle)]
    trainer._create_default_callbacks = lambda: callbacks
    return trainer

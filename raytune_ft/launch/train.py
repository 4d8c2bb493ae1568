"""The Ray Train run of one stage, with retries where a worker was lost."""

import logging
import math
import os
import shutil
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from raytune_ft.core.errors import InputError, Interrupted, RunError
from raytune_ft.core.threads import Paced
from raytune_ft.launch import ray_compat
from raytune_ft.launch.worker import Attempt, Failure, RunResources
from raytune_ft.pipeline.executor import recording_failure
from raytune_ft.pipeline.inputs import Inputs
from raytune_ft.stage.base import Stage, StageTask
from raytune_ft.stage.failures import MEMORY_ADVICE
from raytune_ft.training.stage import TrainingStage

logger = logging.getLogger(__name__)
_TICK_SECONDS = 0.2
_PATIENCE_SECONDS = 10


def fit_stage(
    stage: Stage,
    task: StageTask,
    resources: RunResources,
    max_failures: int,
    should_stop: Callable[[], bool],
    *,
    is_the_only_one: bool = False,
) -> None:
    """Returns once the stage has a result. `should_stop` is asked several times a second; a yes ends in Interrupted.

    The only stage under way can be given up while it waits for a node, since Ray frees all when the driver leaves.
    """
    settings, store = stage.model_dump(mode="json", by_alias=True), resources.store
    lost, lacking = 0, set[str]()
    with recording_failure(store, task):
        while lost <= max_failures:
            task.folder.start_attempt(lost)
            store.send_progress(task.folder)
            inputs = Inputs.gather(stage, task, store, lacking) if resources.on_cluster else Inputs()
            channel = resources.channel(task.key).below(uuid.uuid4().hex)
            attempt = Attempt(settings, isinstance(stage, TrainingStage), task, inputs, resources, channel)
            error, failures = _try_once(attempt, should_stop, _PATIENCE_SECONDS if is_the_only_one else math.inf)
            store.storage.require_held()
            store.fetch_outcome(task.folder)
            if task.folder.result() is not None:
                return
            if unseen := {path for failure in failures for path in failure.lacking} - lacking:
                logger.info("stage %s: a node lacks %s, so the run gets a copy", task.name, ", ".join(sorted(unseen)))
                lacking |= unseen
                continue
            if failures:  # the stage's own error would only repeat
                logger.error("stage %s failed:\n%s", task.name, failures[0].traceback)
                kind = InputError if failures[0].bad_input else RunError
                raise kind(f"stage {task.name} failed: {failures[0].message}")
            if error is None or should_stop():
                raise Interrupted
            lost += 1
            logger.warning("stage %s lost a worker (%d of %d allowed): %s", task.name, lost, max_failures, error)
            if "running low on memory" in str(error):
                raise RunError(f"stage {task.name} failed: it ran out of memory. {MEMORY_ADVICE}")
        cause = "causes are lost nodes and" if resources.on_cluster else "cause is"
        raise RunError(
            f"stage {task.name} failed: a worker was killed {lost} time(s), more than "
            f"resources.max_failures allows. The usual {cause} running out of memory. {MEMORY_ADVICE}"
        )


def _try_once(
    attempt: Attempt, should_stop: Callable[[], bool], patience: float
) -> tuple[BaseException | None, list[Failure]]:
    errors: list[BaseException] = []
    task, resources = attempt.task, attempt.resources
    scratch = task.folder.path / f".attempt-{uuid.uuid4().hex[:8]}"  # for Ray Train's controller, on this node

    def fit() -> None:
        try:
            ray_compat.fit_without_idle_helpers(_trainer(attempt, scratch))
        except BaseException as error:
            errors.append(error)

    for stale in scratch.parent.glob(".attempt-*"):
        shutil.rmtree(stale, ignore_errors=True)
    scratch.mkdir()
    attempt.channel.put("command", "run")
    thread = threading.Thread(target=fit, daemon=True)  # on the main thread, fit() takes over SIGINT and can exit 0
    polling, stopped_at = Paced(lambda: resources.store.fetch_progress(task.folder)), math.inf
    try:
        thread.start()
        while thread.is_alive() and (time.monotonic() - stopped_at < patience or attempt.has_begun()):
            if should_stop() and stopped_at == math.inf:
                attempt.channel.put("command", "stop")
                stopped_at = time.monotonic()
                logger.info("asked stage %s to stop", task.name)
            polling.tick()
            thread.join(_TICK_SECONDS)
        if errors:
            resources.release_workers(task.key)
        return next(iter(errors), None), attempt.failures()
    finally:
        attempt.channel.clear()
        shutil.rmtree(scratch, ignore_errors=True)


def _trainer(attempt: Attempt, scratch: Path) -> DataParallelTrainer:
    placement, workers = attempt.resources.placement, attempt.task.workers
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, int(placement.cpus)))
    options = {
        "scaling_config": ScalingConfig(
            num_workers=workers,
            use_gpu=bool(placement.gpus),
            resources_per_worker={"CPU": placement.cpus} | ({"GPU": placement.gpus} if placement.gpus else {}),
        ),
        "run_config": RunConfig(
            name=f"{attempt.task.name}{scratch.name}",
            storage_path=str(scratch),
            failure_config=FailureConfig(max_failures=0),
            worker_runtime_env={"env_vars": {**placement.env_vars, "OMP_NUM_THREADS": threads}},
        ),
    }
    if workers == 1:  # no process group is needed, and Ray's controller then starts without importing torch
        return DataParallelTrainer(attempt.work, **options)
    from ray.train.torch import TorchTrainer

    from raytune_ft.launch.rendezvous import torch_config

    train = attempt.settings.get("train")  # a user's own stage may have none, or mean something else by it
    config = torch_config(train if isinstance(train, dict) else {})
    return TorchTrainer(attempt.work, torch_config=config, **options)

"""Runs one stage with Ray Train, and again where a worker was lost."""

import logging
import math
import os
import shutil
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator import get_or_create_autoscaling_coordinator
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from raytune_ft.core.errors import InputError, Interrupted, RunError
from raytune_ft.core.files import NO_ROOM
from raytune_ft.core.threads import Paced
from raytune_ft.launch.worker import Attempt, RunResources
from raytune_ft.pipeline.inputs import Inputs
from raytune_ft.pipeline.store import RunStore
from raytune_ft.stage.base import Stage, StageTask
from raytune_ft.stage.failures import MEMORY_ADVICE, explain
from raytune_ft.storage.base import TakenOver

logger = logging.getLogger(__name__)
_TICK_SECONDS = 0.2
_PATIENCE_SECONDS = 10


def run_stage(
    stage: Stage,
    task: StageTask,
    run_resources: RunResources,
    *,
    max_failures: int,
    should_stop: Callable[[], bool],
    is_the_only_one: bool = False,
) -> dict[str, Any]:
    """Returns the stage's record. `should_stop` is asked several times a second; a yes ends in Interrupted.

    The only stage under way can be given up while it waits for a node, since Ray frees all when the driver leaves.
    """
    settings, store = stage.model_dump(mode="json", by_alias=True), run_resources.store
    lost, lacking = 0, set[str]()
    try:
        while lost <= max_failures:
            task.folder.start_attempt(lost)
            store.send_progress(task.folder)
            inputs = Inputs.gather(stage, task, store, lacking) if run_resources.on_cluster else Inputs()
            attempt = Attempt(
                settings, task, inputs, run_resources, run_resources.channel(task.key).below(uuid.uuid4().hex)
            )
            error, failures = _try_once(attempt, should_stop, _PATIENCE_SECONDS if is_the_only_one else math.inf)
            store.storage.require_held()
            store.fetch_outcome(task.folder)
            if result := task.folder.result():
                return result
            if unseen := {path for failure in failures for path in failure["lacking"]} - lacking:
                logger.info("stage %s: a node lacks %s, so the run gets a copy", task.name, ", ".join(sorted(unseen)))
                lacking |= unseen
                continue
            if failures:  # the stage's own error would only repeat
                logger.error("stage %s failed:\n%s", task.name, failures[0]["traceback"])
                kind = InputError if failures[0]["bad_input"] else RunError
                raise kind(f"stage {task.name} failed: {failures[0]['message']}")
            if error is None or should_stop():
                raise Interrupted
            lost += 1
            logger.warning("stage %s lost a worker (%d of %d allowed): %s", task.name, lost, max_failures, error)
            if "running low on memory" in str(error):
                raise RunError(f"stage {task.name} failed: it ran out of memory. {MEMORY_ADVICE}")
        cause = "causes are lost nodes and" if run_resources.on_cluster else "cause is"
        raise RunError(
            f"stage {task.name} failed: a worker was killed {lost} time(s), more than "
            f"resources.max_failures allows. The usual {cause} running out of memory. {MEMORY_ADVICE}"
        )
    except TakenOver:
        raise
    except Exception as error:
        _note_the_end(store, task, state="failed", error=explain(error))
        if getattr(error, "errno", None) in NO_ROOM:
            raise RunError(f"stage {task.name} failed: {explain(error)}") from error
        raise
    except BaseException:
        _note_the_end(store, task, state="interrupted")
        raise


def _note_the_end(store: RunStore, task: StageTask, **progress: str) -> None:
    with suppress(OSError, RunError):  # a full disk or a lost storage must not hide why it ended
        task.folder.update_progress(**progress)
        store.send_progress(task.folder)


def _try_once(
    attempt: Attempt, should_stop: Callable[[], bool], patience: float
) -> tuple[BaseException | None, list[dict[str, Any]]]:
    errors: list[BaseException] = []
    task, run_resources = attempt.task, attempt.run_resources
    scratch = task.folder.path / f".attempt-{uuid.uuid4().hex[:8]}"  # for Ray Train's controller, on this node

    def fit() -> None:
        try:
            get_or_create_autoscaling_coordinator()  # so that it starts beside the controller, and not after it
            _trainer(attempt, scratch).fit()
        except BaseException as error:
            errors.append(error)

    for stale in scratch.parent.glob(".attempt-*"):
        shutil.rmtree(stale, ignore_errors=True)
    scratch.mkdir()
    attempt.order("go")
    thread = threading.Thread(target=fit, daemon=True)  # on the main thread, fit() takes over SIGINT and can exit 0
    news, stopped_at = Paced(lambda: run_resources.store.fetch_progress(task.folder)), math.inf
    try:
        thread.start()
        while thread.is_alive() and (time.monotonic() - stopped_at < patience or attempt.has_begun()):
            if should_stop() and stopped_at == math.inf:
                attempt.order("stop")
                stopped_at = time.monotonic()
                logger.info("asked stage %s to stop", task.name)
            news.tick()
            thread.join(_TICK_SECONDS)
        if errors:
            run_resources.release_workers(task.key)
        return next(iter(errors), None), attempt.failures()
    finally:
        attempt.channel.clear()
        shutil.rmtree(scratch, ignore_errors=True)


def _trainer(attempt: Attempt, scratch: Path) -> DataParallelTrainer:
    placement, workers = attempt.run_resources.placement, attempt.task.workers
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
            worker_runtime_env={"env_vars": {"OMP_NUM_THREADS": threads}},
        ),
    }
    if workers == 1:  # no process group is needed, and Ray's controller then starts without importing torch
        return _without_idle_helpers(DataParallelTrainer(attempt.work, **options))
    from ray.train.torch import TorchTrainer

    from raytune_ft.launch.rendezvous import torch_config

    train = attempt.settings.get("train")  # a user's own stage may have none, or mean something else by it
    config = torch_config(train if isinstance(train, dict) else {})
    return _without_idle_helpers(TorchTrainer(attempt.work, torch_config=config, **options))


def _without_idle_helpers(trainer: DataParallelTrainer) -> DataParallelTrainer:
    """Each would cost a process. We give Ray no data sets, and the cleaner waits 12 s for a dashboard to answer.

    `release_workers` does the cleaner's job.
    """
    idle = (DatasetsCallback, PlacementGroupCleanerCallback)
    callbacks = [callback for callback in trainer._create_default_callbacks() if not isinstance(callback, idle)]
    trainer._create_default_callbacks = lambda: callbacks
    return trainer

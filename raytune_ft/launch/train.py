"""Runs stages on Ray Train workers, which stay warm from one to the next, with retries where a worker was lost."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from raytune_ft.core.errors import InputError, Interrupted, RunError
from raytune_ft.core.registry import is_users
from raytune_ft.core.threads import Paced
from raytune_ft.launch.worker import Attempt, Failure, RunResources
from raytune_ft.launch.worker_group import ProcessGroup, WorkerGroup
from raytune_ft.pipeline.executor import recording_failure
from raytune_ft.pipeline.inputs import Inputs
from raytune_ft.stage.base import Stage, StageTask
from raytune_ft.stage.failures import MEMORY_ADVICE
from raytune_ft.training.stage import TrainingStage

logger = logging.getLogger(__name__)
_TICK_SECONDS = 0.1
# These patch modules or set global flags, which would then change the next stage's result.
_CHANGE_THE_PROCESS = ("use_liger_kernel", "use_vllm", "torch_compile", "fsdp", "deepspeed", "full_determinism", "tf32")


@dataclass
class StageRunner:
    """Holds its workers' resources until it is closed."""

    resources: RunResources
    owner: str  # names its Ray Train runs and their control channel
    max_failures: int
    patience: float = math.inf  # how long a request to stop waits for workers that have no node yet
    _group: WorkerGroup | None = field(default=None, init=False)

    def run(self, stage: Stage, task: StageTask, should_stop: Callable[[], bool]) -> None:
        """Returns once the stage has a result. `should_stop` is polled, and a yes ends in Interrupted."""
        settings, store = stage.model_dump(mode="json", by_alias=True), self.resources.store
        lost, lacking = 0, set[str]()
        with recording_failure(store, task):
            while lost <= self.max_failures:
                task.folder.start_attempt(lost)
                store.send_progress(task.folder)
                inputs = Inputs.gather(stage, task, store, lacking) if self.resources.on_cluster else Inputs()
                attempt = Attempt(settings, isinstance(stage, TrainingStage), task, inputs)
                error, failures = self._try_once(attempt, should_stop)
                store.storage.require_held()
                store.fetch_outcome(task.folder)
                if task.folder.result() is not None:
                    if _may_change_the_process(stage):
                        self.close()
                    return
                if unseen := {path for failure in failures for path in failure.lacking} - lacking:
                    logger.info(
                        "stage %s: a node lacks %s, so the run gets a copy", task.name, ", ".join(sorted(unseen))
                    )
                    lacking |= unseen
                    continue
                if failures:  # the stage's own error would only repeat
                    logger.error("stage %s failed:\n%s", task.name, failures[0].traceback)
                    kind = InputError if failures[0].bad_input else RunError
                    raise kind(f"stage {task.name} failed: {failures[0].message}")
                if error is None or should_stop():
                    raise Interrupted
                lost += 1
                logger.warning(
                    "stage %s lost a worker (%d of %d allowed): %s", task.name, lost, self.max_failures, error
                )
                if "running low on memory" in str(error):
                    raise RunError(f"stage {task.name} failed: it ran out of memory. {MEMORY_ADVICE}")
            cause = "causes are lost nodes and" if self.resources.on_cluster else "cause is"
            raise RunError(
                f"stage {task.name} failed: a worker was killed {lost} time(s), more than "
                f"resources.max_failures allows. The usual {cause} running out of memory. {MEMORY_ADVICE}"
            )

    def close(self, *, wait: bool = True) -> None:
        group, self._group = self._group, None
        if group:
            group.close(wait=wait)

    def _try_once(
        self, attempt: Attempt, should_stop: Callable[[], bool]
    ) -> tuple[BaseException | None, list[Failure]]:
        """Ray Train's error, and the workers' own, earliest first. Killed workers leave none."""
        task, group = attempt.task, self._group_for(ProcessGroup.of(attempt))
        channel = group.submit(attempt)
        polling, stopped_at = Paced(lambda: self.resources.store.fetch_progress(task.folder)), math.inf
        reusable: list[bool] = []
        try:
            while len(reusable) < task.workers and (
                time.monotonic() - stopped_at < self.patience or group.has_started()
            ):
                if should_stop() and stopped_at == math.inf:
                    channel.put("stop", True)
                    stopped_at = time.monotonic()
                    logger.info("asked stage %s to stop", task.name)
                polling.tick()
                if not group.is_alive(after=_TICK_SECONDS):
                    break
                reusable = channel.all("reusable")
            return group.error, sorted(channel.all("failure"))
        finally:
            channel.clear()
            if not (is_idle := len(reusable) == task.workers) or not all(reusable):
                self.close(wait=is_idle)

    def _group_for(self, process_group: ProcessGroup) -> WorkerGroup:
        if self._group and not (self._group.process_group == process_group and self._group.is_alive()):
            self.close()
        self._group = self._group or WorkerGroup(self.resources, self.owner, process_group)
        return self._group


def _may_change_the_process(stage: Stage) -> bool:
    if is_users(stage.kind):
        return True
    return isinstance(stage, TrainingStage) and any(stage.train.get(name) is not None for name in _CHANGE_THE_PROCESS)

"""What a run and a sweep both need around their stages: the folder's lock, the log, signals, Ray and its actors."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raytune_ft.config.job import Job
from raytune_ft.core.masking import MaskingFormatter
from raytune_ft.launch.page import renew_page
from raytune_ft.launch.placement import Placement
from raytune_ft.launch.runtime import Runtime
from raytune_ft.launch.signals import StopSignals
from raytune_ft.pipeline.store import RunStore
from raytune_ft.stage.base import Stage, StageTask

if TYPE_CHECKING:
    from raytune_ft.launch.worker import RunResources


class Watcher:
    """Is told how a run goes. This one ignores it all; the terminal's shows it."""

    def quiet(self, log: Path) -> AbstractContextManager[None]:
        """Is entered around all the work, to send what libraries print to the log."""
        return nullcontext()

    def checking(self) -> None: ...

    def checked(self, reports: Mapping[str, Mapping[str, Any]]) -> None: ...

    def waiting(self, message: str) -> None: ...

    def placed(self, placement: Placement, workers: int) -> None: ...

    def reused(self, task: StageTask) -> None: ...

    def running(self, task: StageTask, stopping: bool) -> None:
        """Called several times a second."""

    def finished(self, task: StageTask) -> None: ...

    def warn(self, message: str) -> None: ...

    def searching(self, sweep: Mapping[str, Any], stopping: bool) -> None:
        """Called about once a second, with the sweep's status."""

    def searched(self) -> None: ...


@dataclass
class Session:
    job: Job
    store: RunStore
    watcher: Watcher
    _stack: ExitStack
    signals: StopSignals = field(default_factory=StopSignals)
    run_resources: "RunResources" = field(init=False)
    _has_worked: bool = False

    @classmethod
    @contextmanager
    def open(cls, job: Job, store: RunStore, watcher: Watcher | None = None) -> Iterator["Session"]:
        """Quick: nothing heavy happens before `start`, so a run with nothing left to do ends at once."""
        with ExitStack() as stack:
            session = cls(job, store, watcher or Watcher(), stack)
            stack.enter_context(session.signals.caught())
            stack.enter_context(store.locked())
            stack.callback(session._renew_page)
            stack.enter_context(_logging_to(store))
            stack.enter_context(session.watcher.quiet(store.log))
            yield session

    def start(self, to_run: Mapping[str, StageTask], runs_at_once: int = 1, variants: Sequence[Job] = ()) -> None:
        """Checks every stage that will run, while Ray starts. `variants` are the jobs that a sweep makes of it."""
        self.watcher.checking()
        self.store.storage.sign()
        runtime = self._stack.enter_context(
            Runtime(self.store.log, self.store.shown(self.store.path), [self.job, *variants])
        )
        from raytune_ft.pipeline.checks import check_stages

        # What an earlier release finished stays done, whatever today's checks would say of it.
        to_check = {name: task for name, task in to_run.items() if task.format != 1 or not task.folder.result()}
        if runtime.is_private:
            self.watcher.checked(check_stages(self.job, to_check))
            runtime.connect()
        else:  # the driver's own device says nothing of the workers'
            from raytune_ft.launch.capacity import likely_device
            from raytune_ft.launch.nodes import require_shared

            runtime.connect()
            require_shared(self.store)
            resources = self.job.resources.model_copy(update={"device": likely_device(self.job.resources)})
            self.watcher.checked(check_stages(self.job.model_copy(update={"resources": resources}), to_check))
        self._start_actors(runtime, to_run, runs_at_once)
        self._has_worked = True

    def run(self, stage: Stage, task: StageTask) -> dict[str, Any]:
        if result := task.folder.result():
            return result
        from raytune_ft.launch.train import run_stage

        def should_stop() -> bool:
            stopping = self.signals.received is not None
            self.watcher.running(task, stopping)
            return stopping

        try:
            with self.signals.deferred():
                failures = self.job.resources.max_failures
                return run_stage(
                    stage,
                    task,
                    self.run_resources,
                    max_failures=failures,
                    should_stop=should_stop,
                    is_the_only_one=True,
                )
        finally:
            self.watcher.finished(task)

    def _renew_page(self) -> None:
        renew_page(self.store, self.watcher.warn, has_worked=self._has_worked)

    def _start_actors(self, runtime: Runtime, to_run: Collection[str], runs_at_once: int) -> None:
        from raytune_ft.launch.actors import Pools
        from raytune_ft.launch.capacity import find_room
        from raytune_ft.launch.reward_models import RewardModels
        from raytune_ft.launch.worker import RunResources

        resources, models = self.job.resources, RewardModels(self.job, to_run)
        placement = find_room(
            resources,
            is_private=runtime.is_private,
            runs=runs_at_once,
            on_wait=self.watcher.waiting,
            beside=models.shares,
            room_left=models.room_left,
        )
        self.watcher.placed(placement, resources.workers)
        needed = {pool for name in to_run for pool in self.job.stages[name].pools}
        pools = models.start_beside(Pools.start(needed, resources, placement), placement)
        self.run_resources = RunResources(self.store, placement, pools, on_cluster=not runtime.is_private)


@contextmanager
def _logging_to(store: RunStore) -> Iterator[None]:
    logger, handler = logging.getLogger("raytune_ft"), logging.FileHandler(store.log, encoding="utf-8")
    handler.setFormatter(MaskingFormatter("%(asctime)s %(name)s: %(message)s"))
    before = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        with suppress(OSError):  # a full disk
            handler.close()
        logger.setLevel(before[0])
        logger.propagate = before[1]

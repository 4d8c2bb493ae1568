"""The Ray executor: stages run with Ray Train, a sweep's trials with Ray Tune, and simulators and scorers in actors."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from raytune_ft.config.job import Job
from raytune_ft.launch.runtime import Runtime
from raytune_ft.pipeline.executor import Executor
from raytune_ft.stage.base import Stage, StageTask

if TYPE_CHECKING:
    from raytune_ft.launch.train import StageRunner
    from raytune_ft.pipeline.sweep.plan import SweepPlan
    from raytune_ft.pipeline.sweep.queue import TrialQueue

_PATIENCE_SECONDS = 10  # then a stage that waits for a node is given up, since Ray frees all when the driver leaves


@dataclass
class RayExecutor(Executor):
    """Ray is imported only once the runtime has set the environment that it reads."""

    _runner: "StageRunner" = field(init=False, repr=False)
    _stack: ExitStack = field(default_factory=ExitStack, init=False)

    def start(self, tasks: Mapping[str, StageTask], runs_at_once: int = 1, variants: Sequence[Job] = ()) -> None:
        self.watcher.note("Checking the data and starting Ray")
        self.store.storage.sign()
        runtime = Runtime(self.store.log, self.store.shown(self.store.path), [self.job, *variants])
        self._stack.enter_context(runtime)
        if runtime.is_private:
            self.check(tasks)  # while Ray starts
            runtime.connect()
        else:  # the driver's own device says nothing of the workers'
            from raytune_ft.launch.capacity import likely_device
            from raytune_ft.launch.nodes import require_shared

            runtime.connect()
            require_shared(self.store)
            self.check(tasks, likely_device(self.job.resources))
        self._start_actors(runtime, tasks, runs_at_once)
        self.has_started = True

    def search(self, plan: "SweepPlan", queue: "TrialQueue") -> None:
        from raytune_ft.launch.tune import search

        self._runner.close()  # the trials need its resources
        search(self, self._runner.resources, plan, queue)

    def close(self) -> None:
        self._stack.close()

    def _run(self, stage: Stage, task: StageTask) -> None:
        self._runner.run(stage, task, lambda: self.should_stop(task))

    def _start_actors(self, runtime: Runtime, tasks: Mapping[str, StageTask], runs_at_once: int) -> None:
        from raytune_ft.launch.actors import Pools
        from raytune_ft.launch.capacity import find_room
        from raytune_ft.launch.reward_models import RewardModels
        from raytune_ft.launch.train import StageRunner
        from raytune_ft.launch.worker import RunResources

        resources, models = self.job.resources, RewardModels(self.job, tasks)
        placement = find_room(
            resources,
            is_private=runtime.is_private,
            runs=runs_at_once,
            on_wait=self.watcher.note,
            beside=models.shares,
            room_left=models.room_left,
        )
        placement = replace(placement, env_vars=runtime.env_vars())
        share = f"{placement.gpus:g} GPU" if placement.gpus else f"{placement.cpus:g} CPU core(s)"
        self.watcher.note(f"Training on {placement.device.upper()}: {resources.workers} worker(s) with {share} each")
        needed = {pool for name in tasks for pool in self.job.stages[name].pools}
        pools = models.start_beside(Pools.start(needed, resources, placement), placement, self.store.storage)
        if runtime.is_the_callers:  # elsewhere they end when we disconnect
            self._stack.callback(pools.stop)
        shared = RunResources(self.store, placement, pools, on_cluster=not runtime.is_private)
        self._runner = StageRunner(shared, "stages", resources.max_failures, _PATIENCE_SECONDS)
        self._stack.callback(self._runner.close)

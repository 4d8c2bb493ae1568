"""Runs a sweep's trials on Ray Train workers that stay warm from the stages before the search to those after it."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace

from raytune_ft.core.errors import Interrupted
from raytune_ft.launch.train import StageRunner
from raytune_ft.pipeline.sweep.judging import final_value, rung_values
from raytune_ft.pipeline.sweep.ledger import State, Trial
from raytune_ft.pipeline.sweep.plan import SweepPlan
from raytune_ft.pipeline.sweep.queue import TrialQueue
from raytune_ft.pipeline.sweep.search import Suggest
from raytune_ft.stage.base import Stage, StageTask
from raytune_ft.stage.failures import explain

_IDLE_SECONDS = 60  # then unused workers give up their place, which another trial or job may be waiting for


class TrialRunner:
    """Each running trial has a thread of the driver. Hold `lock` to use the queue."""

    def __init__(
        self, plan: SweepPlan, queue: TrialQueue, first: StageRunner, at_once: int, suggest: Suggest | None
    ) -> None:
        self.lock = threading.RLock()
        self.is_interrupted = False
        self.error: BaseException | None = None  # of the sweep itself, not of a trial
        self.running = set[int]()  # trials' numbers
        self.turns = Counter[int]()  # how often each has been started
        self._plan, self._queue, self._suggest = plan, queue, suggest
        self._runners = [first, *(replace(first, owner=f"{first.owner}-{number}") for number in range(1, at_once))]
        self._idle = [(runner, time.monotonic()) for runner in reversed(self._runners)]  # warm ones last
        self._threads: list[threading.Thread] = []
        self._stage_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def start_trials(self) -> None:
        """On all idle workers. Each trains up to its next rung or to its end, and then starts the next itself."""
        while self._idle and not self.is_interrupted and (trial := self._queue.start_next(self._suggest)):
            job = self._plan.job_of(trial)
            chain = [(job.stages[task.name], task) for task in self._plan.chain(job)]
            thread = threading.Thread(target=self._run, args=(self._idle.pop()[0], trial, chain), daemon=True)
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
            thread.start()
            self.running.add(trial.number)
            self.turns[trial.number] += 1

    def release_unused(self) -> None:
        for runner, since in self._idle if self.running else ():
            if time.monotonic() - since > _IDLE_SECONDS:
                runner.close()

    def close(self, *, wait: bool) -> None:
        """With `wait`, trials that still run stop at a checkpoint, and the first workers stay for later stages."""
        with self.lock:
            self.is_interrupted = True
        for thread in self._threads if wait else ():
            thread.join()
        for runner in self._runners[1:] if wait else self._runners:
            runner.close(wait=wait)

    def _run(self, runner: StageRunner, trial: Trial, chain: list[tuple[Stage, StageTask]]) -> None:
        began, value, note, out_of_time = time.monotonic(), None, None, False
        state: State
        try:
            value = self._train(runner, trial, chain)
            state = "paused" if value is None else "done"
        except Interrupted:
            out_of_time = self._queue.is_out_of_time and not self.is_interrupted
            state = "stopped" if out_of_time else "pending"
        except Exception as error:  # one bad trial doesn't end the sweep
            state, note = "failed", explain(error)
        with self.lock:
            self._idle.insert(0 if state == "failed" else len(self._idle), (runner, time.monotonic()))
            self.running.remove(trial.number)
            trial.seconds += time.monotonic() - began
            try:
                self._queue.finish(trial, state, value, note, out_of_time=out_of_time)
                self.start_trials()
            except Exception as error:
                self.error, self.is_interrupted = error, True

    def _train(self, runner: StageRunner, trial: Trial, chain: list[tuple[Stage, StageTask]]) -> float | None:
        """Its final value, or None once it has paused."""
        *earlier, (stage, task) = chain
        for each in earlier:
            self._run_stage(runner, *each, self._should_stop)
        began_at, pauses = trial.last_rung, self._queue.pauses(trial)

        def note_rungs() -> None:
            found = rung_values(self._plan, self._queue.rungs(), task.folder, after=trial.last_rung)
            with self.lock:
                self._queue.note_rungs(trial, found)

        def should_stop() -> bool:
            if not pauses:  # paused trials are waiting to be compared with this one
                note_rungs()
            return self._should_stop()

        # A stage that was begun outside this sweep can have a rung behind it already, with or without its value.
        for rung in (*pauses, None):
            note_rungs()
            if pauses and trial.last_rung > began_at and task.folder.result() is None:
                return None
            task = replace(task, trial=trial.number, rungs=self._queue.rungs(pause_at=rung))
            try:
                self._run_stage(runner, stage, task, should_stop)
            except Interrupted:  # or paused
                if rung is None or self._should_stop():
                    raise
        note_rungs()
        return final_value(self._plan, task.folder)

    def _run_stage(self, runner: StageRunner, stage: Stage, task: StageTask, should_stop: Callable[[], bool]) -> None:
        with self._stage_locks[task.key]:  # trials can share a stage that the space changes
            if task.folder.result() is None:
                runner.run(stage, task, should_stop)

    def _should_stop(self) -> bool:
        return self.is_interrupted or self._queue.is_out_of_time

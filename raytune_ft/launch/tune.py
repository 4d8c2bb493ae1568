"""Runs a sweep's search as a Ray Tune experiment.

The ledger holds all the state. Each command starts the experiment afresh, and trials from before report their stored
evaluations again, so that Tune's folder holds the whole sweep. Workers never wait for Tune, which can be some turns
behind them while it starts an actor or writes its experiment.
"""

import logging
import os
import threading
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from raytune_ft.core.errors import InputError, RunError
from raytune_ft.core.threads import Paced
from raytune_ft.launch import searchers
from raytune_ft.launch.control_channel import ControlChannel
from raytune_ft.launch.train import StageRunner
from raytune_ft.launch.trainable import StageTrial, TensorBoardLogger
from raytune_ft.launch.trial import TrialRunner
from raytune_ft.pipeline.executor import Executor
from raytune_ft.pipeline.status import sweep_status
from raytune_ft.pipeline.sweep.judging import ranking_evaluations
from raytune_ft.pipeline.sweep.ledger import Trial
from raytune_ft.pipeline.sweep.plan import SweepPlan
from raytune_ft.pipeline.sweep.queue import TrialQueue

# A trial's actor only waits. Reserving a CPU for it could starve the workers that it waits for.
_TRIAL_ACTOR = {"memory": 1 << 20}
_TICK_SECONDS = 0.2
_ABORT_SECONDS = 10  # for Tune to let go of Ray


def search(executor: Executor, workers: StageRunner, plan: SweepPlan, queue: TrialQueue) -> None:
    fits = workers.resources.placement.room // executor.job.resources.workers
    at_once = min(fits, plan.sweep.concurrency or fits)
    name = plan.sweep.searcher
    suggest = None if name in ("random", "grid") else partial(searchers.suggest, name)
    runner = TrialRunner(plan, queue, workers, at_once, suggest)
    experiment = _Experiment(plan, queue, runner, workers.resources.channel("tune"), at_once)
    thread = threading.Thread(target=experiment.fit, daemon=True)  # on the main thread, fit() takes over SIGINT
    clock, is_alive = time.monotonic(), True

    def show() -> None:
        with runner.lock:
            status = sweep_status(plan.store, queue.ledger, driver_alive=True)
        executor.watcher.searching(status, is_alive and runner.is_interrupted)

    showing = Paced(show)  # the status reads every trial's files, on cores that CPU workers need
    with executor.signals.deferred():
        thread.start()
        try:
            while is_alive:
                thread.join(_TICK_SECONDS)
                now, is_alive = time.monotonic(), thread.is_alive()
                with runner.lock:
                    queue.ledger.seconds += now - clock
                    runner.is_interrupted |= executor.signals.received is not None
                    runner.release_unused()
                showing.tick()
                clock = now
            show()
        finally:
            executor.watcher.searched()
            runner.close(wait=not is_alive)
            thread.join(_ABORT_SECONDS)
        queue.save()
    if isinstance(runner.error, InputError | RunError | OSError):
        raise runner.error
    if runner.error:
        raise RunError(f"Ray Tune failed: {runner.error.__cause__ or runner.error}") from runner.error


@dataclass
class _Entry:
    """One of the ledger's trials, as Tune knows it."""

    trial: Trial
    trial_id: str
    is_active: bool = True  # it has an actor, or is about to get one
    has_ended: bool = False
    results: int = 0  # how many were sent to its actor
    step: int = 0  # of the last of them
    turns: int | None = None  # how many of the trial's turns those cover


class _Experiment(Searcher):
    """Hands Tune the queue's trials, and their results as they come."""

    def __init__(
        self, plan: SweepPlan, queue: TrialQueue, runner: TrialRunner, channel: ControlChannel, at_once: int
    ) -> None:
        super().__init__()
        self.runner, self.entries, self.is_over = runner, dict[str, _Entry](), False
        self._plan, self._queue, self._channel, self._at_once = plan, queue, channel, at_once

    def fit(self) -> None:
        log, ledger, store = logging.getLogger("ray.tune"), self._queue.ledger, self._plan.store
        level, folder = log.level, ledger.tune_folder(store.path)
        log.setLevel(logging.CRITICAL)  # it would print a traceback for each failed trial
        os.environ["RAY_AIR_NEW_OUTPUT"] = "0"  # the newer output prints even at verbose=0
        os.environ["TUNE_DISABLE_STRICT_METRIC_CHECKING"] = "1"  # a rung may have only the rung's metric
        os.environ["TUNE_MAX_PENDING_TRIALS_PG"] = str(self._at_once)  # or their actors would start one by one
        beside_the_driver = [{"ray.io/node-id": ray.get_runtime_context().get_node_id()}]
        room = tune.PlacementGroupFactory([_TRIAL_ACTOR], bundle_label_selector=beside_the_driver)
        try:
            with self.runner.lock:
                self.runner.start_trials()
            store.storage.remove(folder)
            tune.Tuner(
                tune.with_resources(tune.with_parameters(StageTrial, channel=self._channel), room),
                param_space=searchers.param_space(self._plan.sweep.space),
                tune_config=tune.TuneConfig(
                    metric=ledger.metric,
                    mode="max" if ledger.maximize else "min",
                    search_alg=self,
                    scheduler=_Scheduler(self),
                    num_samples=-1,
                    reuse_actors=True,
                ),
                run_config=tune.RunConfig(
                    name=folder.name,
                    storage_path=str(folder.parent),
                    checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                    callbacks=[TensorBoardLogger()],
                    verbose=0,
                ),
            ).fit()
        except BaseException as error:
            self.runner.error = error
        finally:
            log.setLevel(level)
            self._channel.clear()

    def set_search_properties(self, metric: str | None, mode: str | None, config: dict[str, Any], **_: Any) -> bool:
        return True

    def suggest(self, trial_id: str) -> Any:
        with self.runner.lock:
            active = sum(entry.is_active for entry in self.entries.values())
            if active >= self._at_once:
                return None
            if trial := self._unreported():
                self.entries[trial_id] = _Entry(trial, trial_id)
                return searchers.as_config(trial.params)
            for entry in self.entries.values():
                if not entry.is_active and not entry.has_ended and self.owes_result(entry):  # it has gone on
                    entry.is_active = True
                    return None
            self.is_over = not active and not self.runner.running
            return Searcher.FINISHED if self.is_over else None

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        self.entries[trial_id].is_active, self.entries[trial_id].has_ended = False, True

    def owes_result(self, entry: _Entry) -> bool:
        """Tune decides only on a result, so each turn ends in one."""
        return entry.turns != self.runner.turns[entry.trial.number]

    def is_done_with(self, entry: _Entry) -> bool:
        return (entry.trial.has_ended or self.is_over) and not self.owes_result(entry)

    def send_results(self, entry: _Entry) -> None:
        trial, results = entry.trial, []
        folder = self._queue.folder(trial) if trial.key else None
        if folder and trial.number in self.runner.running:  # its newest evaluation waits, as it may end the turn
            results = ranking_evaluations(folder, range(entry.step + 1, folder.last_step().get("step", 0)))
        elif self.owes_result(entry):
            entry.turns = self.runner.turns[trial.number]
            every = ranking_evaluations(folder, range(1, trial.steps + 1)) if folder else []
            results = [each for each in every if each["step"] > entry.step] or every[-1:] or [{"step": trial.steps}]
            results += [{"step": trial.steps, "error": trial.note}] if trial.state == "failed" else []
        for result in results:
            entry.results, entry.step = entry.results + 1, result["step"]
            result |= {"trial": trial.number, "timesteps_total": result["step"], "training_iteration": entry.results}
            self._channel.below(f"{entry.trial_id}/{entry.results}").put("result", result)

    def _unreported(self) -> Trial | None:
        known = {entry.trial.number for entry in self.entries.values()}
        begun = (t for t in self._queue.ledger.trials if t.state != "pending" or self.runner.turns[t.number])
        return next((trial for trial in begun if trial.number not in known), None)

    def save(self, checkpoint_path: str) -> None: ...

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its parts into its folder, where the job and its secrets have no place."""
        return {}


class _Scheduler(FIFOScheduler):
    """Pauses, resumes and stops Tune's trials by the verdicts of successive halving."""

    def __init__(self, experiment: _Experiment) -> None:
        super().__init__()
        self._experiment = experiment

    def on_trial_result(self, tune_controller: Any, trial: TuneTrial, result: dict[str, Any]) -> str:
        with self._experiment.runner.lock:
            entry = self._experiment.entries[trial.trial_id]
            if self._experiment.owes_result(entry) or result["training_iteration"] < entry.results:
                return str(self.CONTINUE)
            if entry.trial.has_ended:
                return str(self.STOP)
            entry.is_active = False
        tune_controller.pause_trial(trial, should_checkpoint=False)  # the checkpoint is in the stage's folder
        return str(self.NOOP)

    def choose_trial_to_run(self, tune_controller: Any) -> TuneTrial | None:
        chosen = None
        with self._experiment.runner.lock:
            for trial in tune_controller.get_trials():
                entry = self._experiment.entries[trial.trial_id]
                if entry.is_active:
                    self._experiment.send_results(entry)
                    chosen = trial if trial.status in (TuneTrial.PENDING, TuneTrial.PAUSED) else chosen
                elif trial.status == TuneTrial.PAUSED and self._experiment.is_done_with(entry):
                    tune_controller.stop_trial(trial)
        return chosen

    def __getstate__(self) -> dict[str, Any]:
        return {}

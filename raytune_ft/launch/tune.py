"""Runs a sweep's trials with Ray Tune.

Tune never kills a trial here, since the Ray Train run inside it would keep its workers' resources and the sweep would
hang. A trial that ASHA rejects is asked to stop, and ends by itself once its workers are gone.
"""

import shutil
import threading
import time
from types import SimpleNamespace
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler
from ray.tune.search import Searcher

from raytune_ft.core.errors import InputError, RunError
from raytune_ft.launch.trial import TrialRunner
from raytune_ft.launch.worker import RunResources, release_workers
from raytune_ft.pipeline.executor import Executor
from raytune_ft.pipeline.status import sweep_status
from raytune_ft.pipeline.sweep.ledger import Ledger, Trial
from raytune_ft.pipeline.sweep.plan import SweepPlan, is_maximized
from raytune_ft.pipeline.sweep.queue import TrialQueue

# A trial's driver only waits. Reserving a CPU for it could starve the workers that it waits for.
_TRIAL_DRIVER = {"memory": 1 << 20}


def search(executor: Executor, run_resources: RunResources, plan: SweepPlan, queue: TrialQueue) -> None:
    scratch = plan.store.path / ".tune"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    runner = TrialRunner(plan, run_resources, scratch)
    fits = run_resources.placement.room // executor.job.resources.workers
    trials = _Trials(queue, runner)
    beside_the_driver = [{"ray.io/node-id": ray.get_runtime_context().get_node_id()}]
    room = tune.PlacementGroupFactory([_TRIAL_DRIVER], bundle_label_selector=beside_the_driver)
    tuner = tune.Tuner(
        tune.with_resources(lambda config: runner(config), room),
        tune_config=tune.TuneConfig(
            search_alg=trials,
            scheduler=_EarlyStopping(trials),
            num_samples=-1,
            max_concurrent_trials=min(fits, plan.sweep.concurrency or fits),
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(name="sweep", storage_path=str(scratch), verbose=0),
    )
    errors: list[BaseException] = []

    def fit() -> None:
        try:
            tuner.fit()
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=fit, daemon=True)  # on the main thread, fit() takes over SIGINT
    try:
        with executor.signals.deferred():
            thread.start()
            while thread.is_alive():
                trials.tick(interrupted=executor.signals.received is not None)
                with trials.lock:
                    status = sweep_status(plan.store, queue.ledger, driver_alive=True)
                executor.watcher.searching(status, executor.signals.received is not None)
                thread.join(0.5)
            executor.watcher.searching(sweep_status(plan.store, queue.ledger, driver_alive=True), False)
    finally:
        executor.watcher.searched()
        shutil.rmtree(scratch, ignore_errors=True)
    if errors:
        known = isinstance(errors[0], InputError | RunError)
        raise errors[0] if known else RunError(f"Ray Tune failed: {errors[0].__cause__ or errors[0]}")


class _KeptInTheLedger:
    """Tune pickles its parts to restore them later. We start afresh from the ledger, which holds all the state."""

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None: ...


class _Trials(_KeptInTheLedger, Searcher):
    """Hands Tune the queue's trials, and tells the queue how each ended."""

    def __init__(self, queue: TrialQueue, runner: TrialRunner) -> None:
        super().__init__()
        self.queue, self.runner = queue, runner
        self.running: dict[str, Trial] = {}
        self.lock = threading.RLock()
        self._interrupted = False
        self._rejected: set[int] = set()
        self._clock = time.monotonic()

    def tick(self, *, interrupted: bool) -> None:
        with self.lock:
            now = time.monotonic()
            self.queue.ledger.seconds += now - self._clock
            self._clock, self._interrupted = now, interrupted
            if interrupted or self.queue.is_out_of_time:
                for trial in self.running.values():
                    self.runner.request_stop(trial.number)

    def reject(self, trial: Trial) -> None:
        self._rejected.add(trial.number)
        self.runner.request_stop(trial.number)

    def suggest(self, trial_id: str) -> Any:
        with self.lock:
            if self._interrupted or (trial := self.queue.start_next()) is None:
                return Searcher.FINISHED
            self.running[trial_id] = trial
            return {"number": trial.number}

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        with self.lock:
            trial = self.running.pop(trial_id)
            outcome: dict[str, Any] = (
                result if result and "state" in result else {"state": "failed", "note": "its driver died"}
            )
            if outcome is not result:
                release_workers(self.runner.run_resources.channel(f"trial-{trial.number}"))
            state, out_of_time = outcome["state"], False
            if state == "stopped" and trial.number not in self._rejected:
                state, out_of_time = ("pending", False) if self._interrupted else ("stopped", True)
            trial.seconds += outcome.get("seconds", 0)
            self.queue.finish(trial, state, outcome.get("value"), outcome.get("note"), out_of_time=out_of_time)


class _EarlyStopping(_KeptInTheLedger, FIFOScheduler):
    """ASHA's verdicts. A trial goes on from a rung only if it is in the better half of all that have reached it."""

    def __init__(self, trials: _Trials) -> None:
        super().__init__()
        self._trials = trials
        ledger: Ledger = trials.queue.ledger
        mode = "max" if is_maximized(ledger.rung_metric or ledger.metric) else "min"
        self._asha = ASHAScheduler("rung", "rung_value", mode, max_t=4, grace_period=1, reduction_factor=2)
        self._known: set[int] = set()
        for trial in ledger.trials:  # from before an interruption
            for rung, value in trial.rungs.items():
                self._verdict(trial, int(rung), value)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        with self._trials.lock:
            if "rung" in result and (ours := self._trials.running.get(trial.trial_id)):
                self._trials.queue.note_rung(ours, result["rung"], result["rung_value"])
                # The job's own settings run to the end, since the winner is compared with them.
                if self._verdict(ours, result["rung"], result["rung_value"]) == self.STOP and not ours.is_own:
                    self._trials.reject(ours)
        return str(self.CONTINUE)

    def _verdict(self, trial: Trial, rung: int, value: float) -> str:
        named = SimpleNamespace(trial_id=str(trial.number))
        if trial.number not in self._known:
            self._known.add(trial.number)
            self._asha.on_trial_add(None, named)
        return str(self._asha.on_trial_result(None, named, {"rung": rung, "rung_value": value}))

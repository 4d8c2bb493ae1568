"""One trial of a sweep, inside its Ray Tune actor: a Ray Train run whose evaluations are reported as they come."""

import os
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock
from ray import tune

from raytune_ft.core.errors import Interrupted
from raytune_ft.core.files import read_rows
from raytune_ft.launch.train import StageRunner
from raytune_ft.launch.worker import RunResources
from raytune_ft.pipeline.sweep.judging import final_value, ranking_value
from raytune_ft.pipeline.sweep.ledger import Ledger
from raytune_ft.pipeline.sweep.plan import SweepPlan
from raytune_ft.stage.base import StageTask
from raytune_ft.stage.failures import explain


@dataclass(frozen=True)
class TrialRunner:
    """It is a part of the driver, and runs on the driver's node: it reads the job's files and the ledger."""

    plan: SweepPlan
    run_resources: RunResources
    scratch: Path

    def request_stop(self, number: int) -> None:
        (self.scratch / f"stop-{number}").touch()

    def __call__(self, config: dict[str, Any]) -> dict[str, Any]:
        """Its last report says how it ended. It raises nothing, so that one bad trial doesn't end the sweep."""
        began = time.monotonic()
        os.environ.update(self.run_resources.placement.env_vars)
        try:
            outcome = {"state": "done", "value": self._run(config["number"])}
        except Interrupted:
            outcome = {"state": "stopped"}
        except Exception as error:
            outcome = {"state": "failed", "note": explain(error)}
        return outcome | {"seconds": time.monotonic() - began}

    def _run(self, number: int) -> float:
        ledger = Ledger.current(self.plan.store.path)
        assert ledger is not None
        trial = ledger.trials[number]
        job = self.plan.job_of(trial)
        *earlier, swept = self.plan.chain(job)
        self.plan.require_unchanged(ledger)
        swept = replace(swept, trial=number)
        report_rungs = self._reporter(swept, reported={int(rung) for rung in trial.rungs})

        def should_stop() -> bool:
            report_rungs()
            return (self.scratch / f"stop-{number}").exists()

        with closing(StageRunner(self.run_resources, f"trial-{number}", job.resources.max_failures)) as runner:
            for task in (*earlier, swept):
                with FileLock(self.scratch / f"{task.key}.lock"):  # trials can share a stage that the space changes
                    if task.folder.result() is None:
                        runner.run(job.stages[task.name], task, should_stop)
        report_rungs()
        return final_value(self.plan, swept.folder)

    def _reporter(self, task: StageTask, reported: set[int]) -> Callable[[], None]:
        metric = self.plan.rung_metric

        def report_new_rungs() -> None:
            if not task.rungs or not (steps := task.folder.progress().total_steps):
                return
            rungs = task.rungs.by_step(steps)
            for row in read_rows(task.folder.evaluations):
                # A stage that an ordinary run trained has evaluations at other steps, and not row by row.
                is_complete = metric in row and (
                    self.plan.is_episodic(metric) or task.folder.row_metrics(row["step"]).exists()
                )
                if (rung := rungs.get(row["step"])) and rung not in reported and is_complete:
                    reported.add(rung)
                    tune.report({"rung": rung, "rung_value": ranking_value(self.plan, task.folder, metric, row)})

        return report_new_rungs

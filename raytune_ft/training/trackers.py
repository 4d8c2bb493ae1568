"""Experiment trackers (`train.report_to`): copies a stage's logs to TensorBoard, W&B and MLflow.

A thread follows the stage's own files. So a slow tracker never holds up a step, and one that is added halfway gets
the earlier steps too. Transformers' callbacks, which serve the other trackers, would send a resumed step twice.
"""

import json
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from functools import wraps
from pathlib import Path
from typing import Any

from raytune_ft.core.errors import InputError, Interrupted, RunError, did_you_mean
from raytune_ft.core.extras import install_command, is_installed, require
from raytune_ft.core.files import read_json, write_json
from raytune_ft.core.masking import PLACEHOLDER, masked
from raytune_ft.core.secrets import leaves, without_secrets
from raytune_ft.stage.base import StageContext, StageTask
from raytune_ft.stage.folder import FORMAT, check_format
from raytune_ft.stage.records import StageResult
from raytune_ft.training.stage import TrainingStage
from raytune_ft.training.tracker_runs import RUNS, Ending, Point, RunFacts, TrackerRun

logger = logging.getLogger(__name__)
Fit = Callable[[TrainingStage, StageContext], StageResult]
_SECONDS_BETWEEN = 2
_SECRET_NAME = re.compile(r"secret|password|credential|authorization|api.?key|(\b|_)token$", re.IGNORECASE)


def asked_for(stage: TrainingStage) -> list[str]:
    asked = stage.train.get("report_to", [])
    names = [asked] if isinstance(asked, str) else list(map(str, asked))
    if "all" in names:
        from transformers.integrations import get_available_reporting_integrations

        return get_available_reporting_integrations()
    return [name for name in dict.fromkeys(names) if name != "none"]


def left_to_transformers(stage: TrainingStage) -> list[str]:
    return [name for name in asked_for(stage) if name not in RUNS]


def check_trackers(stage: TrainingStage, *, will_run: bool) -> list[str]:
    """Raises InputError for a tracker that is unknown or missing. Returns warnings."""
    from transformers.integrations.integration_utils import (
        INTEGRATION_TO_CALLBACK,
        get_available_reporting_integrations,
    )

    warnings = []
    for name in asked_for(stage):
        if name not in INTEGRATION_TO_CALLBACK:
            known = [*INTEGRATION_TO_CALLBACK, "all", "none"]
            raise InputError(f"train.report_to: unknown tracker '{name}'; {did_you_mean(name, known)}")
        if name == "tensorboard":
            if not is_installed(name):
                warnings.append(f"TensorBoard's files will be written; to view them, run: {install_command(name)}")
        elif name in RUNS:
            if will_run:
                require(name, extra=name, wanted_for="train.report_to")
            elif not is_installed(name):
                warnings.append(f"{name} is not installed, so the stage can't run here: {install_command(name)}")
        elif name not in get_available_reporting_integrations():
            warnings.append(
                f"the tracker '{name}' is not installed here, so the stage would fail: "
                "install it, or set train.report_to=none"
            )
        if name == "wandb" and not _may_have_wandb_login():
            warnings.append("no W&B login was found here: set WANDB_API_KEY, or WANDB_MODE=offline")
    return warnings


def tracked(fit: Fit) -> Fit:
    """Opens the trackers before any weights are loaded. `fit` reports `total_steps` once it has rewound the logs."""

    @wraps(fit)
    def fit_and_track(stage: TrainingStage, context: StageContext) -> StageResult:
        names = [name for name in asked_for(stage) if name in RUNS]
        if context.rank != 0 or not names:
            return fit(stage, context)
        context.report(total_steps=None)
        follower = _Follower(context.task)
        try:
            follower.start(names, _facts(stage, context))
            record = fit(stage, context)
        except BaseException as error:
            follower.finish("interrupted" if isinstance(error, Interrupted) else "failed")
            raise
        return record.model_copy(update={"warnings": [*record.warnings, *follower.finish("done")]})

    return fit_and_track


def run_name(stage: TrainingStage, task: StageTask) -> str:
    """The key tells apart the results of one stage under different settings."""
    trial = "" if task.trial is None else f"-trial-{task.trial}"
    if chosen := stage.train.get("run_name"):
        return f"{chosen}{trial}"
    return f"{task.job_name}-{task.name}{trial}-{task.key[:6]}"


class _Follower:
    def __init__(self, task: StageTask) -> None:
        self._task, self._file = task, task.folder.path / "trackers.json"
        stored = read_json(self._file) or {}
        check_format(stored, self._file)
        self._known: dict[str, dict[str, Any]] = stored.get("runs", {})  # each run's `id`, and its last `step`
        self._runs: dict[str, TrackerRun] = {}
        self._faults: dict[str, str] = {}
        self._steps, self._evaluations = _Tail(task.folder.metrics), _Tail(task.folder.evaluations)
        self._points: dict[int, Point] = {}
        self._newest_step = 0
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def start(self, names: list[str], facts: RunFacts) -> None:
        for name in names:
            known = self._known.get(name, {})
            try:
                self._runs[name] = run = RUNS[name](facts, known.get("id"), known.get("step", -1))
            except Exception as error:
                advice = "Mend that, or set train.report_to=none; the stage's checkpoints stay valid."
                raise RunError(f"the run in {name} could not be opened: {_describe(error)}\n{advice}") from None
            self._remember(name, run.last_step)
        self._thread.start()

    def finish(self, ending: Ending) -> list[str]:
        """Returns a warning for each tracker that lacks something. Training is worth more than its charts."""
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join()
        self._send(ending)
        for name, run in self._runs.items():
            try:
                run.close(ending)
            except Exception as error:
                self._faults.setdefault(name, _describe(error))
        return [
            f"the run in {name} may be incomplete, though metrics.jsonl is complete: {fault}"
            for name, fault in self._faults.items()
        ]

    def _follow(self) -> None:
        while not self._stop.wait(_SECONDS_BETWEEN):
            self._send(None)

    def _send(self, ending: Ending | None) -> None:
        if (total := self._task.folder.progress().get("total_steps")) is None:
            return
        self._read()
        settled = self._newest_step - self._may_still_grow(total, ending)
        for name, run in self._runs.items():
            points = [
                self._points[step] for step in sorted(self._points) if self._known[name]["step"] < step <= settled
            ]
            if not points:
                continue
            try:
                run.send(points)
                self._remember(name, points[-1].step)
                self._faults.pop(name, None)
            except Exception as error:
                if name not in self._faults:
                    logger.warning("%s did not take the metrics, and will be tried again: %s", name, _describe(error))
                self._faults[name] = _describe(error)
        sent = min((self._known[name]["step"] for name in self._runs), default=-1)
        self._points = {step: point for step, point in self._points.items() if step > sent}

    def _read(self) -> None:
        steps = self._steps.new_rows()  # first, since a step's held-out metrics are written before its own row
        self._newest_step = steps[-1]["step"] if steps else self._newest_step
        for row in (*steps, *self._evaluations.new_rows()):
            point = self._points.setdefault(row["step"], Point(row["step"], time.time(), {}))
            for name, value in row.items():
                if name != "step" and isinstance(value, int | float):
                    point.metrics[name.replace(".", "/", 1) if name.startswith("eval.") else f"train/{name}"] = value

    def _may_still_grow(self, total_steps: int, ending: Ending | None) -> bool:
        """A step is sent once, and the newest may yet get held-out metrics: at the stage's end, or after a resume."""
        step = self._newest_step
        if ending == "done" or step == 0:
            return False
        if ending is None:
            return True
        return self._task.folder.evaluations.exists() and (ending == "interrupted" or step >= total_steps)

    def _remember(self, name: str, step: int) -> None:
        self._known[name] = {"id": self._runs[name].id, "step": step}
        write_json(self._file, {"format": FORMAT, "runs": self._known})


class _Tail:
    def __init__(self, file: Path) -> None:
        self._file, self._place = file, 0

    def new_rows(self) -> list[dict[str, Any]]:
        if not self._file.exists():
            return []
        with self._file.open("rb") as file:
            file.seek(self._place)
            *lines, unfinished = file.read().split(b"\n")
            self._place = file.tell() - len(unfinished)
        return [json.loads(line) for line in lines]


def _facts(stage: TrainingStage, context: StageContext) -> RunFacts:
    task = context.task
    about: dict[str, Any] = {"job": task.job_name, "stage": task.name, "key": task.key, "trial": task.trial}
    about |= {"seed": task.seed, "workers": task.workers, "model": task.source.model_dump(exclude={"chat_template"})}
    return RunFacts(
        name=run_name(stage, task),
        job=task.job_name,
        project=stage.train.get("project"),
        settings=dict(_by_dotted_path(about | stage.model_dump(mode="json", by_alias=True))),
        folder=task.folder.path,
        # Of a mirror, only the stage's own folder is kept.
        database=(task.folder.path.parents[1] if context.storage.is_shared else task.folder.path) / "mlflow.db",
        completions=task.folder.checkpoints / "completions" if stage.train.get("log_completions") else None,
    )


def _by_dotted_path(settings: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """They leave the machine and decide nothing, so whatever might be a secret is hidden."""
    for keys, value in leaves(without_secrets(settings)):
        path = ".".join(keys)
        if isinstance(value, str):
            hidden = value == PLACEHOLDER or _SECRET_NAME.search(path)
            yield path, "(hidden)" if hidden else value.replace(f"{PLACEHOLDER}@", "")
        elif value is not None:
            yield path, value


def _describe(error: Exception) -> str:
    return masked(" ".join(f"{type(error).__name__}: {error}".split())).replace(f"{PLACEHOLDER}@", "")[:400]


def _may_have_wandb_login() -> bool:
    if os.environ.get("WANDB_MODE") in ("offline", "disabled"):
        return True
    variables = ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "NETRC")
    return any(map(os.environ.get, variables)) or (Path.home() / ".netrc").exists()

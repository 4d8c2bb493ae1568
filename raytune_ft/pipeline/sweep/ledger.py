"""The record of a sweep's trials, which outlives the process that runs them."""

import csv
import io
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from raytune_ft.config.document import Document
from raytune_ft.core.files import read_json, write_atomically, write_json
from raytune_ft.core.masking import masked
from raytune_ft.core.secrets import with_references, without_secrets
from raytune_ft.stage.folder import FORMAT, check_format

State = Literal["pending", "running", "paused", "done", "stopped", "failed"]


def is_maximized(metric: str) -> bool:
    return metric.startswith("eval.rewards.") or not metric.endswith(("loss", "cut_off_share", "failure_frequency"))


@dataclass
class Trial:
    number: int
    params: dict[str, Any]
    key: str | None = None  # of the swept stage, with these params
    state: State = "pending"
    value: float | None = None  # only a trial that ran to its end has one
    rungs: dict[str, float] = field(default_factory=dict)  # by the rung's number, from 1
    steps: int = 0
    seconds: float = 0.0
    note: str | None = None
    out_of_time: bool = False

    @property
    def is_own(self) -> bool:
        """The first trial is the job as it stands."""
        return self.number == 0

    @property
    def has_ended(self) -> bool:
        return self.state in ("done", "stopped", "failed")

    @property
    def last_rung(self) -> int:
        return max(map(int, self.rungs), default=0)


@dataclass
class Ledger:
    key: str
    stage: str
    metric: str
    maximize: bool
    rung_metric: str | None
    trials: list[Trial] = field(default_factory=list)
    seconds: float = 0.0
    confirmation: dict[str, Any] | None = None
    # A sweep keeps the rungs that it began with, and a ledger that doesn't say has these.
    rung_shares: Sequence[float] = (1 / 4, 1 / 2)  # of the stage's steps
    grace_steps: int = 0

    @classmethod
    def current(cls, run: Path) -> "Ledger | None":
        pointer = read_json(run / "sweep.json")
        return cls.load(run, pointer["key"]) if pointer else None

    @classmethod
    def load(cls, run: Path, key: str) -> "Ledger | None":
        file = run / "sweeps" / f"{key}.json"
        if (stored := read_json(file)) is None:
            return None
        check_format(stored, file)
        del stored["format"]
        for trial in stored["trials"]:
            trial["params"] = _with_references(trial["params"], run / "job.yaml")
            trial["note"] = trial["note"] and masked(trial["note"])
        return cls(**stored | {"trials": [Trial(**trial) for trial in stored["trials"]]})

    def save(self, run: Path) -> None:
        write_json(run / "sweeps" / f"{self.key}.json", {"format": FORMAT, **asdict(self)})
        write_json(run / "sweep.json", {"format": FORMAT, "key": self.key})
        write_atomically(run / "trials.csv", self._as_csv())

    def tune_folder(self, run: Path) -> Path:
        return run / "sweeps" / self.key

    def cost(self, trial: Trial, rung: int = 0) -> float:
        """Its value at that rung, or else at its end, with the sign that makes lower better."""
        value, metric = (trial.rungs[str(rung)], self.rung_metric) if rung else (trial.value, None)
        assert value is not None
        return -value if (is_maximized(metric) if metric else self.maximize) else value

    def ranked(self) -> list[Trial]:
        """Finished trials by value, the earlier winning a tie; then stopped ones by how far they came."""
        order = ("done", "running", "paused", "stopped", "pending", "failed")

        def place(trial: Trial) -> tuple[Any, ...]:
            if trial.value is not None:
                return (0, 0, self.cost(trial), trial.number)
            rung = trial.last_rung
            return (order.index(trial.state), -rung, rung and self.cost(trial, rung), trial.number)

        return sorted(self.trials, key=place)

    @property
    def best(self) -> Trial | None:
        return next((trial for trial in self.ranked() if trial.state == "done"), None)

    def _as_csv(self) -> str:
        text = io.StringIO()
        paths = list(dict.fromkeys(path for trial in self.trials for path in trial.params))
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(["trial", "state", "value", "steps", "seconds", *paths, "rung_1", "rung_2", "key", "note"])
        for trial in self.ranked():
            params = [json.dumps(v) if isinstance(v := trial.params.get(path), dict | list) else v for path in paths]
            metrics = [trial.value, trial.steps, round(trial.seconds, 1)]
            rungs = [trial.rungs.get("1"), trial.rungs.get("2")]
            writer.writerow([trial.number, trial.state, *metrics, *params, *rungs, trial.key, trial.note])
        return text.getvalue()


def _with_references(params: dict[str, Any], job_file: Path) -> dict[str, Any]:
    """An older ledger can spell out a plug-in's secret. Only the job tells which paths lead to a plug-in."""
    if without_secrets(params) == params or not job_file.is_file():
        return params
    space = {path: {"choice": [value]} for path, value in params.items()}
    job = with_references(Document.read(job_file).values | {"sweep": {"space": space}})
    return {path: values["choice"][0] for path, values in job["sweep"]["space"].items()}

"""Where a run stands, read from its folder alone."""

from dataclasses import asdict
from typing import Any

from raytune_ft.evaluation.episodes import without_replays
from raytune_ft.pipeline.format_1.faults import known_faults
from raytune_ft.pipeline.store import RunStore
from raytune_ft.pipeline.sweep.ledger import Ledger
from raytune_ft.stage.folder import StageFolder

_UNTIL_KNOWN: dict[str, Any] = {"steps": 0, "fast_path": None, "model": None, "log": None, "metrics": {}, "gguf": None}


def run_status(store: RunStore) -> dict[str, Any]:
    record, alive = store.record(), store.is_in_use()
    stages = {
        name: {"kind": stage["kind"], "key": stage["key"], "from": stage["from"]}
        | _as_shown(store, stage_status(store.stage_folder(name, stage["key"]), alive))
        for name, stage in record["stages"].items()
    }
    for name, stage in stages.items():
        if record.get("format") == 1 or stage["key"] in record.get("format_1_keys", ()):
            stage["warnings"] = [
                *stage.get("warnings", ()),
                *known_faults(store.stage_folder(name, stage["key"]), stage),
            ]
    status = {"name": record.get("name"), "folder": store.shown(store.path), "stages": stages}
    ledger = Ledger.current(store.path)
    return status | {"sweep": sweep_status(store, ledger, alive)} if ledger else status


def sweep_status(store: RunStore, ledger: Ledger, driver_alive: bool) -> dict[str, Any]:
    trials = {}
    for trial in ledger.ranked():
        trials[trial.number] = shown = asdict(trial) | {"own_settings": trial.is_own}
        if trial.key:
            folder = store.stage_folder(ledger.stage, trial.key)
            shown |= {"folder": store.shown(folder.path), "total_steps": folder.progress().get("total_steps")}
            if trial.state == "running":
                shown |= {"steps": folder.last_step().get("step", 0), "phase": folder.progress().get("phase")}
                shown |= {} if driver_alive else {"state": "pending"}
    return {
        **{name: getattr(ledger, name) for name in ("stage", "metric", "maximize", "rung_metric", "seconds")},
        "best": ledger.best and trials[ledger.best.number],
        "confirmed": ledger.confirmation and ledger.confirmation["value"],
        "confirmation": ledger.confirmation,
        "trials": list(trials.values()),
    }


def stage_status(folder: StageFolder, driver_alive: bool) -> dict[str, Any]:
    status: dict[str, Any] = {"state": "pending", **_UNTIL_KNOWN, "folder": str(folder.path)}
    if folder.metrics.exists():
        status["log"] = str(folder.metrics)
    if result := folder.result():
        facts = {key: value for key, value in without_replays(result).items() if key not in ("format", "name")}
        return status | facts | {"state": "done"}
    last = folder.last_step()
    status |= folder.progress() | {"steps": last.pop("step", 0), "metrics": last}
    if status["state"] == "running" and not driver_alive:
        status["state"] = "interrupted"
    return status


def _as_shown(store: RunStore, status: dict[str, Any]) -> dict[str, Any]:
    return {name: store.shown(value) if isinstance(value, str) else value for name, value in status.items()}

"""Where a run stands, read from its folder alone."""

from typing import Any

from raytune_ft.pipeline.store import RunStore
from raytune_ft.stages.folder import StageFolder

_UNTIL_KNOWN = {"steps": 0, "fast_path": None, "model": None, "log": None, "metrics": {}, "gguf": None}


def run_status(store: RunStore) -> dict[str, Any]:
    record, alive = store.record(), store.is_in_use()
    stages = {
        name: {"kind": stage["kind"], "key": stage["key"], "from": stage["from"]}
        | stage_status(store.stage_folder(name, stage["key"]), alive)
        for name, stage in record["stages"].items()
    }
    return {"name": record.get("name"), "folder": str(store.path), "stages": stages}


def stage_status(folder: StageFolder, driver_alive: bool) -> dict[str, Any]:
    status: dict[str, Any] = {"state": "pending", **_UNTIL_KNOWN, "folder": str(folder.path)}
    if folder.metrics.exists():
        status["log"] = str(folder.metrics)
    if result := folder.result():
        return (
            status | {key: value for key, value in result.items() if key not in ("format", "name")} | {"state": "done"}
        )
    last = folder.last_step()
    status |= folder.progress() | {"steps": last.pop("step", 0), "metrics": last}
    if status["state"] == "running" and not driver_alive:
        status["state"] = "interrupted"
    return status

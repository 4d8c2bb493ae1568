"""origin.json, which every saved model carries: where it came from and how it was trained."""

from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from raytune_ft.core.files import read_json, write_json
from raytune_ft.core.secrets import with_references
from raytune_ft.stage.model_settings import ModelSpec

ORIGIN_FILE = "origin.json"
TRAINED_PROMPTS = "trained_prompts.npy"  # beside it
_FORMAT = 1
_LIBRARIES = ("raytune-ft", "torch", "transformers", "trl", "peft", "bitsandbytes", "datasets", "ray")


def installed_version(library: str) -> str | None:
    """None for one that is only on the path, as a clone is under `ray job submit --working-dir`."""
    return next((found.version for found in distributions(name=library)), None)


def write_origin(folder: Path, facts: dict[str, Any]) -> None:
    versions = {library: installed_version(library) for library in _LIBRARIES}
    write_json(folder / ORIGIN_FILE, {**facts, "format": _FORMAT, "versions": versions})


def read_origin(folder: Path) -> dict[str, Any]:
    """Empty for a model that was made elsewhere."""
    return with_references(read_json(folder / ORIGIN_FILE) or {})


def start_within_run(model: Path, stage: dict[str, Any]) -> Path | None:
    """Where a stage of this model's history would have its starting model, if that was a part of the same run."""
    start = Path(stage["start"]["path"])
    if start.parts[-3:-2] not in (("stages",), ("inputs",)):
        return None
    return model.parent.parent.parent.joinpath(*start.parts[-3:])


def start_of(model: ModelSpec, stage: dict[str, Any]) -> ModelSpec:
    """The model that a stage of this one's history started from; within a run it is found even after a move."""
    start = ModelSpec.model_construct(**stage["start"] | {"trust_remote_code": model.trust_remote_code})
    if model.folder and (moved := start_within_run(model.folder, stage)) and moved.is_dir():
        return start.at(moved)
    return start


def newest_first(origin: dict[str, Any]) -> list[dict[str, Any]]:
    """The stages that made a model."""
    return [origin["stage"], *reversed(origin["parents"])] if "stage" in origin else []

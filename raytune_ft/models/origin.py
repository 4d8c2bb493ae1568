"""origin.json, which every saved model carries: where it came from and how it was trained."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from raytune_ft.core.files import read_json, write_json

ORIGIN_FILE = "origin.json"
_FORMAT = 1
_LIBRARIES = ("raytune-ft", "torch", "transformers", "trl", "peft", "bitsandbytes", "datasets", "ray")


def write_origin(folder: Path, facts: dict[str, Any]) -> None:
    versions = {library: version(library) for library in _LIBRARIES}
    write_json(folder / ORIGIN_FILE, {**facts, "format": _FORMAT, "versions": versions})


def read_origin(folder: Path) -> dict[str, Any]:
    """Empty for a model that was made elsewhere."""
    return read_json(folder / ORIGIN_FILE) or {}

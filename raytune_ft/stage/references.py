"""Replaces a stage's references to earlier stages with the paths of what those made."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from raytune_ft.core.stage_paths import JOB_MODEL, stage_in, stages_named_in
from raytune_ft.stage.base import StageTask
from raytune_ft.stage.folder import StageFolder
from raytune_ft.stage.model_settings import ModelSpec

Value = TypeVar("Value")


def rows_file(folder: StageFolder, kind: str) -> Path:
    """Where a `generate` stage leaves its rows of one kind."""
    return folder.path / "data" / f"{kind}.jsonl"


def with_outputs(settings: Value, task: StageTask, data_kind: str) -> Value:
    """With the model, or the rows of that kind, of each stage that it names and that is done."""
    paths = {JOB_MODEL: task.source.path}
    for name, folder in task.uses.items():
        if result := folder.result(require_files=False):
            paths[name] = str(result.model or rows_file(folder, data_kind))
    return with_paths(settings, paths, task.source)


def with_paths(settings: Value, paths: Mapping[str, str], source: ModelSpec | None = None) -> Value:
    """With `source`, a stage's model is loaded as the job's is, except where the reference has settings of its own."""

    def replaced(value: Any) -> Any:
        if not paths.keys() & stages_named_in(value):
            return value
        if source and isinstance(value, ModelSpec):
            own = {key: getattr(value, key) for key in value.model_dump(exclude_defaults=True) if key != "path"}
            path = replaced(value.path)
            return (source if path == source.path else source.at(Path(path))).model_copy(update=own)
        if isinstance(value, BaseModel):
            return value.model_copy(update={key: new for key, old in value if (new := replaced(old)) is not old})
        if isinstance(value, dict):
            return {key: replaced(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(replaced, value))
        return paths[stage_in(value) or ""]

    return replaced(settings)

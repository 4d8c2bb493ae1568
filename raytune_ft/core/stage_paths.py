"""References to what an earlier stage made. `{stage: NAME}` is stored as the path `stage://NAME` until that exists."""

from typing import Any

from raytune_ft.core.settings import error_at, nested_values

JOB_MODEL = "model"  # in place of a stage's name: the job's own model
_SCHEME = "stage://"


def path_of_stage(name: str) -> str:
    return _SCHEME + name


def stage_in(path: Any) -> str | None:
    """The stage that a path stands for. None for any other value."""
    return path.removeprefix(_SCHEME) if isinstance(path, str) and path.startswith(_SCHEME) else None


def stages_named_in(settings: Any) -> list[str]:
    return list(dict.fromkeys(filter(None, map(stage_in, nested_values(settings)))))


def with_stage_as_path(given: Any) -> Any:
    """For a validator of settings that have a `path`."""
    if not isinstance(given, dict) or "stage" not in given:
        return given
    if "path" in given:
        raise error_at("stage", "can't stand beside `path`; keep one of them")
    if not isinstance(name := given["stage"], str) or not name:
        raise error_at("stage", "should be the name of an earlier stage")
    return {key: value for key, value in given.items() if key != "stage"} | {"path": path_of_stage(name)}

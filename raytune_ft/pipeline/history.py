"""What a model's origin.json says of its data and its environment, so that it is scored as it was trained."""

from pathlib import Path
from typing import Any

from raytune_ft.core.errors import InputError
from raytune_ft.data.columns import plain_name
from raytune_ft.data.sources import Source, format_of
from raytune_ft.envs.settings import ANSWER_TOKENS
from raytune_ft.stage.origin import newest_first, read_origin

_WHERE_AN_ENV_RUNS = ("url", "timeout", "retries", "concurrency", "keep_open")
_WHICH_ROWS = ("path", "repeat", "limit", "split", "subset", "revision")
_GRPO_ANSWER_TOKENS = 512


def env_as_trained(model: Path | None, asked: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options of this environment and the evaluation's limits, in the model's newest stage that had it."""
    for stage in newest_first(read_origin(model)) if model else ():
        settings = stage["settings"]
        parts = {
            part: given
            for part, given in (("rows", settings.get("data")), ("stage", settings), ("eval", settings.get("eval")))
            if isinstance(given, dict) and _is_same_env(given.get("env"), asked)
        }
        if parts:
            options = next(iter(parts.values()))["env"]
            limits = {key: value for key, value in parts.get("eval", {}).items() if key not in ("env", "episodes")}
            return _without(options, ("use", *_WHERE_AN_ENV_RUNS)), limits | _answer_tokens(stage, limits)
    return {}, {}


def _is_same_env(trained: Any, asked: dict[str, Any]) -> bool:
    """A plug-in is known by its file's name and its own, since the run may have moved."""
    if not isinstance(trained, dict) or Path(trained.get("use", "")).name != Path(asked["use"]).name:
        return False
    return asked.get("id") in (None, trained.get("id"))


def _answer_tokens(stage: dict[str, Any], limits: dict[str, Any]) -> dict[str, int]:
    """What GRPO let the model write, unless the stage's own evaluation allowed more or chose a limit."""
    evaluated = limits.get("max_answer_tokens")
    if stage["kind"] != "grpo" or evaluated not in (None, ANSWER_TOKENS):
        return {}
    sampled = stage["settings"]["train"].get("max_completion_length", _GRPO_ANSWER_TOKENS)
    return {"max_answer_tokens": max(sampled, evaluated or 0)}


def reading_as_trained(model: Path | None, source: Source) -> dict[str, Any]:
    """The settings, such as `columns`, with which the model's stages read this file or others like it."""
    earlier = [each for stage in (newest_first(read_origin(model)) if model else ()) for each in _sources_of(stage)]
    same = [each for each in earlier if each["path"] == source.path]
    candidates = [_reading(each, source) for each in same[:1] or earlier]
    if same:
        return candidates[0]
    # The one that maps the most of this file's columns, the newest first. A file with none of them has usual names.
    matches = [_columns_found(reading, source) for reading in candidates]
    if any(matches):
        return candidates[matches.index(max(matches))]
    return next((reading for reading in candidates if not any(reading.get("columns", {}).values())), {})


def stage_that_read(origin: dict[str, Any], source: Source) -> dict[str, Any] | None:
    """The newest stage in a model's history with this very file among its data."""
    stages = newest_first(origin)
    return next((stage for stage in stages if any(each["path"] == source.path for each in _sources_of(stage))), None)


def _sources_of(stage: dict[str, Any]) -> list[dict[str, Any]]:
    lists = [given for key in ("validation", "data") if isinstance(given := stage["settings"].get(key), list)]
    return [each for given in lists for each in given if isinstance(each, dict) and "path" in each]


def _reading(earlier: dict[str, Any], source: Source) -> dict[str, Any]:
    formats = {format_of(Path(earlier["path"])), format_of(Path(source.path))} - {None}
    of_one_format = ("separator", "header", "encoding", "text_rows") if len(formats) > 1 else ()
    usual = Source.model_construct(path="").model_dump(mode="json")
    given = _without(earlier, _WHICH_ROWS + of_one_format)
    return {key: value for key, value in given.items() if value != usual.get(key, value)}


def _columns_found(reading: dict[str, Any], source: Source) -> int:
    from raytune_ft.data.rows import rows_and_faults

    mapped = [given for given in reading.get("columns", {}).values() if given is not None]
    columns = [column for given in mapped for column in (given if isinstance(given, list) else [given])]
    if not columns:
        return 0
    try:
        rows = rows_and_faults(source.model_copy(update=_without(reading, ("columns",)) | {"limit": 20}))
        names = {plain_name(name) for row in rows for name in row.values}
    except InputError:  # it is not laid out like that file
        return 0
    is_table = format_of(Path(source.path)) != "json" or plain_name("source_line") in names  # a run's held-out rows
    return sum(
        is_table if isinstance(column, int) else bool({plain_name(column), plain_name(column.split(".")[0])} & names)
        for column in columns
    )


def _without(settings: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}

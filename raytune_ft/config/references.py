"""Checks that a stage's references name earlier stages of the right kind."""

from collections.abc import Mapping

from raytune_ft.core.errors import did_you_mean
from raytune_ft.core.settings import error_at, nested_values
from raytune_ft.core.stage_paths import JOB_MODEL, path_of_stage, stage_in, stages_named_in
from raytune_ft.data.sources import Source
from raytune_ft.stage.base import Stage
from raytune_ft.stage.model_settings import ModelSpec


def with_checked_references(name: str, stage: Stage, earlier: Mapping[str, Stage]) -> Stage:
    """Also reads a bare name, as in `teacher: warmup`, as an earlier stage's where there is one."""
    models = [JOB_MODEL, *(other for other, each in earlier.items() if each.trains)]
    if getattr(stage, "gguf", None) and stage.parent not in models:
        raise error_at(("stages", name, "gguf"), "a reward model has no GGUF form; leave it out")
    for key, value in stage:
        if isinstance(value, ModelSpec) and value.path in (JOB_MODEL, *earlier):
            value = value.model_copy(update={"path": path_of_stage(value.path)})
            stage = stage.model_copy(update={key: value})
        as_data = {stage_in(one.path) for one in nested_values(value) if isinstance(one, Source)}
        for other in stages_named_in(value):
            kind = "generate" if other in as_data else "training" if isinstance(value, ModelSpec) else "reward"
            known = models if kind == "training" else [one for one, each in earlier.items() if each.kind == kind]
            if other not in known:
                hint = did_you_mean(other, known) if known else "add one before this stage"
                raise error_at(("stages", name, key), f"'{other}' is not an earlier {kind} stage; {hint}")
            if kind == "generate" and (problem := earlier[other].why_no_rows_for(stage)):  # type: ignore[attr-defined]
                raise error_at(("stages", name, key), f"stage {other} {problem}")
    return stage

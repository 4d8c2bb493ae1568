"""The prompts that a stage's ancestors trained on. Format 1 kept no record of them, so its splits are drawn again."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from raytune_ft.config.job import Job
from raytune_ft.config.kinds import parse_stage
from raytune_ft.core.errors import InputError
from raytune_ft.core.files import read_json
from raytune_ft.stage.base import Stage, StageTask
from raytune_ft.stage.origin import newest_first, read_origin
from raytune_ft.training.stage import TrainingStage


def earlier_prompts(job: Job, tasks: Mapping[str, StageTask], name: str) -> bytes:
    """Those of the job's own model, and of the stage's ancestors in format 1."""
    stage, task = job.stages[name], tasks[name]
    if not stage.trains or (task.folder.path / "result.json").exists():
        return b""
    known = b""
    ancestors: list[tuple[Stage, int]] = []
    if task.source.folder and (task.source.folder / "origin.json").exists():
        from raytune_ft.stage.trained_prompts import read_trained_prompts

        known = read_trained_prompts(task.source.folder).tobytes()
        ancestors += [] if known else _stages_of(task.source.folder)
    ancestor = stage
    while ancestor.parent and ancestor.parent in tasks:
        parent, ancestor = tasks[ancestor.parent], job.stages[ancestor.parent]
        ancestors += [(ancestor, parent.seed)] if parent.format == 1 else []
    for ancestor, seed in ancestors:
        try:
            known += _trained_by(ancestor, replace(task, format=1, seed=seed))
        except InputError as error:
            if isinstance(stage, TrainingStage) and stage.validation is not None and task.format != 1:
                raise InputError(
                    f"stage {name} can't tell which rows to hold out, since the data of an earlier stage, which an "
                    f"earlier release trained, no longer reads: {error}"
                ) from None
    return known


def _stages_of(model: Path) -> Iterator[tuple[Stage, int]]:
    """Those whose files are still there. Rows that were appended to a file since are left out."""
    origin = read_origin(model)
    for past in newest_first(origin):
        settings, data = past["settings"], past["settings"].get("data")
        results = (file for folder in model.parents[1:3] for file in folder.glob(f"*-{past['key']}/result.json"))
        if (result := next(results, None)) and isinstance(data, list) and len(data) == 1:
            counts = read_json(result)["data"]
            settings = settings | {"data": data[0] | {"limit": counts["rows"] + sum(counts["dropped"].values())}}
        with suppress(ValidationError, ValueError):
            yield parse_stage(settings), origin["seed"]


def _trained_by(stage: Stage, task: StageTask) -> bytes:
    if not (isinstance(stage, TrainingStage) and isinstance(stage.data, tuple)):
        return b""
    from raytune_ft.data.prepare import prepare
    from raytune_ft.data.split import Split
    from raytune_ft.models.tokenizers import load_tokenizer

    fraction = stage.validation if isinstance(stage.validation, float) else None
    rendering, tokenizer = stage.for_task(task).rendering(task.seed), load_tokenizer(task.source)
    return prepare(
        stage.data_kind, stage.data, tokenizer, rendering, fraction, Split("format 1")
    ).trained_prompts.tobytes()

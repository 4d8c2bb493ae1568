"""A training stage's rows, tokenised and scheduled."""

from typing import Any

import numpy as np
import pyarrow.compute as pc

from raytune_ft.data.chat import Renderer
from raytune_ft.data.mcq import McqEncoder
from raytune_ft.data.prepare import Prepared, prepare
from raytune_ft.data.split import Split
from raytune_ft.envs.settings import EnvData
from raytune_ft.models.identity import context_length
from raytune_ft.stage.base import StageContext
from raytune_ft.training.schedule import Ints, Schedule, make_schedule
from raytune_ft.training.stage import TrainingStage


def prepared_rows(stage: TrainingStage, tokenizer: Any, context: StageContext) -> Prepared:
    def rows(given: Any, held_out: bool) -> Any:
        return stage.env_rows(given, context, held_out) if isinstance(given, EnvData) else given

    def report(phase: str, done: int, total: int | None) -> None:
        if context.will_run:  # on a node that lacks the driver's cache
            context.report(phase=f"{phase}, {done:,} rows")

    task = context.task
    rendering = stage.rendering(task.seed).model_copy(update={"context_length": context_length(task.source)})
    Renderer(tokenizer, rendering).check_settings()
    if task.format == 1:
        split = Split("format 1")
    elif isinstance(stage.validation, EnvData):  # its episodes are other ones, though a prompt may recur
        split = Split("none")
    else:
        split = Split("prompt", task.trained_prompts())
    data, validation = rows(stage.data, False), rows(stage.validation, True)
    on_rows = context.on_rows or report
    return prepare(stage.data_kind, data, tokenizer, rendering, validation, split, task.data_fingerprints, on_rows)


def schedule_of(stage: TrainingStage, prepared: Prepared, tokenizer: Any, context: StageContext) -> Schedule:
    rows, rendering = prepared.train, stage.rendering(seed=0)
    if stage.data_kind == "preference":  # the two answers are two padded rows
        tokens = 2 * _lengths(rows, "prompt_ids") + _lengths(rows, "chosen_ids") + _lengths(rows, "rejected_ids")
        longest = 2 * prepared.report.lengths["max"]
    else:
        if stage.data_kind == "mcq":
            encode = McqEncoder(tokenizer, rendering)
            tokens = np.array([len(encode(row)["input_ids"]) for row in rows], dtype=np.int64)
        elif stage.data_kind == "feedback":
            tokens = _lengths(rows, "prompt_ids") + _lengths(rows, "completion_ids")
        else:
            tokens = _lengths(rows, "prompt_ids" if stage.data_kind == "prompts" else "input_ids")
        longest = int(tokens.max()) + rendering.answer_tokens
    each_round = stage.each_round(context.task.workers)
    return make_schedule(stage.train, tokens, longest, each_round, stage.default_epochs, context)


def prompt_ids(stage: TrainingStage, row: dict[str, Any], tokenizer: Any) -> list[int]:
    """The start of a prepared row, for sample answers and for verifying an export."""
    if stage.data_kind == "mcq":
        return McqEncoder(tokenizer, stage.rendering(seed=0))(row)["input_ids"]
    if "prompt_ids" in row:
        return row["prompt_ids"]
    first_trained = next((at for at, label in enumerate(row.get("labels", ())) if label >= 0), 0)
    return row["input_ids"][: first_trained if first_trained > 1 else min(64, len(row["input_ids"]) // 2 + 1)]


def _lengths(rows: Any, column: str) -> Ints:
    """Read from Arrow's offsets, so that the tokens themselves stay on disk."""
    parts = rows.select_columns(column).with_format("arrow").iter(batch_size=10_000)
    return np.concatenate([pc.list_value_length(part[column]).to_numpy() for part in parts]).astype(np.int64)

"""`eval.retain`: rows that are never trained on, whose loss shows what a stage makes the model forget."""

from typing import Any

from raytune_ft.core.errors import InputError
from raytune_ft.data.prepare import Prepared, prepare
from raytune_ft.data.split import Split
from raytune_ft.stage.base import StageTask
from raytune_ft.stage.trained_prompts import joined
from raytune_ft.training.stage import TrainingStage


def retained_rows(stage: TrainingStage, trained: Prepared, tokenizer: Any, task: StageTask) -> Prepared | None:
    """As its validation rows. They are read as an SFT stage would, whatever lengths this stage allows its own rows."""
    if not (stage.eval and (sources := stage.eval.retain)):
        return None
    any_length = {"max_length": None, "max_prompt_length": None, "max_tokens": None, "answer_tokens": 0}
    rendering = stage.rendering_for(task).model_copy(update=any_length)
    seen = joined(task.trained_prompts(), trained.trained_prompts)
    try:
        return prepare("sft", sources, tokenizer, rendering, sources, Split("none", seen))
    except InputError as error:
        raise InputError(f"eval.retain: {error}") from error


def retain_warnings(retained: Prepared | None) -> list[str]:
    if retained is None or (counts := retained.report.validation) is None:
        return []
    warnings = [
        f"eval.retain: {count:,} row(s) {fate}: {reason}"
        for fate in ("dropped", "truncated")
        for reason, count in counts[fate].items()
    ]
    if counts["trained_on"]:
        warnings.append(
            f"eval.retain: {counts['trained_on']:,} of its {counts['rows']:,} rows are trained on, by this stage or "
            "an earlier one"
        )
    return warnings

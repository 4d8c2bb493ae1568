"""The known faults of format 1 that touched a stage, as far as its records show."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from pydantic import ValidationError

from raytune_ft.core.errors import InputError
from raytune_ft.data.columns import plain_name
from raytune_ft.data.rows import rows_and_faults
from raytune_ft.data.sources import Source
from raytune_ft.rewards.settings import REWARDS
from raytune_ft.stage.folder import StageFolder
from raytune_ft.stage.origin import newest_first, read_origin

_ROWS_LOOKED_AT = 50


def known_faults(folder: StageFolder, status: dict[str, Any]) -> list[str]:
    faults = list(_faults(folder, status))
    remedy = "To redo it and the stages after it, delete its folder, or run with another --out"
    return [f"made by an earlier release, in which {'; and '.join(faults)}. {remedy}"] if faults else []


def _faults(folder: StageFolder, status: dict[str, Any]) -> Iterator[str]:
    truncated = status.get("data", {}).get("truncated", {})
    if cut := sum(count for reason, count in truncated.items() if "max_tokens" not in reason):
        yield f"{cut:,} rows were cut to fit ({', '.join(truncated)})"
    if status["kind"] == "export":
        yield "an export left out the trained system prompt, and was not tested for how much of the training it keeps"
    if not (history := newest_first(read_origin(folder.model))):
        return
    settings, *earlier = (stage["settings"] for stage in history)
    if isinstance(settings.get("validation"), float):
        how = "earlier stages may have trained on them" if earlier else "their prompts may also have been trained on"
        yield f"held-out rows were drawn by the seed: {how}, so the held-out metrics may be too good"
    elif isinstance(settings.get("validation"), list):
        yield "rows that are also in the validation file stayed in training, so the held-out metrics may be too good"
    if settings.get("lora") and "learning_rate" not in settings["train"]:
        yield "LoRA got a learning rate meant for full fine-tuning, so it learned little"
    train = settings["train"]
    if train.get("lr_scheduler_type") == "constant" and (train.get("warmup_steps") or train.get("warmup_ratio")):
        yield "the warm-up was passed over"
    if status["kind"] == "grpo" and train.get("max_length"):
        yield "max_length was passed over"
    if status["kind"] == "mcq":
        yield "options were shuffled unasked, which makes an answer such as '1 and 2' false"
    on_several_workers = any(folder.checkpoints.glob("*/rng_state_1.pth"))
    for name, reward in settings.get("rewards", {}).items():
        if reward["use"] == "env_return" and on_several_workers:
            yield f"the reward {name} (env_return) saw only a part of any group that was split between workers"
        if getattr(REWARDS.get(reward["use"]), "revision", 1) > 1:
            yield f"the reward {name} ({reward['use']}) gave some wrong scores, so this result is suspect"
    for source in settings["data"] if isinstance(settings.get("data"), list) else ():
        with suppress(ValidationError, InputError):  # the files may be gone
            yield from _misread(Source.model_validate(source), status["kind"])


def _misread(source: Source, kind: str) -> Iterator[str]:
    if source.on_hub:
        return
    try:
        source.require_one_split()
    except InputError:
        yield f"the test or validation files at {source.path} were trained on"
    rows = [row.values for row in islice(rows_and_faults(source), _ROWS_LOOKED_AT)]
    names = {plain_name(name) for row in rows for name in row}
    if {"prompt", "input"} <= names and not source.columns:
        yield "the `input` column was left out of the prompt"
    if kind == "sft" and "label" in names and names & {"text", "messages", "completion", "output", "response"}:
        yield "the `label` column could be passed over, or taken for the answer"

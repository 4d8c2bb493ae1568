"""The defaults of format 1, with which a stage that began under them goes on to its end."""

import sys
from typing import Any, TypeVar

from pydantic import BaseModel

Stage = TypeVar("Stage", bound=BaseModel)

# What format 1 did unasked, as today's settings ask for it.
SETTINGS = {"overlong": "cut", "shuffle_options": True, "reasoning": "drop"}
_LEARNING_RATES = {"cpt": 2e-5, "sft": 2e-5, "mcq": 5e-5, "orpo": 5e-5, "dpo": 1e-6, "grpo": 1e-6}
_MAX_LENGTH = 1024


def with_format_1_defaults(stage: Stage, seed: int) -> Stage:
    fields, given = type(stage).model_fields, dict(stage)
    changes: dict[str, Any] = {
        name: value for name, value in SETTINGS.items() if name in fields and given[name] == fields[name].default
    }
    train = given["train"]
    options = {
        "learning_rate": train.get("learning_rate", _LEARNING_RATES.get(given["kind"])),
        "max_length": sys.maxsize if given["kind"] == "grpo" else train.max_length or _MAX_LENGTH,
    }
    if train.get("seed") is not None:  # it did not order the rows
        options["data_seed"] = train.get("data_seed", seed)
    if train.get("lr_scheduler_type") == "constant":  # it passed over a warm-up
        options |= {"warmup_steps": 0, "warmup_ratio": 0}
    known = {name: value for name, value in options.items() if value is not None}
    return stage.model_copy(update=changes | {"train": type(train)(**train.model_dump() | known)})

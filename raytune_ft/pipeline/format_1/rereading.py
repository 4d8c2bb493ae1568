"""Reads a finished stage's data by today's rules, without a tokenizer, to find what format 1 got wrong in it."""

import json
import re
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from pydantic import ValidationError

from raytune_ft.core.errors import InputError
from raytune_ft.data.columns import BadRow, Dropped
from raytune_ft.data.examples import shape_of
from raytune_ft.data.left_over import LeftOver, unused_columns
from raytune_ft.data.messages import prompt_turns
from raytune_ft.data.prompt_hashes import prompt_hashes
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.rows import counting_of, rows_and_faults
from raytune_ft.data.shapes import Kind
from raytune_ft.data.sources import Source

_KINDS: dict[str, Kind] = {"cpt": "cpt", "sft": "sft", "mcq": "mcq", "grpo": "prompts"}
_ROWS = 5000  # of each source, so that `status` stays quick
_CONTROL_TOKEN = re.compile(r"<\|\w+\|>|</s>|<end_of_turn>")


@dataclass
class Reading:
    prompts: list[int] = field(default_factory=list)
    faults: dict[str, None] = field(default_factory=dict)
    is_complete: bool = True  # false where the files are gone, on the hub, or longer than was read


def reread(settings: dict[str, Any], key: str) -> Reading:
    """Of a stage's stored `data` or `validation`."""
    given = settings.get(key)
    return (
        _reread(json.dumps(given), _KINDS.get(settings["kind"], "preference")) if isinstance(given, list) else Reading()
    )


@cache
def _reread(sources: str, kind: Kind) -> Reading:
    reading = Reading()
    for given in json.loads(sources):
        try:
            source = Source.model_validate(given | {"limit": min(given.get("limit") or _ROWS, _ROWS)})
            reading.is_complete &= not source.on_hub and _read(source, kind, reading) < _ROWS
        except LeftOver as error:
            reading.faults[f"the column '{error.names[0]}' was passed over"] = None
        except (ValidationError, InputError):
            reading.is_complete = False
    return reading


def _read(source: Source, kind: Kind, reading: Reading) -> int:
    try:
        source.require_one_split()
    except InputError:
        reading.faults[f"the test or validation files at {source.path} were trained on"] = None
    rows, count = partial(rows_and_faults, source, "file" if kind == "cpt" else "line"), 0
    counting, rendering = counting_of(rows, source), Rendering()
    for row in rows():
        count += 1
        try:
            shape = shape_of(kind, fields := row.fields(), rendering, counting)
        except Dropped as reason:
            if "labelled false" in str(reason) and not (row.values.get("label") is False and "prompt" in row.values):
                reading.faults["rows labelled false were trained on"] = None
            continue
        except BadRow:
            if not source.skip_bad_rows:
                reading.faults["rows with a gap were filled from other columns"] = None
            continue
        unused_columns(fields, kind, row.where)
        reading.prompts.append(prompt_hashes(shape, fields).user_turns)
        if {"prompt", "input"} <= fields.used.keys() and "input" not in source.columns:
            reading.faults["the input column was left out of the prompt"] = None
        if "text" in fields.used and fields.used.keys() & {"answer", "completion"} and not source.columns:
            reading.faults["the text was trained on without its label"] = None
        is_templated = any(prompt_turns(value) for value in row.values.values() if isinstance(value, str))
        if kind != "cpt" and not is_templated and _CONTROL_TOKEN.search(str(shape)):
            reading.faults["control tokens in the rows' text were trained as real ones"] = None
    return count

"""From a stage's `kind` to its class."""

import importlib
from pathlib import Path
from typing import Any

from raytune_ft.core import plugins
from raytune_ft.core.errors import InputError, did_you_mean
from raytune_ft.core.settings import error_at
from raytune_ft.stages.base import Stage

KINDS = ("cpt", "sft", "mcq", "grpo", "dpo", "orpo", "export")


def parse_stage(given: Any, folder: Path | None = None) -> Stage:
    """Raises ValueError, in pydantic's forms, for settings that aren't a stage."""
    if isinstance(given, Stage):
        return given
    if not isinstance(given, dict) or not isinstance(kind := given.get("kind"), str):
        raise ValueError(f"a stage needs a `kind`, one of: {', '.join(KINDS)}")
    try:
        if plugins.is_plugin(kind):
            kind = plugins.resolve(kind, folder or Path.cwd())
        stage_class = class_of(kind)
    except (ValueError, InputError) as error:
        raise error_at("kind", str(error)) from None
    return stage_class.model_validate(given | {"kind": kind}, context={"folder": folder})


def class_of(kind: str) -> type[Stage]:
    if kind in KINDS:
        return getattr(importlib.import_module(f"raytune_ft.stages.{kind}"), f"{kind.capitalize()}Stage")
    if not plugins.is_plugin(kind):
        raise ValueError(f"unknown kind '{kind}'; {did_you_mean(kind, KINDS)}")
    found = plugins.load(kind)
    if not (isinstance(found, type) and issubclass(found, Stage)):
        raise ValueError(f"{kind} is not a subclass of raytune_ft.Stage")
    return found

"""From a stage's `kind` to its class."""

from pathlib import Path
from typing import Any

from pydantic import SerializerFunctionWrapHandler, model_serializer

from raytune_ft.core import plugins
from raytune_ft.core.errors import InputError, did_you_mean
from raytune_ft.core.registry import Registry, is_users
from raytune_ft.core.secrets import leaves, require_set, revealed
from raytune_ft.core.settings import error_at
from raytune_ft.stage.base import Stage, StageContext

KINDS = ("cpt", "sft", "mcq", "grpo", "dpo", "orpo", "kto", "reward", "distill", "generate", "export")
_BUILT_IN = {
    kind: f"raytune_ft.{'export.stage' if kind == 'export' else f'algorithms.{kind}'}:{kind.capitalize()}Stage"
    for kind in KINDS
}
STAGES = Registry("stages", _BUILT_IN)


def parse_stage(given: Any, folder: Path | None = None) -> Stage:
    """Raises ValueError, in pydantic's forms, for settings that aren't a stage."""
    if isinstance(given, Stage):
        return given
    if not isinstance(given, dict) or not isinstance(kind := given.get("kind"), str):
        raise ValueError(f"a stage needs a `kind`, one of: {', '.join(STAGES)}")
    try:
        if plugins.is_plugin(kind):
            kind = plugins.resolve(kind, folder or Path.cwd())
        stage_class = class_of(kind)
    except (ValueError, InputError) as error:
        raise error_at("kind", str(error)) from None
    given = given | {"kind": kind}
    if is_users(kind) and any(isinstance(leaf, str) and "${env:" in leaf for _, leaf in leaves(given)):
        stage_class, given = _keeping_references(stage_class, given), revealed(given)
    return stage_class.model_validate(given, context={"folder": folder})


def class_of(kind: str) -> type[Stage]:
    if not plugins.is_plugin(kind) and kind not in STAGES:
        raise ValueError(f"unknown kind '{kind}'; {did_you_mean(kind, STAGES)}")
    entry = STAGES.entry(kind)
    found = entry.load() if entry else plugins.load(_BUILT_IN.get(kind, kind))
    if not (isinstance(found, type) and issubclass(found, Stage)):
        raise ValueError(f"{kind} is not a subclass of raytune_ft.Stage")
    return found


def fingerprint(kind: str) -> str:
    """What stands for the kind in a stage's key: a file's code, or a name with a third party's version."""
    if plugins.is_plugin(kind):
        return plugins.fingerprint(kind)
    return " ".join(filter(None, (kind, STAGES.version(kind))))


def _keeping_references(stage_class: type[Stage], written: dict[str, Any]) -> type[Stage]:
    """A user's stage is its own settings. So its validators and methods get the secrets, and its dumps don't."""

    class Referring(stage_class):  # type: ignore[valid-type,misc]
        @model_serializer(mode="wrap")
        def _with_references(self, dump: SerializerFunctionWrapHandler) -> Any:
            aliases = {field.alias: name for name, field in stage_class.model_fields.items() if field.alias}
            return _as_written(dump(self), written | {aliases.get(key, key): item for key, item in written.items()})

        def run_and_record(self, context: StageContext) -> None:
            require_set(written)
            super().run_and_record(context)

    for name in ("__module__", "__name__", "__qualname__"):
        setattr(Referring, name, getattr(stage_class, name))
    return Referring


def _as_written(dumped: Any, written: Any) -> Any:
    if not any(isinstance(leaf, str) and "${env:" in leaf for _, leaf in leaves(written)):
        return dumped
    if isinstance(dumped, dict) and isinstance(written, dict):
        return {key: _as_written(item, written.get(key)) for key, item in dumped.items()}
    return written

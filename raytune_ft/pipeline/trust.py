"""What a model's origin.json may make a command do.

It can name rewards, tools, environments and stages, which run code or call servers. A run's folder is trusted as its
job file is. Any other folder may come from a stranger, so there they need --trust-remote-code.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raytune_ft.core.errors import InputError
from raytune_ft.core.registry import is_users
from raytune_ft.core.secrets import references
from raytune_ft.stage.run_record import RECORD

_ONLY_READ_TEXT = (
    "chrf",
    "exact_answer",
    "json_fields",
    "json_schema",
    "label",
    "length",
    "regex",
    "rouge",
    "token_f1",
)
_ONLY_RUN_THE_ENV = ("action_format", "env_return")


def is_trusted(model: Path | None, trust_remote_code: bool) -> bool:
    folders = model.resolve().parents if model else ()
    return trust_remote_code or any(each.name == "stages" and each.with_name(RECORD).is_file() for each in folders)


def untrusted(what: str) -> InputError:
    return InputError(
        f"the model's origin.json names {what}, which can run code or call a server, and the model lies in no run's "
        "folder. Name your own, or read that file and pass --trust-remote-code"
    )


def risky_options(env: Mapping[str, Any]) -> list[str]:
    """Of an environment. Gymnasium imports the module of an id such as `module:Name`."""
    return [
        name
        for name, value in env.items()
        if (name in ("adapter", "url") and value) or (name == "id" and ":" in str(value)) or any(references(value))
    ]


def harmless_rewards(
    rewards: Mapping[str, Any], env: Mapping[str, Any] | None
) -> tuple[dict[str, Any], Mapping[str, Any] | None]:
    """Those of a stage's stored rewards that need no trust, with its environment if that needs none."""
    env = None if env is None or is_users(env["use"]) or risky_options(env) else env
    allowed = _ONLY_READ_TEXT + (_ONLY_RUN_THE_ENV if env else ())
    return {name: reward for name, reward in rewards.items() if reward["use"] in allowed}, env

"""The names, types and defaults of TRL's settings, stored so that a job file is checked without importing TRL.

After upgrading TRL or Transformers, store them again: python -m raytune_ft.training.trl_names
"""

import dataclasses
import enum
import json
import re
from functools import cache
from pathlib import Path
from typing import Any, get_args

SHARED = "TrainingArguments"
_FILE = Path(__file__).with_suffix(".json")
_DEFAULTS_FILE = _FILE.with_name("trl_defaults.json")
_CONFIGS = ("SFTConfig", "DPOConfig", "GRPOConfig", "KTOConfig", "RewardConfig", "DistillationConfig")
_TYPES = {"bool", "int", "float", "str", "dict", "list", "None"}

Accepted = dict[str, list[str]]  # a setting's name, and its types or, as `=value`, its choices


@cache
def accepted(config_name: str) -> Accepted:
    stored = json.loads(_FILE.read_text())
    return {name: kinds.split() for name, kinds in (stored[SHARED] | stored[config_name]).items()}


@cache
def defaults(config_name: str) -> dict[str, Any]:
    stored = json.loads(_DEFAULTS_FILE.read_text())
    return dict(stored[SHARED] | stored[config_name])


def config_class(config_name: str) -> Any:
    import transformers
    import trl

    return getattr(transformers if config_name == SHARED else trl, config_name)


def installed() -> dict[str, dict[str, str]]:
    shared = _fields(SHARED)
    own = {
        config: {name: kinds for name, kinds in _fields(config).items() if name not in shared} for config in _CONFIGS
    }
    return {SHARED: shared, **own}


def installed_defaults() -> dict[str, dict[str, Any]]:
    shared = _defaults(SHARED)
    own = {
        config: {name: value for name, value in _defaults(config).items() if shared.get(name, ...) != value}
        for config in _CONFIGS
    }
    return {SHARED: shared, **own}


def _defaults(config_name: str) -> dict[str, Any]:
    fields = (field for field in dataclasses.fields(config_class(config_name)) if field.init)
    return {
        one.name: one.default if one.default_factory is dataclasses.MISSING else one.default_factory() for one in fields
    }


def _fields(config_name: str) -> dict[str, str]:
    return {field.name: _kinds(field.type) for field in dataclasses.fields(config_class(config_name)) if field.init}


def _kinds(annotation: Any) -> str:
    for part in get_args(annotation):
        if isinstance(part, type) and issubclass(part, enum.Enum):
            return " ".join(f"={choice.value}" for choice in part)
    words = re.findall(r"\w+", re.sub(r"(dict|list)\[[^]]*\]", r"\1", str(annotation).replace("NoneType", "None")))
    return " ".join(sorted(_TYPES.intersection(words)))


if __name__ == "__main__":
    _FILE.write_text(json.dumps(installed(), indent=1) + "\n")
    _DEFAULTS_FILE.write_text(json.dumps(installed_defaults(), indent=1) + "\n")

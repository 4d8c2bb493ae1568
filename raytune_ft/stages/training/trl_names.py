"""The names and types of TRL's settings, stored so that a job file is checked without importing TRL.

After upgrading TRL or Transformers, store them again: python -m raytune_ft.stages.training.trl_names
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
_TYPES = {"bool", "int", "float", "str", "dict", "list", "None"}

Accepted = dict[str, list[str]]  # a setting's name, and its types or, as `=value`, its choices


@cache
def accepted(config_name: str) -> Accepted:
    stored = json.loads(_FILE.read_text())
    return {name: kinds.split() for name, kinds in (stored[SHARED] | stored[config_name]).items()}


def config_class(config_name: str) -> Any:
    import transformers
    import trl

    return getattr(transformers if config_name == SHARED else trl, config_name)


def installed() -> dict[str, dict[str, str]]:
    shared = _fields(SHARED)
    own = {
        config: {name: kinds for name, kinds in _fields(config).items() if name not in shared}
        for config in ("SFTConfig", "DPOConfig", "GRPOConfig")
    }
    return {SHARED: shared, **own}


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

"""The base of every settings class. Nothing that defines settings may import torch, Ray or Transformers on import."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationInfo, model_validator
from pydantic_core import PydanticCustomError

from raytune_ft.core.errors import did_you_mean


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_by_name=True)

    @model_validator(mode="before")
    @classmethod
    def _name_the_nearest_key(cls, given: Any) -> Any:
        if isinstance(given, dict) and cls.model_config.get("extra") == "forbid":
            spelled = {field.alias or name for name, field in cls.model_fields.items()}
            for key in given:
                if key not in spelled and key not in cls.model_fields:
                    raise error_at(key, f"unknown key '{key}'; {did_you_mean(str(key), spelled)}")
        return given


def error_at(path: Any, message: str) -> PydanticCustomError:
    """An error about a key (or a tuple of nested keys) below the value being validated, so that its line is named."""
    below = path if isinstance(path, tuple) else (path,)
    return PydanticCustomError("below", "{message}", {"message": message, "below": below})


def job_folder(info: ValidationInfo) -> Path:
    """Where relative paths start: the job file's folder, or the working directory for a command's arguments."""
    return Path((info.context or {}).get("folder") or Path.cwd())


def nested_values(value: Any) -> Iterator[Any]:
    """The value and all that it holds, at any depth."""
    yield value
    if isinstance(value, BaseModel):
        value = dict(value)
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
        yield from nested_values(item)

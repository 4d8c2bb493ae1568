"""The base of every settings class. Nothing that defines settings may import torch, Ray or Transformers on import."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationInfo


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_by_name=True)


def job_folder(info: ValidationInfo) -> Path:
    """Where relative paths start: the job file's folder, or the working directory for a command's arguments."""
    return Path((info.context or {}).get("folder") or Path.cwd())

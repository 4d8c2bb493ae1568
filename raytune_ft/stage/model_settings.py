"""The `model:` and `lora:` parts of a job file."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, ValidationInfo, field_validator, model_validator

from raytune_ft.core.settings import Settings, job_folder

_DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


class ModelSpec(Settings):
    path: str = Field(min_length=1)
    revision: str | None = None
    quantize: Literal["nf4"] | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    tokenizer: str | None = None
    chat_template: str | None = None
    trust_remote_code: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"path": given} if isinstance(given, str) else given

    @field_validator("dtype", mode="before")
    @classmethod
    def _short_dtype(cls, given: Any) -> Any:
        return _DTYPE_NAMES.get(given, given) if isinstance(given, str) else given

    @field_validator("path", "tokenizer")
    @classmethod
    def _local_or_hub(cls, name: str | None, info: ValidationInfo) -> str | None:
        if name is None:
            return None
        local = job_folder(info) / Path(name).expanduser()
        if local.exists():
            return str(local.resolve())
        if name.startswith(("/", ".", "~")) or name.count("/") > 1 or name.endswith(".json"):
            raise ValueError(f"no such file or folder: {local}")
        return name

    @field_validator("chat_template")
    @classmethod
    def _template_text(cls, given: str | None, info: ValidationInfo) -> str | None:
        if given is None or "{{" in given or "{%" in given:
            return given
        file = job_folder(info) / Path(given).expanduser()
        if not file.is_file():
            raise ValueError(f"should be a Jinja template or a file that holds one; no such file: {file}")
        return file.read_text(encoding="utf-8-sig")

    @property
    def folder(self) -> Path | None:
        """None for a model on the hub."""
        return Path(self.path) if Path(self.path).is_absolute() else None

    def at(self, folder: Path) -> "ModelSpec":
        """A model derived from this one and saved in a folder, to be loaded in the same way."""
        saved_with_it = {"revision": None, "tokenizer": None, "chat_template": None}
        return self.model_copy(update={"path": str(folder.absolute()), **saved_with_it})


class Lora(Settings):
    r: PositiveInt = 16
    alpha: PositiveFloat = 32
    dropout: float = Field(0.0, ge=0, lt=1)
    targets: tuple[str, ...] | None = Field(None, min_length=1)  # None: every linear layer that LoRA can serve

    @field_validator("targets", mode="before")
    @classmethod
    def _one_or_all(cls, given: Any) -> Any:
        if isinstance(given, str):
            return None if given == "all-linear" else [given]
        return given

"""The `model:` and `lora:` parts of a job file."""

import re
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, ValidationInfo, field_validator, model_validator

from raytune_ft.core.settings import Settings, job_folder
from raytune_ft.core.stage_paths import stage_in, with_stage_as_path

_DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


class ModelSpec(Settings):
    path: str = Field(min_length=1)
    revision: str | None = None
    quantize: Literal["nf4"] | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    attention: str | None = Field(None, min_length=1)  # Transformers' attn_implementation, which only changes rounding
    tokenizer: str | None = None
    chat_template: str | None = None  # Jinja text, or the model to take it from
    add_tokens: tuple[str, ...] = ()
    trust_remote_code: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"path": given} if isinstance(given, str) else with_stage_as_path(given)

    @field_validator("dtype", mode="before")
    @classmethod
    def _short_dtype(cls, given: Any) -> Any:
        return _DTYPE_NAMES.get(given, given) if isinstance(given, str) else given

    @field_validator("path", "tokenizer")
    @classmethod
    def _local_or_hub(cls, name: str | None, info: ValidationInfo) -> str | None:
        if name is None or stage_in(name):
            return name
        local = job_folder(info) / Path(name).expanduser()
        if local.exists():
            return str(local.resolve())
        if name.startswith(("/", ".", "~")) or name.count("/") > 1 or name.endswith(".json"):
            raise ValueError(f"no such file or folder: {local}")
        return name

    @field_validator("chat_template")
    @classmethod
    def _template_text(cls, given: str | None, info: ValidationInfo) -> str | None:
        if given is None or _is_jinja(given):
            return given
        file = job_folder(info) / Path(given).expanduser()
        if file.is_dir():
            return str(file.resolve())
        if file.is_file():
            text = file.read_text(encoding="utf-8-sig")
            if file.suffix == ".json" or not _is_jinja(text):
                raise ValueError(f"{file} is no Jinja template; to take a model's, name its folder")
            return text
        if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", given) or file.suffix in (".jinja", ".j2", ".txt", ".json"):
            raise ValueError(f"should be a Jinja template, a file that holds one, or a model; no such file: {file}")
        return given

    @field_validator("add_tokens", mode="before")
    @classmethod
    def _distinct_tokens(cls, given: Any) -> Any:
        tokens = [given] if isinstance(given, str) else given
        for place, token in enumerate(tokens if isinstance(tokens, list | tuple) else ()):
            if isinstance(token, str) and (not token.strip() or token in tokens[:place]):
                raise ValueError(f"{token!r} is {'listed twice' if token.strip() else 'blank'}")
        return tokens

    @property
    def template_model(self) -> str | None:
        """The model whose chat template this one takes."""
        return None if self.chat_template is None or _is_jinja(self.chat_template) else self.chat_template

    @property
    def folder(self) -> Path | None:
        """None for a model on the hub."""
        return Path(self.path) if Path(self.path).is_absolute() else None

    def at(self, folder: Path) -> "ModelSpec":
        """A model derived from this one and saved in a folder, to be loaded in the same way."""
        saved_with_it = {"revision": None, "tokenizer": None, "chat_template": None, "add_tokens": ()}
        return self.model_copy(update={"path": str(folder.absolute()), **saved_with_it})


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


class Lora(Settings):
    r: PositiveInt = 16
    alpha: PositiveFloat = 32
    dropout: float = Field(0.0, ge=0, lt=1)
    targets: tuple[str, ...] | None = Field(None, min_length=1)  # None: every linear layer that LoRA can serve
    dora: bool = False
    rslora: bool = False
    modules_to_save: tuple[str, ...] = ()  # trained in full, and saved with the adapter

    @field_validator("modules_to_save", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given or ()

    @field_validator("targets", mode="before")
    @classmethod
    def _one_or_all(cls, given: Any) -> Any:
        if isinstance(given, str):
            return None if given == "all-linear" else [given]
        return given

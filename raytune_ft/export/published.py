"""The allow-list of what leaves this machine: which files are pushed, and which settings a card shows."""

import json
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from raytune_ft.core.files import read_json
from raytune_ft.core.plugins import is_plugin
from raytune_ft.data.sources import HUB

_TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("*.tiktoken", "tekken.json", "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
_ADAPTER = (
    "adapter_config.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "generation_config.json",
    *_TOKENIZER,
)
_MERGED_MODEL = (
    *("config.json", "model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"),
)
_MODEL_FILES = (*_MERGED_MODEL, *_ADAPTER, *(f"adapter/{name}" for name in _ADAPTER), "*.gguf", "Modelfile")
_PLACE = re.compile(r"\w+://|[~.]{0,2}/[^/\s]+/|[A-Za-z]:\\")

_STAGE_KEYS = ("chat", "freeze_embeddings", "keep_best")
_TRAIN_KEYS = (
    *("learning_rate", "lr_scheduler_type", "warmup_steps", "warmup_ratio", "weight_decay", "max_grad_norm", "optim"),
    *("batch_size", "per_device_train_batch_size", "gradient_accumulation_steps", "max_steps", "num_train_epochs"),
    *("max_length", "max_prompt_length", "max_completion_length", "num_generations", "num_iterations"),
    *("beta", "loss_type", "temperature", "top_p", "top_k", "epsilon", "epsilon_high"),
)
_PLUG_IN = "a plug-in"


def is_model_file(name: str) -> bool:
    """Whether a file of this name in a repository is a part of a model, which a push then replaces."""
    return any(name.count("/") == pattern.count("/") and fnmatchcase(name, pattern) for pattern in _MODEL_FILES)


def published_files(export: Path) -> dict[str, Path | bytes]:
    """By their names in the repository. The merged model goes at the top, so that the repository's name loads it."""
    files = {
        file.relative_to(export).as_posix().removeprefix("merged/"): file
        for file in sorted(export.rglob("*"))
        if file.is_file()
    }
    return {
        name: json.dumps(without_places(read_json(file)), indent=2).encode() if name.endswith("config.json") else file
        for name, file in files.items()
        if is_model_file(name) or name == "README.md" or file.suffix == ".py"  # the code that the model needs
    }


def without_places(config: Any) -> Any:
    """A library's config file, less the entries that say where a file lay. A hub name stays."""
    if not isinstance(config, dict):
        return config
    return {
        key: value if re.search(r"(_tokens?|_tokens_decoder|chat_template)$", key) else without_places(value)
        for key, value in config.items()
        if not _is_place(key, value)
    }


def _is_place(key: str, value: Any) -> bool:
    if isinstance(value, list):
        return any(_is_place(key, each) for each in value)
    if not isinstance(value, str) or re.search(r"(_tokens?|chat_template)$", key):
        return False
    is_hub_name = key == "base_model_name_or_path" and not Path(value).is_absolute()
    return not is_hub_name and bool(_PLACE.match(value) or re.search(r"(path|_file|_dir)$", key))


def published_kind(kind: str) -> str:
    return _PLUG_IN if is_plugin(kind) else kind


def published_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Of a stage. Anything that is not named here could hold an address, a prompt or a secret."""
    shown = {key: _rows(settings.get(key)) for key in ("data", "validation")}
    shown |= {"env": _env(settings.get("env")), "eval": _rows(settings.get("eval"))}
    shown["rewards"] = {
        name: {"use": published_kind(reward["use"]), **_only(reward, "weight")}
        for name, reward in _mapping(settings.get("rewards")).items()
        if "use" in _mapping(reward)
    }
    shown |= {
        "train": _only(settings.get("train"), *_TRAIN_KEYS),
        "lora": _only(settings.get("lora"), "r", "alpha", "dropout", "targets"),
    }
    return {key: value for key, value in shown.items() if value} | _only(settings, *_STAGE_KEYS)


def _rows(given: Any) -> Any:
    if isinstance(given, list):
        return [
            {"path": path.removeprefix(HUB) if path.startswith(HUB) else Path(path.partition("?")[0]).name}
            | _only(source, "subset", "split", "revision", "limit", "repeat")
            for source in given
            if isinstance(path := _mapping(source).get("path"), str)
        ]
    if isinstance(given, dict):
        return {"env": _env(given.get("env")), **_only(given, "episodes")}
    return given if isinstance(given, float) else None


def _env(given: Any) -> str | None:
    return published_kind(given["use"]) if "use" in _mapping(given) else None


def _only(given: Any, *keys: str) -> dict[str, Any]:
    return {key: given[key] for key in keys if _mapping(given).get(key) is not None}


def _mapping(given: Any) -> dict[str, Any]:
    """A user's stage may use these names for anything."""
    return given if isinstance(given, dict) else {}

"""Inference with any model (a folder, a run, a hub name, a GGUF file or an endpoint), set up as it was trained."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raytune_ft.config.document import given_values, parse_arguments
from raytune_ft.core.errors import InputError
from raytune_ft.data.sources import Source
from raytune_ft.envs.settings import EnvEval, EnvSpec
from raytune_ft.models.identity import pin
from raytune_ft.pipeline.history import env_as_trained, reading_as_trained
from raytune_ft.pipeline.model_lookup import download_model, find_model
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.storage.remote import is_uri

if TYPE_CHECKING:
    from raytune_ft.rollouts.loop import Sampler

Overrides = Mapping[str, Any] | Sequence[str] | None


def model_of_stage(model: str, stage: str | None, endpoint: str | None = None) -> str:
    if stage is not None and endpoint is not None:
        raise InputError("--stage is for a run's folder, not for a model at --endpoint")
    return model if stage is None else find_model(model, stage).path


def find_pinned(model: str, trust_remote_code: bool) -> ModelSpec:
    if is_gguf(model):
        raise InputError(f"{model} is a GGUF file; here a hub name or a folder is needed")
    return pin(find_model(model)).model_copy(update={"trust_remote_code": trust_remote_code})


def is_gguf(model: str) -> bool:
    path = Path(model.partition("?")[0] if is_uri(model) else model).expanduser()
    return path.suffix.lower() == ".gguf" and not path.is_dir()


def model_folder(model: str) -> Path | None:
    """Where its origin.json would be. None for a hub name."""
    return _gguf_file(model).with_name("merged") if is_gguf(model) else find_model(model).folder


def source_as_trained(trained: Path | None, data: str, settings: Overrides, note: Callable[[str], None]) -> Source:
    """The file, read as the stages of the model in `trained` read theirs, but for what `settings` say."""
    reading = reading_as_trained(trained, parse_arguments(Source, "--data", {"path": data}, settings))
    source = parse_arguments(Source, "--data", reading | {"path": data}, settings)
    if taken := {key: value for key, value in source.model_dump(mode="json").items() if reading.get(key, ...) == value}:
        note(f"read as in training: {json.dumps(taken, ensure_ascii=False)}")
    return source


def episodes_as_trained(
    trained: Path | None,
    flag: str,
    env: dict[str, Any],
    settings: Overrides,
    limits: dict[str, Any],
    *,
    all_tasks: bool = False,
) -> EnvEval:
    """The environment and the limits that the model in `trained` knows, under what the caller gives."""
    which = {keys[0]: value for keys, value, _ in given_values(settings) if keys == ("id",)}  # of Gymnasium's
    options, known_limits = env_as_trained(trained, env | which)
    options |= {"tasks": None} if all_tasks else {}
    spec = parse_arguments(EnvSpec, flag, options | env, settings)
    return parse_arguments(EnvEval, flag, known_limits | limits | {"env": spec}, None)


@contextmanager
def answering(
    model: str, endpoint: str | None, llama_cpp: Path | None, trust_remote_code: bool, max_new_tokens: int
) -> Iterator["Sampler"]:
    if endpoint is not None:
        from raytune_ft.rollouts.endpoint import EndpointSampler

        yield EndpointSampler(endpoint, model, max_new_tokens)
    elif is_gguf(model):
        from raytune_ft.export.served import gguf_sampler

        with gguf_sampler(_gguf_file(model), max_new_tokens, llama_cpp) as sampler:
            yield sampler
    else:
        spec = find_pinned(model, trust_remote_code)
        from raytune_ft.pipeline.scoring import sampler_for

        yield sampler_for(spec, max_new_tokens)


def score_rows(
    model: str, source: Source, tokenizer: str | None, llama_cpp: Path | None, trust_remote_code: bool
) -> dict[str, Any]:
    if is_gguf(model):
        from raytune_ft.export.served import score_gguf

        tokenizer_of = find_pinned(tokenizer, trust_remote_code) if tokenizer else None
        return score_gguf(_gguf_file(model), [source], tokenizer_of, llama_cpp)
    spec = find_pinned(model, trust_remote_code)
    from raytune_ft.pipeline.scoring import score_on_data

    return score_on_data(spec, [source])


def _gguf_file(model: str) -> Path:
    return download_model(model) if is_uri(model) else Path(model).expanduser().absolute()

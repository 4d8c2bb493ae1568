"""Inference with any model (a folder, a run, a hub name, a GGUF file or an endpoint), set up as it was trained."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from raytune_ft.config.document import given_values, parse_arguments, parse_override
from raytune_ft.core.errors import InputError
from raytune_ft.core.settings import Settings
from raytune_ft.data.sources import Source
from raytune_ft.envs.settings import EnvEval, EnvSpec
from raytune_ft.models.identity import pin
from raytune_ft.pipeline.history import env_as_trained, reading_as_trained
from raytune_ft.pipeline.model_lookup import download_model, find_model
from raytune_ft.pipeline.trust import is_trusted, risky_options, untrusted
from raytune_ft.rewards.settings import RewardSpec
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.stage.origin import read_origin
from raytune_ft.storage.remote import is_uri
from raytune_ft.tools.settings import ToolSpec, from_flags

if TYPE_CHECKING:
    from raytune_ft.rollouts.loop import Sampler

Overrides = Mapping[str, Any] | Sequence[str] | None
GivenRewards = Mapping[str, Any] | Sequence[str] | None


@dataclass(frozen=True)
class Candidate:
    """A model to evaluate, and how to reach it."""

    name: str
    endpoint: str | None = None
    llama_cpp: Path | None = None
    trust_remote_code: bool = False

    @property
    def spec(self) -> ModelSpec | None:
        return None if self.endpoint else local_spec(self.name, self.trust_remote_code)

    @property
    def is_trusted(self) -> bool:
        return is_trusted(self.spec.folder if self.spec else None, self.trust_remote_code)

    @property
    def origin(self) -> dict[str, Any]:
        return read_origin(spec.folder) if (spec := self.spec) and spec.folder else {}


@dataclass(frozen=True)
class Sampling:
    """For pass@k."""

    ks: Sequence[int]
    samples: int
    temperature: float

    @classmethod
    def of(cls, ks: Sequence[int], samples: int | None, temperature: float | None) -> Self | None:
        if not ks:
            if samples or temperature is not None:
                raise InputError("--samples and --temperature are for --pass-at; other answers are greedy")
            return None
        if min(ks) < 1 or (samples is not None and samples < max(ks)):
            raise InputError("--pass-at takes a k from 1 up to --samples")
        if temperature is not None and not temperature > 0:
            raise InputError("--temperature should be above 0, or all samples would be the greedy answer")
        return cls(sorted(set(ks)), samples or max(ks), temperature or 1.0)


@dataclass(frozen=True)
class Request:
    """What a caller says of the answers. Rewards, tools and a limit that are left out are those of training."""

    rewards: dict[str, RewardSpec]
    tools: tuple[ToolSpec, ...]
    max_tokens: int | None
    out: Path | None  # for each row's answer

    @classmethod
    def of(cls, rewards: GivenRewards, tools: Sequence[str], max_tokens: int | None, out: Any) -> Self:
        if max_tokens is not None and max_tokens < 1:
            raise InputError("--max-tokens should be at least 1")
        flags = [tools] if isinstance(tools, str) else tools
        return cls(parse_rewards(rewards), from_flags(flags), max_tokens, _answer_file(out))


def _answer_file(out: str | os.PathLike[str] | None) -> Path | None:
    """Refused before any answer is paid for."""
    if out is None:
        return None
    file = Path(out).expanduser().resolve()
    if file.suffix != ".jsonl" or not file.parent.is_dir():
        raise InputError(f"--out should be a .jsonl file in a folder that exists, not {file}")
    if file.exists() and (file.is_dir() or file.read_bytes()[:9] not in (b"", b'{"where":')):
        raise InputError(f"--out would replace {file}, which doesn't hold earlier answers; choose another name")
    return file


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
    return gguf_file(model).with_name("merged") if is_gguf(model) else find_model(model).folder


def local_spec(model: str, trust_remote_code: bool) -> ModelSpec | None:
    """What has its tokenizer and history. For a GGUF file that is the merged model beside it, if there is one."""
    if not is_gguf(model):
        return find_pinned(model, trust_remote_code)
    merged = gguf_file(model).with_name("merged")
    return (
        ModelSpec(path=str(merged), trust_remote_code=trust_remote_code) if (merged / "config.json").exists() else None
    )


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
    trust_remote_code: bool = False,
) -> EnvEval:
    """The environment and the limits that the model in `trained` knows, under what the caller gives."""
    which = {keys[0]: value for keys, value, _ in given_values(settings) if keys == ("id",)}  # of Gymnasium's
    options, known_limits = env_as_trained(trained, env | which)
    given = {keys[0] for keys, _, _ in given_values(settings) if len(keys) == 1}
    if (risky := set(risky_options(options)) - given) and not is_trusted(trained, trust_remote_code):
        raise untrusted(f"the environment's {min(risky)}")
    options |= {"tasks": None} if all_tasks else {}
    spec = parse_arguments(EnvSpec, flag, options | env, settings)
    return parse_arguments(EnvEval, flag, known_limits | limits | {"env": spec}, None)


def parse_rewards(given: GivenRewards) -> dict[str, RewardSpec]:
    """By name, as in a job file; or each as `--reward` takes it: `[NAME=]USE`, or `[NAME=]{use: USE, OPTION: …}`."""
    if isinstance(given, Mapping):
        return parse_arguments(_Rewards, "--reward", {}, {"rewards": given}).rewards
    rewards: dict[str, RewardSpec] = {}
    for text in [given] if isinstance(given, str) else given or ():
        name, written = re.fullmatch(r"(?:([\w.-]+)=)?(.*)", text.strip(), re.DOTALL).groups()  # type: ignore[union-attr]
        value = parse_override(f"reward={written}")[1] if written.startswith("{") else {"use": written}
        reward = parse_arguments(RewardSpec, "--reward", value, None)
        if (name := name or reward.use.rpartition(":")[2]) in rewards:
            raise InputError(f"two rewards are called '{name}'; give one another name, as in --reward other={name}")
        rewards[name] = reward
    return rewards


class _Rewards(Settings):
    rewards: dict[str, RewardSpec]


@contextmanager
def answering(
    model: str,
    endpoint: str | None,
    llama_cpp: Path | None,
    trust_remote_code: bool,
    max_new_tokens: int,
    temperature: float = 0.0,
) -> Iterator["Sampler"]:
    if endpoint is not None:
        from raytune_ft.rollouts.endpoint import EndpointSampler

        yield EndpointSampler(endpoint, model, max_new_tokens, temperature)
    elif is_gguf(model):
        from raytune_ft.export.served import gguf_sampler

        with gguf_sampler(gguf_file(model), max_new_tokens, llama_cpp, temperature=temperature) as sampler:
            yield sampler
    else:
        spec = find_pinned(model, trust_remote_code)
        from raytune_ft.pipeline.scoring import sampler_for

        yield sampler_for(spec, max_new_tokens, temperature)


def score_gguf_file(
    model: str, source: Source, tokenizer: str | None, llama_cpp: Path | None, trust_remote_code: bool
) -> dict[str, Any]:
    from raytune_ft.export.served import score_gguf

    tokenizer_of = find_pinned(tokenizer, trust_remote_code) if tokenizer else None
    return score_gguf(gguf_file(model), [source], tokenizer_of, llama_cpp)


def gguf_file(model: str) -> Path:
    return download_model(model) if is_uri(model) else Path(model).expanduser().absolute()

"""The commands that take a model."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from raytune_ft.cli.jobs import AsJson
from raytune_ft.cli.output import chatter_to, err, harmless, out, print_json, say
from raytune_ft.core.errors import InputError
from raytune_ft.storage.remote import is_uri

Model = Annotated[str, typer.Argument(help="A hub name, a model or adapter folder, or a run's folder or URI.")]
AnyModel = Annotated[
    str, typer.Argument(help="A hub name, a model, adapter or run's folder, a GGUF file, or a name at --endpoint.")
]
Endpoint = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Ask an OpenAI-compatible server, with any key in RAYTUNE_FT_ENDPOINT_KEY."),
]
LlamaCpp = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The folder of llama.cpp's programs, if not on PATH.")
]
FromStage = Annotated[
    str | None, typer.Option("--stage", metavar="NAME", help="Of a run: this stage's model, in place of the last.")
]
TrustCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run the code that the model brings with it.")]


def evaluate(
    model: AnyModel,
    env: Annotated[str | None, typer.Option(metavar="NAME", help="Drive whole episodes of this environment.")] = None,
    url: Annotated[str | None, typer.Option(help="A remote simulator, in place of the built-in one.")] = None,
    episodes: Annotated[int, typer.Option(min=1, help="Episodes for each task.")] = 5,
    data: Annotated[str | None, typer.Option(metavar="FILE", help="Score the rows of this file.")] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A setting of the environment or of the data source."),
    ] = None,
    endpoint: Endpoint = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The model that a GGUF file from elsewhere was made of.")
    ] = None,
    as_trained: Annotated[
        bool,
        typer.Option(
            "--as-trained/--as-given",
            help="Start from the settings that the environment or the data had in training, or from --set alone.",
        ),
    ] = True,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="The longest answer in --env; that of the model's training if left out.")
    ] = None,
    stage: FromStage = None,
    llama_cpp: LlamaCpp = None,
    trust_remote_code: TrustCode = False,
    as_json: AsJson = False,
) -> None:
    """Held-out scores of a model, in an environment or on a data file."""
    from raytune_ft.cli.tables import show_episodes, show_metrics

    if (env is None) == (data is None):
        raise InputError("give either --env NAME or --data FILE")
    if endpoint is not None and env is None:
        raise InputError("--endpoint needs --env: a chat API doesn't give the probabilities that --data is scored by")
    if tokenizer and not (data and is_gguf(model)):
        raise InputError("--tokenizer is for scoring a GGUF file on --data")
    if max_tokens and env is None:
        raise InputError("--max-tokens is for --env")
    model = model_of_stage(model, stage, endpoint)
    trained = model_folder(model) if as_trained and endpoint is None else None
    if env is None:
        assert data is not None
        result = _on_data(
            model, source_as_trained(trained, data, settings or []), tokenizer, llama_cpp, trust_remote_code
        )
    else:
        chosen = {"use": env} | ({"url": url} if url else {})
        limits = {"episodes": episodes} | ({"max_answer_tokens": max_tokens} if max_tokens else {})
        from raytune_ft.envs.settings import declared

        every = bool(declared(env, "tasks"))
        asked = episodes_as_trained(trained, "--env", chosen, settings or [], limits, all_tasks=every)
        result = _in_env(partial(answering, model, endpoint, llama_cpp, trust_remote_code), asked)
    (print_json if as_json else show_metrics if env is None else show_episodes)(result)


def generate(
    model: AnyModel,
    prompt: Annotated[str, typer.Argument(help="The user's message.")],
    system: Annotated[
        str | None, typer.Option(help="A system message, in place of the one it was trained with.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    stage: FromStage = None,
    endpoint: Endpoint = None,
    llama_cpp: LlamaCpp = None,
    trust_remote_code: TrustCode = False,
) -> None:
    """Print a model's greedy answer."""
    from raytune_ft.rollouts.loop import answer

    if not prompt:
        raise InputError("the prompt is empty")
    asked = prompt if system is None else [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
    with answering(
        model_of_stage(model, stage, endpoint), endpoint, llama_cpp, trust_remote_code, max_tokens
    ) as sampler:
        [text] = answer(sampler, [asked])[0].answers
    print(harmless(text) if out.is_terminal else text)


def model_of_stage(model: str, stage: str | None, endpoint: str | None = None) -> str:
    from raytune_ft.pipeline.model_lookup import find_model

    if stage is not None and endpoint is not None:
        raise InputError("--stage is for a run's folder, not for a model at --endpoint")
    return model if stage is None else find_model(model, stage).path


def find_pinned(model: str, trust_remote_code: bool) -> Any:
    from raytune_ft.models.identity import pin
    from raytune_ft.pipeline.model_lookup import find_model

    if is_gguf(model):
        raise InputError(f"{model} is a GGUF file; here a hub name or a folder is needed")
    return pin(find_model(model)).model_copy(update={"trust_remote_code": trust_remote_code})


def is_gguf(model: str) -> bool:
    path = Path(model.partition("?")[0] if is_uri(model) else model).expanduser()
    return path.suffix.lower() == ".gguf" and not path.is_dir()


def model_folder(model: str) -> Path | None:
    """Where its origin.json would be. None for a hub name."""
    from raytune_ft.pipeline.model_lookup import find_model

    return _gguf_file(model).with_name("merged") if is_gguf(model) else find_model(model).folder


def source_as_trained(trained: Path | None, data: str, settings: list[str]) -> Any:
    """The file, read as the stages of the model in `trained` read theirs, but for what `settings` say."""
    from raytune_ft.config.document import parse_arguments
    from raytune_ft.data.sources import Source
    from raytune_ft.pipeline.history import reading_as_trained

    reading = reading_as_trained(trained, parse_arguments(Source, "--data", {"path": data}, settings))
    source = parse_arguments(Source, "--data", reading | {"path": data}, settings)
    if taken := {key: value for key, value in source.model_dump(mode="json").items() if reading.get(key, ...) == value}:
        say(err, "read as in training", "dim", json.dumps(taken, ensure_ascii=False))
    return source


def episodes_as_trained(
    trained: Path | None,
    flag: str,
    env: dict[str, Any],
    settings: list[str],
    limits: dict[str, Any],
    *,
    all_tasks: bool = False,
) -> Any:
    """The environment and the limits that the model in `trained` knows, under what the caller gives."""
    from raytune_ft.config.document import parse_arguments
    from raytune_ft.envs.settings import EnvEval, EnvSpec
    from raytune_ft.pipeline.history import env_as_trained

    which = dict(setting.split("=", 1) for setting in settings if setting.startswith("id="))  # of Gymnasium's
    options, known_limits = env_as_trained(trained, env | which)
    options |= {"tasks": None} if all_tasks else {}
    return EnvEval(**known_limits | limits, env=parse_arguments(EnvSpec, flag, options | env, settings))


def _gguf_file(model: str) -> Path:
    from raytune_ft.pipeline.model_lookup import download_model

    return download_model(model) if is_uri(model) else Path(model).expanduser().absolute()


@contextmanager
def answering(
    model: str, endpoint: str | None, llama_cpp: Path | None, trust_remote_code: bool, max_new_tokens: int
) -> Iterator[Any]:
    from raytune_ft.launch.signals import StopSignals

    if endpoint is not None:
        from raytune_ft.rollouts.endpoint import EndpointSampler

        with chatter_to(None):
            yield EndpointSampler(endpoint, model, max_new_tokens)
    elif is_gguf(model):
        from raytune_ft.export.served import gguf_sampler

        # With signals caught, the server is ended along with the command.
        file = _gguf_file(model)
        with StopSignals().caught(), chatter_to(None), gguf_sampler(file, max_new_tokens, llama_cpp) as sampler:
            yield sampler
    else:
        spec = find_pinned(model, trust_remote_code)
        with chatter_to(None):
            from raytune_ft.pipeline.scoring import sampler_for

            yield sampler_for(spec, max_new_tokens)


def _in_env(sampling: Callable[[int], AbstractContextManager[Any]], asked: Any) -> dict[str, Any]:
    from raytune_ft.core.pools import InProcessPool
    from raytune_ft.envs.service import Simulators
    from raytune_ft.evaluation.episodes import answer_tokens, evaluate_episodes

    with sampling(answer_tokens(asked)) as sampler:
        return evaluate_episodes(sampler, InProcessPool(Simulators), asked)


def _on_data(model: str, source: Any, tokenizer: str | None, llama_cpp: Path | None, trust: bool) -> dict[str, Any]:
    from raytune_ft.launch.signals import StopSignals

    sources = [source]
    if is_gguf(model):
        from raytune_ft.export.served import score_gguf

        tokenizer_of = find_pinned(tokenizer, trust) if tokenizer else None
        with StopSignals().caught(), chatter_to(None):
            return score_gguf(_gguf_file(model), sources, tokenizer_of, llama_cpp)
    spec = find_pinned(model, trust)
    with chatter_to(None):
        from raytune_ft.pipeline.scoring import score_on_data

        return score_on_data(spec, sources)

"""The commands that take a model."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from raytune_ft.cli.jobs import AsJson
from raytune_ft.cli.output import chatter_to, harmless, out, print_json, warn
from raytune_ft.core.errors import InputError
from raytune_ft.core.remote import is_uri

Model = Annotated[str, typer.Argument(help="A hub name, a model or adapter folder, or a run's folder or URI.")]
AnyModel = Annotated[
    str, typer.Argument(help="A hub name, a model, adapter or run's folder, a GGUF file, or a name at --endpoint.")
]
Endpoint = Annotated[
    str | None, typer.Option(metavar="URL", help="Ask an OpenAI-compatible server, with any key in OPENAI_API_KEY.")
]
LlamaCpp = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The folder of llama.cpp's programs, if not on PATH.")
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
        bool, typer.Option("--as-trained", help="Give the rover the prompt that the model was trained on.")
    ] = False,
    llama_cpp: LlamaCpp = None,
    trust_remote_code: TrustCode = False,
    as_json: AsJson = False,
) -> None:
    """Held-out scores of a model, in an environment or on a data file."""
    from raytune_ft.cli.tables import show_driving, show_figures

    if (env is None) == (data is None):
        raise InputError("give either --env NAME or --data FILE")
    if endpoint is not None and env is None:
        raise InputError("--endpoint needs --env: a chat API doesn't give the probabilities that --data is scored by")
    if tokenizer and not (data and is_gguf(model)):
        raise InputError("--tokenizer is for scoring a GGUF file on --data")
    if as_trained and (env != "rover" or endpoint is not None):
        raise InputError("--as-trained is for --env rover, with a model that was trained here")
    if env is None:
        result = _on_data(model, {"path": data}, settings or [], tokenizer, llama_cpp, trust_remote_code)
    else:
        chosen = {"use": env} | ({"url": url} if url else {})
        if env == "rover" and endpoint is None:
            chosen |= _rover_prompt(model, as_trained, settings or [])
        result = _in_env(answering(model, endpoint, llama_cpp, trust_remote_code), chosen, settings or [], episodes)
    (print_json if as_json else show_figures if env is None else show_driving)(result)


def generate(
    model: AnyModel,
    prompt: Annotated[str, typer.Argument(help="The user's message.")],
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    endpoint: Endpoint = None,
    llama_cpp: LlamaCpp = None,
    trust_remote_code: TrustCode = False,
) -> None:
    """Print a model's greedy answer."""
    if not prompt:
        raise InputError("the prompt is empty")
    asked = prompt if system is None else [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
    with answering(model, endpoint, llama_cpp, trust_remote_code) as answer:
        [text] = answer([asked], max_tokens)
    print(harmless(text) if out.is_terminal else text)


def find_pinned(model: str, trust_remote_code: bool) -> Any:
    from raytune_ft.models.identity import pin
    from raytune_ft.pipeline.store import find_model

    if is_gguf(model):
        raise InputError(f"{model} is a GGUF file; here a hub name or a folder is needed")
    return pin(find_model(model)).model_copy(update={"trust_remote_code": trust_remote_code})


def is_gguf(model: str) -> bool:
    path = Path(model.partition("?")[0] if is_uri(model) else model).expanduser()
    return path.suffix.lower() == ".gguf" and not path.is_dir()


def model_folder(model: str) -> Path | None:
    """Where its origin.json would be. None for a hub name."""
    from raytune_ft.pipeline.store import find_model

    return _gguf_file(model).with_name("merged") if is_gguf(model) else find_model(model).folder


def _rover_prompt(model: str, as_trained: bool, settings: list[str]) -> dict[str, Any]:
    from raytune_ft.pipeline.history import unusual_rover_prompt

    unusual = unusual_rover_prompt(model_folder(model))
    if not as_trained and unusual.keys() - {setting.partition("=")[0] for setting in settings}:
        warn("this model was trained on another rover prompt than the usual one; --as-trained scores it on that")
    return unusual if as_trained else {}


def _gguf_file(model: str) -> Path:
    from raytune_ft.pipeline.store import download_model

    return download_model(model) if is_uri(model) else Path(model).expanduser().absolute()


@contextmanager
def answering(model: str, endpoint: str | None, llama_cpp: Path | None, trust_remote_code: bool) -> Iterator[Any]:
    from raytune_ft.launch.signals import StopSignals

    if endpoint is not None:
        from raytune_ft.evaluation.endpoint import EndpointAnswerer

        with chatter_to(None):
            yield EndpointAnswerer(endpoint, model)
    elif is_gguf(model):
        from raytune_ft.evaluation.served import gguf_answerer

        # With signals caught, the server is ended along with the command.
        file = _gguf_file(model)
        with StopSignals().caught(), chatter_to(None), gguf_answerer(file, llama_cpp) as answer:
            yield answer
    else:
        spec = find_pinned(model, trust_remote_code)
        with chatter_to(None):
            from raytune_ft.pipeline.scoring import answerer_for

            yield answerer_for(spec)


def _in_env(
    answerer: AbstractContextManager[Any], env: dict[str, Any], settings: list[str], episodes: int
) -> dict[str, Any]:
    from raytune_ft.core.pools import InProcessPool
    from raytune_ft.envs.service import Simulators
    from raytune_ft.envs.settings import EnvEval, EnvSpec
    from raytune_ft.evaluation.driving import drive, policy_of
    from raytune_ft.pipeline.document import parse_arguments

    asked = EnvEval(env=parse_arguments(EnvSpec, "--env", env, settings), episodes=episodes)
    with answerer as answer:
        return drive(policy_of(answer, asked), InProcessPool(Simulators), asked)


def _on_data(
    model: str, source: dict[str, Any], settings: list[str], tokenizer: str | None, llama_cpp: Path | None, trust: bool
) -> dict[str, Any]:
    from raytune_ft.data.sources import Source
    from raytune_ft.launch.signals import StopSignals
    from raytune_ft.pipeline.document import parse_arguments

    sources = [parse_arguments(Source, "--data", source, settings)]
    if is_gguf(model):
        from raytune_ft.evaluation.served import score_gguf

        tokenizer_of = find_pinned(tokenizer, trust) if tokenizer else None
        with StopSignals().caught(), chatter_to(None):
            return score_gguf(_gguf_file(model), sources, tokenizer_of, llama_cpp)
    spec = find_pinned(model, trust)
    with chatter_to(None):
        from raytune_ft.pipeline.scoring import score_on_data

        return score_on_data(spec, sources)

"""The commands that take a model."""

from pathlib import Path
from typing import Annotated

import typer

from raytune_ft import api
from raytune_ft.cli.jobs import AsJson
from raytune_ft.cli.output import harmless, out, print_json, quietly
from raytune_ft.core.errors import InputError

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
    env: Annotated[str | None, typer.Option(metavar="NAME", help="Run full episodes of this environment.")] = None,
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
    from raytune_ft.cli.progress import TerminalWatcher
    from raytune_ft.cli.tables import show_episodes, show_metrics

    with quietly():
        result = api.evaluate(
            model,
            data=data,
            env=env,
            settings=settings,
            url=url,
            episodes=episodes,
            max_tokens=max_tokens,
            as_trained=as_trained,
            stage=stage,
            endpoint=endpoint,
            tokenizer=tokenizer,
            llama_cpp=llama_cpp,
            trust_remote_code=trust_remote_code,
            watcher=TerminalWatcher(),
        )
    (print_json if as_json else show_metrics if env is None else show_episodes)(result.to_json())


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
    from raytune_ft.pipeline.inference import answering, model_of_stage
    from raytune_ft.rollouts.loop import answer

    if not prompt:
        raise InputError("the prompt is empty")
    asked = prompt if system is None else [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
    model = model_of_stage(model, stage, endpoint)
    with quietly(), answering(model, endpoint, llama_cpp, trust_remote_code, max_tokens) as sampler:
        [text] = answer(sampler, [asked])[0].answers
    print(harmless(text) if out.is_terminal else text)

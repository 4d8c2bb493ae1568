"""The commands that take a model."""

from typing import Annotated, Any

import typer

from raytune_ft.cli.jobs import AsJson
from raytune_ft.cli.output import chatter_to, harmless, out, print_json
from raytune_ft.core.errors import InputError

Model = Annotated[str, typer.Argument(help="A hub name, a model or adapter folder, or a run's folder.")]
TrustCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run the code that the model brings with it.")]


def evaluate(
    model: Model,
    env: Annotated[str | None, typer.Option(metavar="NAME", help="Drive whole episodes of this environment.")] = None,
    url: Annotated[str | None, typer.Option(help="A remote simulator, in place of the built-in one.")] = None,
    episodes: Annotated[int, typer.Option(min=1, help="Episodes for each task.")] = 5,
    data: Annotated[str | None, typer.Option(metavar="FILE", help="Score the rows of this file.")] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A setting of the environment or of the data source."),
    ] = None,
    trust_remote_code: TrustCode = False,
    as_json: AsJson = False,
) -> None:
    """Held-out scores of a model, in an environment or on a data file."""
    from raytune_ft.cli.tables import show_driving, show_figures

    if (env is None) == (data is None):
        raise InputError("give either --env NAME or --data FILE")
    if env is None:
        result = _on_data(_find(model, trust_remote_code), {"path": data}, settings or [])
    else:
        chosen = {"use": env} | ({"url": url} if url else {})
        result = _in_env(_find(model, trust_remote_code), chosen, settings or [], episodes)
    (print_json if as_json else show_figures if env is None else show_driving)(result)


def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The user's message.")],
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    trust_remote_code: TrustCode = False,
) -> None:
    """Print a model's greedy answer."""
    spec = _find(model, trust_remote_code)
    if not prompt:
        raise InputError("the prompt is empty")
    asked = prompt if system is None else [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
    with chatter_to(None):
        from raytune_ft.pipeline.scoring import answerer_for

        [answer] = answerer_for(spec)([asked], max_tokens)
    print(harmless(answer) if out.is_terminal else answer)


def _find(model: str, trust_remote_code: bool) -> Any:
    from raytune_ft.models.identity import pin
    from raytune_ft.pipeline.store import find_model

    return pin(find_model(model)).model_copy(update={"trust_remote_code": trust_remote_code})


def _in_env(spec: Any, env: dict[str, Any], settings: list[str], episodes: int) -> dict[str, Any]:
    from raytune_ft.core.pools import InProcessPool
    from raytune_ft.envs.service import Simulators
    from raytune_ft.envs.settings import EnvEval, EnvSpec
    from raytune_ft.evaluation.driving import drive
    from raytune_ft.pipeline.document import parse_arguments

    asked = EnvEval(env=parse_arguments(EnvSpec, "--env", env, settings), episodes=episodes)
    with chatter_to(None):
        from raytune_ft.pipeline.scoring import answerer_for

        answer = answerer_for(spec)
        return drive(lambda prompts: answer(prompts, asked.max_answer_tokens), InProcessPool(Simulators), asked)


def _on_data(spec: Any, source: dict[str, Any], settings: list[str]) -> dict[str, Any]:
    from raytune_ft.data.sources import Source
    from raytune_ft.pipeline.document import parse_arguments

    sources = [parse_arguments(Source, "--data", source, settings)]
    with chatter_to(None):
        from raytune_ft.pipeline.scoring import score_on_data

        return score_on_data(spec, sources)

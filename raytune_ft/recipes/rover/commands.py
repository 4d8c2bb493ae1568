"""The rover simulator."""

from pathlib import Path
from typing import Annotated

import typer

from raytune_ft.cli.models import FromStage, LlamaCpp, TrustCode
from raytune_ft.cli.play import Seed, Subject, play_episode
from raytune_ft.core.errors import InputError

app = typer.Typer(help=__doc__, no_args_is_help=True)


@app.command()
def serve(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 7860,
    host: Annotated[
        str, typer.Option(help="There is no password: whoever reaches this address can drive.")
    ] = "127.0.0.1",
    max_episodes: Annotated[int, typer.Option(min=1, help="Beyond this, the longest unused is forgotten.")] = 10_000,
) -> None:
    """Offer the simulator over HTTP, on the public rover server's routes."""
    import uvicorn

    from raytune_ft.recipes.rover.server import make_app
    from raytune_ft.serving.server import listen, url_of

    with listen(host, port) as listener:
        server = uvicorn.Server(uvicorn.Config(make_app(max_episodes), log_level="warning"))
        typer.echo(f"Serving the rover at {url_of(host, listener.getsockname()[1], path='')}")
        server.run([listener])


@app.command()
def play(
    model: Subject = None,
    driver: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="In place of a model, a script: rule, best, sloppy, timid, pulse."),
    ] = None,
    task: Annotated[
        str | None, typer.Option(help="easy, medium or hard. Left out: medium, unless the model never trained on it.")
    ] = None,
    seed: Seed = 1,
    file: Annotated[
        Path, typer.Option("--out", metavar="FILE", help="A picture (.png, .svg) or an animation (.gif).")
    ] = Path("rover.png"),
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="An option of the rover.")
    ] = None,
    stage: FromStage = None,
    llama_cpp: LlamaCpp = None,
    trust_remote_code: TrustCode = False,
) -> None:
    """Drive one episode, and save a picture or an animation of it."""
    if any(setting.startswith(("use=", "url=")) for setting in settings or ()):
        raise InputError("--set: only the built-in rover's worlds can be drawn, so `use` and `url` can't be set")
    play_episode(
        "rover", model, driver, task, seed, file, settings or [], stage, llama_cpp, trust_remote_code, "medium"
    )

"""`raytune-ft rover`."""

import socket
from pathlib import Path
from typing import Annotated, Any

import typer

from raytune_ft.cli.models import (
    FromStage,
    LlamaCpp,
    TrustCode,
    answering,
    episodes_as_trained,
    model_folder,
    model_of_stage,
)
from raytune_ft.cli.output import out, say
from raytune_ft.core.errors import InputError, did_you_mean

app = typer.Typer(help="The rover simulator.", no_args_is_help=True)
_PICTURE_KINDS = ("png", "svg", "gif")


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

    from raytune_ft.envs.rover.server import make_app

    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"can't listen on {host}, port {port}: {error}") from error
    with listener:
        # asyncio leaves this unset on a socket that it is handed, and each reply then waits 40 ms for an ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = uvicorn.Server(uvicorn.Config(make_app(max_episodes), log_level="warning"))
        typer.echo(f"Serving the rover at http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
        server.run([listener])


@app.command()
def play(
    model: Annotated[
        str | None, typer.Argument(help="A hub name, a model, adapter or run's folder, or a GGUF file.")
    ] = None,
    driver: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A scripted driver in place of a model: rule, best, sloppy, pulse."),
    ] = None,
    task: Annotated[
        str | None, typer.Option(help="easy, medium or hard. Left out: medium, unless the model never trained on it.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The world. Evaluation drives 1, 4, 7 and so on.")] = 1,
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
    from raytune_ft.core.pools import InProcessPool
    from raytune_ft.envs.service import Simulators
    from raytune_ft.evaluation.episodes import answer_tokens, record_episode

    if (model is None) == (driver is None):
        raise InputError("give either a MODEL or --driver NAME")
    file = file.expanduser()
    if (kind := file.suffix.lower().removeprefix(".")) not in _PICTURE_KINDS:
        raise InputError(f"--out {file}: the name should end in .png, .svg or .gif")
    if file.is_dir() or not file.parent.is_dir():
        raise InputError(f"--out {file}: {'that is a folder' if file.is_dir() else f'no folder {file.parent}'}")
    name = f"scripted ({driver})" if model is None else Path(model.partition("?")[0]).absolute().name
    if model is not None:
        model = model_of_stage(model, stage)
    elif stage is not None:
        raise InputError("--stage is for a run's folder, not for --driver")
    asked = _episode_settings(model, driver, settings or [])
    task, pool = _choose_task(task, asked.env.tasks), InProcessPool(Simulators)
    if model is None:
        episode = record_episode(None, pool, asked, task, seed)
    else:
        with answering(model, None, llama_cpp, trust_remote_code, answer_tokens(asked)) as sampler:
            episode = record_episode(sampler, pool, asked, task, seed)

    from raytune_ft.report.play import picture
    from raytune_ft.report.rover_map import replay

    trace = replay(episode)
    assert trace, "this very simulator has just played it"
    file.write_bytes(picture(trace, name, kind))
    out.print(f"{task}, seed {seed}: {trace.outcome}; score {trace.score:.3f}")
    say(out, "saved", "dim", str(file))


def _episode_settings(model: str | None, driver: str | None, overrides: list[str]) -> Any:
    from raytune_ft.envs.rover.environment import Rover

    if driver is not None and driver not in Rover.drivers:
        raise InputError(f"--driver: the rover has no driver '{driver}'; {did_you_mean(driver, Rover.drivers)}")
    trained = None if model is None else model_folder(model)
    asked = episodes_as_trained(trained, "--set", {"use": "rover"}, overrides, {"driver": driver})
    if asked.env.use != "rover" or asked.env.options["url"]:
        raise InputError("--set: only the built-in rover's worlds can be drawn, so `use` and `url` can't be set")
    return asked


def _choose_task(task: str | None, trained_on: list[str] | None) -> str:
    from raytune_ft.envs.rover.world import TASKS

    if task is None:
        return trained_on[0] if trained_on and "medium" not in trained_on else "medium"
    if task not in TASKS:
        raise InputError(f"--task: the rover has no task '{task}'; {did_you_mean(task, TASKS)}")
    return task

"""`raytune-ft rover`."""

import socket
from typing import Annotated

import typer

from raytune_ft.core.errors import InputError

app = typer.Typer(help="The rover simulator.", no_args_is_help=True)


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

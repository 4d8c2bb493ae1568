"""`raytune-ft chat` and `raytune-ft serve`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import typer

from raytune_ft.cli.models import FromStage, LlamaCpp, TrustCode
from raytune_ft.cli.output import err, harmless, out, quietly, say, warn
from raytune_ft.core.errors import Interrupted
from raytune_ft.core.masking import masked
from raytune_ft.tools.settings import FLAG_HELP, from_flags

LocalModel = Annotated[str, typer.Argument(help="A hub name, a model, adapter or run's folder, or a GGUF file.")]


def chat(
    model: LocalModel,
    system: Annotated[
        str | None, typer.Option(help="A system message, in place of the one it was trained with.")
    ] = None,
    tools: Annotated[list[str] | None, typer.Option(metavar="SPEC", help=FLAG_HELP)] = None,
    history: Annotated[
        bool | None,
        typer.Option(help="Whether the model sees earlier turns. It does, unless it was trained on a table's rows."),
    ] = None,
    temperature: Annotated[float, typer.Option(min=0, max=2, help="0 is greedy.")] = 0,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 1024,
    stage: FromStage = None,
    llama_cpp: LlamaCpp = None,
    trust_remote_code: TrustCode = False,
) -> None:
    """Talk to a model, a line at a time. /new starts afresh, and Ctrl-D ends."""
    from raytune_ft.pipeline.inference import model_folder, model_of_stage

    specs, model = from_flags(tools or ()), model_of_stage(model, stage)
    with suppress(Interrupted), quietly():
        from raytune_ft.serving.chat import Chat, was_trained_on_a_table
        from raytune_ft.serving.engines import open_engine

        with open_engine(model, llama_cpp, trust_remote_code, max_tokens, temperature) as engine:
            if history is None and not (history := not was_trained_on_a_table(model_folder(model))):
                _note("It was trained on a table's rows, so each message is answered alone; --history changes that.")
            if sys.stdin.isatty():
                _note("/new starts afresh, and Ctrl-D ends.")
            Chat(engine, _write, _note, system, bool(history), max_tokens, temperature).run(_typed_lines(), specs)


def serve(
    model: LocalModel,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    host: Annotated[str, typer.Option(help="Any but loopback needs a key, in RAYTUNE_FT_SERVE_KEY.")] = "127.0.0.1",
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest answer, where a request sets no limit.")] = 1024,
    stage: FromStage = None,
    llama_cpp: LlamaCpp = None,
    trust_remote_code: TrustCode = False,
) -> None:
    """Serve a model over OpenAI's chat completions API, prompted as it was trained."""
    from raytune_ft.serving.server import key_for, listen, make_server, url_of

    key = key_for(host)
    with listen(host, port) as socket, suppress(Interrupted), quietly():
        from raytune_ft.pipeline.inference import model_of_stage
        from raytune_ft.serving.engines import open_engine

        with open_engine(model_of_stage(model, stage), llama_cpp, trust_remote_code, max_tokens) as engine:
            server = make_server(engine, masked(model), key, max_tokens, warn)
            url = url_of(host, socket.getsockname()[1])
            say(out, "serving", "bold green", f"{model} at {url}{', with a key' if key else ''} (Ctrl-C ends it)")
            server.run([socket])


def _typed_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            err.print("> ", style="bold", end="")
        if not (line := sys.stdin.buffer.readline()):
            return
        if text := line.decode(sys.stdin.encoding, "replace").strip():
            yield text


def _write(text: str) -> None:
    print(harmless(text) if out.is_terminal else text, end="", file=out.file, flush=True)


def _note(message: str) -> None:
    err.print(harmless(masked(message)), style="dim", soft_wrap=True)

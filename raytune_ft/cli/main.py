"""The `raytune-ft` command. Each command imports what it needs only once it runs, so that `--help` is instant."""

import os
import signal
import sys
import traceback
from contextlib import suppress
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from raytune_ft.cli import export, jobs, models, play, predict, project, report, rewards, selftest, serving, submit
from raytune_ft.cli.output import err, say
from raytune_ft.core import plugins
from raytune_ft.core.errors import InputError, Interrupted, RunError
from raytune_ft.core.isolation import NO_TELEMETRY
from raytune_ft.core.masking import masked
from raytune_ft.core.registry import Registry, entries


class _WithPlugIns(TyperGroup):
    """Lists the commands that packages register, and imports only the one that is run."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._registered = {entry.name: entry for entry in entries("commands") if entry.name not in self.commands}
        for name, entry in self._registered.items():
            self.add_command(TyperCommand(name, help=plugins.summary(entry.target) or f"From {entry.package}."))

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if (name := args[0]) in self._registered:
            thing, holder = Registry("commands", {})[name], typer.Typer(add_completion=False)
            if isinstance(thing, typer.Typer):
                holder.add_typer(thing, name=name)
            else:
                holder.command(name)(thing)
            self.commands[name] = typer.main.get_group(holder).commands[name]
        return super().resolve_command(ctx, args)


app = typer.Typer(
    cls=_WithPlugIns,
    help="Fine-tune a language model on Ray, from one job file.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(project.init)
app.command()(jobs.run)
app.command()(jobs.check)
app.command()(jobs.sweep)
app.command()(submit.submit)
app.command()(jobs.status)
app.command()(report.report)
app.command("eval")(models.evaluate)
app.command("compare")(models.compare)
app.command()(models.generate)
app.command()(predict.predict)
app.command()(serving.chat)
app.command()(serving.serve)
app.command()(play.play)
app.command()(export.export)
app.command()(project.clean)
app.command()(project.doctor)
app.command()(selftest.selftest)
app.command()(project.schema)
app.add_typer(rewards.app, name="rewards")


def main() -> None:
    for name, value in NO_TELEMETRY.items():
        os.environ.setdefault(name, value)
    try:
        app(prog_name="raytune-ft")
    except (InputError, RunError) as error:
        say(err, "error", "bold red", str(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:
        say(err, "error", "bold red", f"{error.filename}: {error.strerror}" if error.filename else str(error))
        sys.exit(1)
    except Exception:  # a bug, perhaps in a plug-in, whose message can quote its secret
        sys.stderr.write(masked(traceback.format_exc()))
        sys.exit(1)
    except Interrupted as stop:
        with suppress(OSError):  # after SIGHUP there may be no terminal
            say(err, "interrupted", "yellow", "run the same command to continue")
        sys.exit(128 + (signal.SIGINT if stop.signal_number == signal.SIGINT else signal.SIGTERM))

"""The `raytune-ft` command. Each command imports what it needs only once it runs, so that `--help` is instant."""

import os
import signal
import sys
import traceback
from contextlib import suppress

import typer

from raytune_ft.cli import export, jobs, models, project, report, rewards, rover, submit
from raytune_ft.cli.output import err, say
from raytune_ft.core.errors import InputError, Interrupted, RunError
from raytune_ft.core.masking import masked

# TRL imports the trackers wherever they are installed, used or not.
_NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}

app = typer.Typer(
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
app.command()(models.generate)
app.command()(export.export)
app.command()(project.clean)
app.command()(project.doctor)
app.command()(project.schema)
app.add_typer(rewards.app, name="rewards")
app.add_typer(rover.app, name="rover")


def main() -> None:
    for name, value in _NO_TELEMETRY.items():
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

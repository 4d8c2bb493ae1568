"""The `submit` command, and what `run` and `sweep` do with a cluster profile that has an address."""

from __future__ import annotations

import os
import shlex
import signal
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from raytune_ft.cli import jobs
from raytune_ft.cli.output import err, harmless, out, say
from raytune_ft.core.errors import InputError, Interrupted, RunError

if TYPE_CHECKING:
    from raytune_ft.config.document import Document
    from raytune_ft.config.profile import ClusterProfile
    from raytune_ft.launch.jobs_server import JobsServer, News
    from raytune_ft.launch.submission import Order

_LOG_COLUMNS = 120


def submit(
    job: Annotated[str, typer.Argument(metavar="JOB", help="The job file; with --attach or --stop, an id will do.")],
    cluster: Annotated[Path, typer.Option(metavar="FILE", help="The cluster profile.")],
    overrides: jobs.Overrides = None,
    sweep: Annotated[bool, typer.Option("--sweep", help="Sweep the job, in place of running it.")] = False,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="The run's folder; STORAGE/NAME if left out.")] = None,
    stage: jobs.OnlyStage = None,
    include: Annotated[
        list[Path] | None, typer.Option(metavar="PATH", help="Also upload this, such as a file that a plug-in reads.")
    ] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Print the submission's id, and don't wait.")] = False,
    attach: Annotated[bool, typer.Option("--attach", help="Follow a job that was submitted earlier.")] = False,
    stop: Annotated[bool, typer.Option("--stop", help="Stop such a job, once it has a checkpoint.")] = False,
) -> None:
    """Run or sweep a job on a Ray cluster, through its Jobs server."""
    from raytune_ft.config.profile import read_job_on, read_profile
    from raytune_ft.launch.submission import Order

    if detach + attach + stop > 1:
        raise InputError("give only one of --detach, --attach and --stop")
    if sweep and stage:
        raise InputError("--stage is for a run; a sweep takes its stage from the job's `sweep.stage`")
    profile = read_profile(cluster)
    if profile.is_local and (detach or attach or stop):
        raise InputError(f"{cluster} has no Jobs server as its `address`, which --detach, --attach and --stop need")
    if attach or stop:
        _return_to(job, overrides or [], profile, cluster, stop=stop)
    elif not profile.is_local:
        order = Order("sweep" if sweep else "run", out, stage, include or ())
        _send(*read_job_on(cluster, Path(job), overrides or ()), order, cluster, detach=detach)
    elif sweep:
        jobs.sweep(Path(job), overrides, out, cluster=cluster)
    else:
        jobs.run(Path(job), overrides, out, stage, cluster=cluster)


def _send(profile: ClusterProfile, document: Document, order: Order, cluster: Path, *, detach: bool) -> None:
    from raytune_ft.launch.submission import prepare

    with tempfile.TemporaryDirectory() as scratch:
        archive = Path(scratch) / "job.zip"
        submission = prepare(document, profile, order, archive, out.width if out.is_terminal else _LOG_COLUMNS)
        from raytune_ft.launch.jobs_server import JobsServer

        server = JobsServer(profile.address)
        size = f"{archive.stat().st_size / 2**20:.1f} MiB"
        say(err, "submitting", "dim", f"{submission.id} to {profile.address} ({size})")
        if submission.passed:
            say(err, "from your environment", "dim", ", ".join(submission.passed))
        if submission.kept_back:
            files = ", ".join(map(os.path.relpath, submission.kept_back))
            say(err, "not uploaded", "yellow", f"{files}, for the secrets in them; --include a file itself to send it")
        if submission.job.sweep and order.command == "run":
            say(err, "note", "dim", "this runs the job's own settings; `submit --sweep` searches its `sweep:`")
        server.submit(submission)
    if detach:
        out.print(submission.id, soft_wrap=True)
        _say_how_to_return(submission.id, cluster)
    else:
        _watch(server, submission.id, cluster, signals_stop_it=True)


def _return_to(job: str, overrides: list[str], profile: ClusterProfile, cluster: Path, *, stop: bool) -> None:
    from raytune_ft.config.job import read_job
    from raytune_ft.launch.jobs_server import JobsServer

    server = JobsServer(profile.address)
    job_id = server.find(str(read_job(job, overrides).values["name"]) if Path(job).is_file() else job)
    if not stop:
        _watch(server, job_id, cluster, signals_stop_it=False)
    following = server.follow(job_id)
    if next(following).exit_status is not None:
        say(err, job_id, "dim", "it had already ended")
        return
    server.stop(job_id)
    say(err, job_id, "dim", "stopping at its next checkpoint")
    for news in following:
        _show(news)
    say(err, job_id, "dim", "stopped; submit the job again to continue")


def _watch(server: JobsServer, job_id: str, cluster: Path, *, signals_stop_it: bool) -> NoReturn:
    """Ends with the job's exit status. A closed terminal never stops the job."""
    from raytune_ft.launch.signals import StopSignals

    signals, stopping, last = StopSignals(), False, None
    with suppress(Interrupted), signals.caught(), signals.deferred():
        for last in server.follow(job_id):
            _show(last)
            if signals.received and not stopping and last.exit_status is None:
                if signals.received == signal.SIGHUP or not signals_stop_it:
                    break
                server.stop(job_id)
                stopping = True
                say(err, job_id, "yellow", "stopping at its next checkpoint (again to leave without waiting)")
    ours = 128 + (signal.SIGINT if signals.received == signal.SIGINT else signal.SIGTERM)
    if last is None or last.exit_status is None:
        with suppress(OSError):
            say(err, job_id, "yellow", "left while it stops" if stopping else "left running")
            _say_how_to_return(job_id, cluster)
        raise typer.Exit(ours)
    if last.trouble:
        raise RunError(last.trouble)
    raise typer.Exit(ours if last.stopped else last.exit_status)


def _show(news: News) -> None:
    with suppress(OSError):  # as after a hang-up
        out.file.write(harmless(news.text))
        out.file.flush()


def _say_how_to_return(job_id: str, cluster: Path) -> None:
    command = shlex.join(["raytune-ft", "submit", job_id, "--cluster", str(cluster)])
    say(err, "to follow it", "dim", f"{command} --attach")
    say(err, "to stop it", "dim", f"{command} --stop")

"""The `submit` command."""

from pathlib import Path
from typing import Annotated

import typer

from raytune_ft.cli import jobs, remote
from raytune_ft.core.errors import InputError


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
    from raytune_ft.config.profile import read_profile

    if detach + attach + stop > 1:
        raise InputError("give only one of --detach, --attach and --stop")
    if sweep and stage:
        raise InputError("--stage is for a run; a sweep takes its stage from the job's `sweep.stage`")
    profile = read_profile(cluster)
    if profile.is_local and (detach or attach or stop):
        raise InputError(f"{cluster} has no Jobs server as its `address`, which --detach, --attach and --stop need")
    if attach or stop:
        remote.return_to(job, overrides or [], profile, cluster, stop=stop)
    elif not profile.is_local:
        remote.send(
            Path(job), cluster, overrides, sweep=sweep, out=out, stage=stage, include=include or (), detach=detach
        )
    elif sweep:
        jobs.sweep(Path(job), overrides, out, cluster=cluster)
    else:
        jobs.run(Path(job), overrides, out, stage, cluster=cluster)

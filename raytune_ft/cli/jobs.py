"""The commands that take a job file or a run's folder."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from raytune_ft.cli import output
from raytune_ft.cli.output import chatter_to, print_json, say, warn

if TYPE_CHECKING:
    from raytune_ft.config.document import Document
    from raytune_ft.pipeline.status import RunStatus

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="The job file.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[PATH=VALUE]...", help="Such as lora.r=32.")]
OutFolder = Annotated[
    str | None, typer.Option("--out", metavar="DIR", help="The run's folder or URI; else runs/NAME, or STORAGE/NAME.")
]
OnlyStage = Annotated[str | None, typer.Option("--stage", metavar="NAME", help="Run only this stage.")]
Cluster = Annotated[Path | None, typer.Option("--cluster", metavar="FILE", help="A cluster profile: where it runs.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]


def run(
    job_file: JobFile,
    overrides: Overrides = None,
    out: OutFolder = None,
    stage: OnlyStage = None,
    cluster: Cluster = None,
) -> None:
    """Run the stages of a job that are not yet done."""
    from raytune_ft.config.job import Job

    if cluster and _is_elsewhere(cluster):
        from raytune_ft.cli.submit import submit

        submit(str(job_file), cluster, overrides, out=out, stage=stage)
        return
    job = _read(job_file, overrides, cluster).parse(Job)

    from raytune_ft.cli.progress import TerminalWatcher
    from raytune_ft.launch.run import run_job
    from raytune_ft.pipeline.store import RunStore

    _show_end(run_job(job, RunStore.for_job(job, out), stage, TerminalWatcher()))


def sweep(job_file: JobFile, overrides: Overrides = None, out: OutFolder = None, cluster: Cluster = None) -> None:
    """Search a stage's settings, then carry the winner through the remaining stages."""
    from raytune_ft.pipeline.sweep.plan import SweepPlan

    if cluster and _is_elsewhere(cluster):
        from raytune_ft.cli.submit import submit

        submit(str(job_file), cluster, overrides, sweep=True, out=out)
        return
    plan = SweepPlan.of(_read(job_file, overrides, cluster), out)

    from raytune_ft.cli.progress import TerminalWatcher
    from raytune_ft.launch.sweep import run_sweep

    _show_end(run_sweep(plan, TerminalWatcher()))


def check(job_file: JobFile, overrides: Overrides = None, as_json: AsJson = False, cluster: Cluster = None) -> None:
    """Validate a job and its data, and show what would be trained on. Starts no Ray and loads no weights."""
    from raytune_ft.config.job import Job
    from raytune_ft.pipeline.sweep.plan import SweepPlan

    document = _read(job_file, overrides, cluster)
    job = document.parse(Job)
    for warning in SweepPlan.of(document).warnings() if job.sweep else ():
        warn(f"sweep: {warning}")
    with chatter_to(None):
        from raytune_ft.cli.check_view import show_reports
        from raytune_ft.pipeline.checks import check_stages
        from raytune_ft.pipeline.store import RunStore
        from raytune_ft.pipeline.tasks import plan_tasks

        reports = check_stages(job, plan_tasks(job, RunStore.for_job(job)), will_run=False)
    if as_json:
        print_json({"stages": reports})
    else:
        show_reports(reports)


def status(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A run's folder.")], as_json: AsJson = False
) -> None:
    """Show where a run stands."""
    from raytune_ft.pipeline.status import run_status
    from raytune_ft.pipeline.store import RunStore

    found = run_status(RunStore.open(folder))
    if as_json:
        print_json(found.to_json())
    else:
        _show(found)


def _is_elsewhere(cluster: Path) -> bool:
    from raytune_ft.config.profile import read_profile

    return not read_profile(cluster).is_local


def _read(job_file: Path, overrides: list[str] | None, cluster: Path | None) -> "Document":
    """A local profile also sets this process's environment, from which the run takes its Ray and its storage."""
    from raytune_ft.config.job import read_job
    from raytune_ft.config.profile import LOCAL, read_job_on

    if cluster is None:
        return read_job(job_file, overrides or ())
    profile, document = read_job_on(cluster, job_file, overrides or ())
    if profile.is_local:
        os.environ.update(profile.variables, RAY_ADDRESS=LOCAL)
    return document


def _show_end(status: "RunStatus") -> None:
    from raytune_ft.cli.tables import short_path
    from raytune_ft.storage.remote import below

    _show(status)
    say(output.out, "report", "dim", short_path(below(status["folder"], "report.html")))


def _show(status: "RunStatus") -> None:
    from raytune_ft.cli.sweep_view import show_sweep
    from raytune_ft.cli.tables import show_status

    show_status(status)
    if "sweep" in status:
        show_sweep(status)

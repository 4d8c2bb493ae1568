"""The commands that take a job file or a run's folder."""

from pathlib import Path
from typing import Annotated, Any

import typer

from raytune_ft.cli.output import chatter_to, print_json, warn

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="The job file.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[PATH=VALUE]...", help="Such as lora.r=32.")]
OutFolder = Annotated[str | None, typer.Option("--out", metavar="DIR", help="The run's folder; runs/NAME if left out.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]


def run(
    job_file: JobFile,
    overrides: Overrides = None,
    out: OutFolder = None,
    stage: Annotated[str | None, typer.Option(metavar="NAME", help="Run only this stage.")] = None,
) -> None:
    """Run the stages of a job that are not yet done."""
    from raytune_ft.pipeline.job import load_job

    job = load_job(job_file, overrides or ())

    from raytune_ft.cli.progress import TerminalWatcher
    from raytune_ft.launch.run import run_job
    from raytune_ft.pipeline.store import RunStore

    _show(run_job(job, RunStore.for_job(job, out), stage, TerminalWatcher()))


def sweep(job_file: JobFile, overrides: Overrides = None, out: OutFolder = None) -> None:
    """Search a stage's settings, then carry the winner through the remaining stages."""
    from raytune_ft.pipeline.job import read_job
    from raytune_ft.pipeline.sweep.plan import SweepPlan

    plan = SweepPlan.of(read_job(job_file, overrides or ()), out)

    from raytune_ft.cli.progress import TerminalWatcher
    from raytune_ft.launch.sweep import run_sweep

    _show(run_sweep(plan, TerminalWatcher()))


def check(job_file: JobFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Validate a job and its data, and show what would be trained on. Starts no Ray and loads no weights."""
    from raytune_ft.pipeline.job import Job, read_job
    from raytune_ft.pipeline.sweep.plan import SweepPlan

    document = read_job(job_file, overrides or ())
    job = document.parse(Job)
    for warning in SweepPlan.of(document).warnings() if job.sweep else ():
        warn(f"sweep: {warning}")
    with chatter_to(None):
        from raytune_ft.cli.check_view import show_reports
        from raytune_ft.pipeline.checks import check_stages
        from raytune_ft.pipeline.store import RunStore
        from raytune_ft.pipeline.tasks import plan_tasks

        reports = check_stages(job, plan_tasks(job, RunStore.for_job(job)))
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

    (print_json if as_json else _show)(run_status(RunStore.open(folder)))


def _show(status: dict[str, Any]) -> None:
    from raytune_ft.cli.sweep_view import show_sweep
    from raytune_ft.cli.tables import show_status

    show_status(status)
    if "sweep" in status:
        show_sweep(status)

"""`raytune-ft report`."""

from typing import Annotated

import typer

from raytune_ft.cli.output import out, say


def report(folder: Annotated[str, typer.Argument(metavar="DIR", help="A run's folder, or its URI.")]) -> None:
    """Write a run's or a sweep's page, DIR/report.html. It works offline, and in mid-run too."""
    from raytune_ft.cli.tables import short_path
    from raytune_ft.pipeline.store import RunStore

    store = RunStore.open(folder)

    from raytune_ft.report.page import write_report

    page = write_report(store.path, alive=store.is_in_use())
    store.storage.put(page, page)
    say(out, "report", "dim", short_path(store.shown(page)))

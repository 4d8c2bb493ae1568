"""Draws the run's page when a run or sweep ends, however it ends."""

from collections.abc import Callable
from contextlib import suppress

from raytune_ft.pipeline.store import RunStore
from raytune_ft.stage.failures import explain
from raytune_ft.storage.base import TakenOver

_SHOWN_ON_IT = ("run.json", "sweeps/*.json", "stages/*/result.json", "stages/*/progress.json")


def renew_page(store: RunStore, warn: Callable[[str], None], *, has_worked: bool) -> None:
    """A failure to draw is only a warning, since the run's own outcome matters more."""
    try:
        if (store.path / "run.json").exists() and (has_worked or _is_stale(store)):
            from raytune_ft.report import page

            store.send_records()  # so that at a URI too the page, which goes with the last sync, is the newer
            page.write_report(store.path, alive=False)
    except TakenOver:
        pass
    except Exception as error:
        with suppress(OSError):  # after SIGHUP there may be no terminal
            warn(f"the report was not drawn ({explain(error)}); try: raytune-ft report {store.shown(store.path)}")


def _is_stale(store: RunStore) -> bool:
    changes = [file.stat().st_mtime for pattern in _SHOWN_ON_IT for file in store.path.glob(pattern)]
    return not store.report.exists() or store.report.stat().st_mtime < max(changes)

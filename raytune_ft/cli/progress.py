"""One progress bar for each stage; in a log or a pipe, a line now and then."""

import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from raytune_ft.cli.output import chatter_to, err, harmless, warn
from raytune_ft.cli.sweep_view import trial_line, trials_table
from raytune_ft.cli.tables import duration
from raytune_ft.launch.placement import Placement
from raytune_ft.launch.session import Watcher
from raytune_ft.stage.base import StageTask
from raytune_ft.stage.records import Progress, numbers_in

_SECONDS_BETWEEN_LINES = 20


class TerminalWatcher(Watcher):
    def __init__(self) -> None:
        self._live: Live | None = None
        self._began: float | None = None
        self._told: dict[int, str] = {}
        self._warned: set[str] = set()
        self._last_line: tuple[str, float] = ("", 0.0)

    def quiet(self, log: Path) -> AbstractContextManager[None]:
        return chatter_to(log)

    def checking(self) -> None:
        err.print("Checking the data and starting Ray", style="dim")

    def checked(self, reports: Mapping[str, Mapping[str, Any]]) -> None:
        for name, report in reports.items():
            for fate in ("dropped", "truncated"):
                for reason, count in report.get(fate, {}).items():
                    warn(f"{name}: {count:,} row(s) {fate}: {reason}")
            for warning in report.get("warnings", ()):
                warn(f"{name}: {warning}")

    def waiting(self, message: str) -> None:
        err.print(harmless(message), style="yellow", soft_wrap=True)

    def placed(self, placement: Placement, workers: int) -> None:
        share = f"{placement.gpus:g} GPU" if placement.gpus else f"{placement.cpus:g} CPU core(s)"
        err.print(f"Training on {placement.device.upper()}: {workers} worker(s) with {share} each", style="dim")

    def reused(self, task: StageTask) -> None:
        err.print(f"{task.name}: already done", style="dim")

    def running(self, task: StageTask, stopping: bool) -> None:
        self._began = self._began or time.monotonic()
        progress = task.folder.progress()
        self._warn_of_news(task, progress)
        self._show(task, progress, "stopping (again to abort)" if stopping else progress.phase or "starting")

    def finished(self, task: StageTask) -> None:
        progress = task.folder.progress()
        self._warn_of_news(task, progress)
        state = "done" if progress.state == "running" else progress.state
        self._show(task, progress, f"{state} in {duration(time.monotonic() - (self._began or time.monotonic()))}")
        self._end_display()

    def warn(self, message: str) -> None:
        warn(message)

    def searching(self, sweep: Mapping[str, Any], stopping: bool) -> None:
        with suppress(OSError):
            if err.is_terminal:
                self._update(trials_table(sweep, "Stopping (again to abort)" if stopping else None), transient=True)
                return
            for trial in sweep["trials"]:
                if self._told.get(trial["number"]) != (line := trial_line(sweep, trial)):
                    self._told[trial["number"]] = line
                    err.print(line, soft_wrap=True)

    def searched(self) -> None:
        self._end_display()

    def _warn_of_news(self, task: StageTask, progress: Progress) -> None:
        lost = progress.lost_workers
        losses = [f"lost a worker ({lost} so far); going on from the last checkpoint"] if lost else []
        for warning in (f"{task.name}: {text}" for text in (*losses, *progress.warnings)):
            if warning not in self._warned:
                self._warned.add(warning)
                with suppress(OSError):
                    warn(warning)

    def _end_display(self) -> None:
        if self._live:
            with suppress(OSError):
                self._live.stop()
        self._live = self._began = None

    def _show(self, task: StageTask, progress: Progress, phase: str) -> None:
        last, total = numbers_in(task.folder.last_step()), progress.total_steps
        step, seconds = int(last.get("step", 0)), last.get("train_time")
        facts = [f"{step}/{total}"] if total else []
        facts += [f"{name} {last[name]:.3f}" for name in ("loss", "reward") if name in last]
        if seconds and "tokens" in last:
            facts.append(f"{last['tokens'] / seconds:,.0f} tok/s")
        if seconds and step and total and phase == "training":
            facts.append(f"{duration(seconds / step * (total - step))} left")
        else:
            facts.append(harmless(phase))
        with suppress(OSError):  # a closed terminal must not cost the checkpoint
            if err.is_terminal:
                self._draw(task.name, step, total, "  ".join(facts))
            elif phase != self._last_line[0] or time.monotonic() - self._last_line[1] > _SECONDS_BETWEEN_LINES:
                self._last_line = (phase, time.monotonic())
                err.print(f"{task.name}: {'  '.join(facts)}", soft_wrap=True)

    def _draw(self, name: str, step: int, total: int | None, facts: str) -> None:
        line = Table.grid(padding=(0, 1))
        bar = ProgressBar(total=total or 1, completed=step, width=max(8, min(30, err.width - 72)))
        line.add_row(Text(f"{name:<8}", "bold"), bar, Text(facts, no_wrap=True))
        self._update(line)

    def _update(self, shown: Table, *, transient: bool = False) -> None:
        if self._live is None:
            self._live = Live(
                console=err, auto_refresh=False, transient=transient, redirect_stdout=False, redirect_stderr=False
            )
            self._live.start()
        self._live.update(shown, refresh=True)

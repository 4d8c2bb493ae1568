"""Tables of a run's stages and of held-out scores."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.table import Table
from rich.text import Text

from raytune_ft.cli.output import harmless, out, say
from raytune_ft.report.words import arrivals, duration, number, policies_by_worlds, scripted_of
from raytune_ft.stage.records import numbers_in

if TYPE_CHECKING:
    from raytune_ft.pipeline.status import RunStatus, StageStatus

STATE_STYLES = {"done": "green", "running": "cyan", "failed": "red", "interrupted": "yellow", "stopped": "dim"}


def short_path(path: str | Path) -> str:
    return os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else str(path)


def new_table(title: str, first: Iterable[str], numbers: Iterable[str] = ()) -> Table:
    table = Table(title=Text(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for names, side in ((first, "left"), (numbers, "right")):
        for name in names:
            table.add_column(Text(harmless(name)), justify=side, overflow="fold")  # type: ignore[arg-type]
    table.min_width = len(title)
    return table


def show(table: Table) -> None:
    out.print()
    out.print(table)


def show_status(status: RunStatus) -> None:
    table = new_table(f"Run {status.name}", ["stage", "kind", "state", "path"], ["steps", "training time"])
    for name, stage in status.stages.items():
        seconds = numbers_in(stage.metrics).get("train_time")
        table.add_row(
            name,
            harmless(stage.kind.rpartition(":")[2]),
            Text(stage.state, STATE_STYLES.get(stage.state, "")),
            {True: "fast", False: "plain", None: ""}[stage.fast_path],
            f"{stage.steps}/{stage.total_steps}" if stage.total_steps else "",
            duration(seconds) if seconds else "",
        )
    show(table)
    _show_validation(status.stages)
    _show_episodes_by_stage(status.stages)
    out.print()
    for name, stage in status.stages.items():
        for warning in stage.warnings:
            say(out, name, "yellow", warning)
        if stage.fast_path_reason not in (None, "speed is off"):
            say(out, name, "yellow", f"{'' if stage.fast_path else 'plain path: '}{stage.fast_path_reason}")
        if stage.verification:
            say(out, name, "green" if stage.verified else "yellow", stage.verification)
        if stage.state == "failed":
            say(out, name, "red", stage.error or "")
        for kind, place in (("model", stage.model), ("gguf", stage.gguf)):
            if place:
                say(out, f"{name} {kind}", "dim", short_path(place))
        if (best := stage.best) and stage.best_model and stage.best_model != stage.model:
            found = f"step {best.step}, {best.metric} {number(best.metric, best.value)}"
            say(out, f"{name} best", "dim", f"{short_path(stage.best_model)} ({found})")


def show_episodes(result: Mapping[str, Any]) -> None:
    scripted = result.get("scripted")
    beside = ["scripted score", "scripted arrived"] if scripted else []
    table = new_table("Held-out episodes", ["task"], ["score", "arrived", "valid", *beside])
    for task, metrics in [*result["tasks"].items(), ("all", result)]:
        cells = [number("score", metrics["score"]), arrivals(metrics), number("valid", metrics["valid"])]
        if scripted:
            theirs = scripted if metrics is result else scripted["tasks"][task]
            cells += [number("score", theirs["score"]), arrivals(theirs)]
        table.add_row(harmless(task), *cells)
    show(table)
    if note := result.get("note"):
        out.print(note, style="dim")


def show_metrics(metrics: Mapping[str, Any]) -> None:
    numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
    trained_on = numbers.pop("trained_on", 0)
    rows = f"Rows ({trained_on:,} of them trained on, so not held out)" if trained_on else "Held-out rows"
    table = new_table(f"{rows}, scored as in {metrics['scored_as']}", [], numbers)
    table.add_row(*(number(name, value) for name, value in numbers.items()))
    show(table)
    for fate in ("dropped", "truncated"):
        for reason, count in metrics[fate].items():
            say(out, fate, "yellow", f"{count:,} row(s): {reason}")


def _show_validation(stages: Mapping[str, StageStatus]) -> None:
    rows = []
    for name, stage in stages.items():
        of_episodes, after = {"score", "valid", "arrived"} if stage.episodes else set(), numbers_in(stage.metrics)
        for metric, before in numbers_in(stage.before).items():
            if metric.rpartition(".")[2] not in of_episodes or metric.startswith("eval.rewards."):
                rows.append((name, harmless(metric), number(metric, before), number(metric, after.get(metric))))
    if rows:
        table = new_table("Held-out rows", ["stage", "metric"], ["before", "after"])
        for row in rows:
            table.add_row(*row)
        show(table)


def _show_episodes_by_stage(stages: Mapping[str, StageStatus]) -> None:
    evaluated = ((name, stage.parent, stage) for name, stage in stages.items() if stage.episodes_before)
    for models in policies_by_worlds(evaluated):
        scripted, tasks = scripted_of(models), [*models.values()][-1]["tasks"]
        table = new_table("Held-out driving scores", ["driver"], [*tasks, "mean", "arrived", "valid"])
        for label, result in (models | scripted).items():
            scores = [metrics["score"] for metrics in (*result["tasks"].values(), result)]
            cells = [*(number("score", score) for score in scores), arrivals(result), number("valid", result["valid"])]
            table.add_row(harmless(label), *cells, style="dim" if label in scripted else "")
        show(table)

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
from raytune_ft.report.words import (
    arrivals,
    duration,
    number,
    policies_by_worlds,
    scripted_of,
    task_score,
    verdict_sentence,
)
from raytune_ft.stage.records import numbers_in

if TYPE_CHECKING:
    from raytune_ft.pipeline.status import ActorsStatus, RunStatus, StageStatus

STATE_STYLES = {"done": "green", "running": "cyan", "failed": "red", "interrupted": "yellow", "stopped": "dim"}
VERDICT_STYLES = {"better": "green", "worse": "red", "same": "", "unclear": "yellow"}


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
    _show_task_scores(status.stages)
    out.print()
    for name, stage in status.stages.items():
        for warning in stage.warnings:
            say(out, name, "yellow", warning)
        if stage.fast_path_reason not in (None, "speed is off"):
            say(out, name, "yellow", f"{'' if stage.fast_path else 'plain path: '}{stage.fast_path_reason}")
        if stage.kind == "generate" and stage.state == "done":
            made = "{answers:,} answers to {prompts:,} prompts made {rows:,} SFT row(s) and {pairs:,} pair(s)"
            say(out, name, "green", made.format(**stage.metrics))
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
    if status.actors:
        _show_actors(status.actors)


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


def _show_actors(actors: ActorsStatus) -> None:
    for name, pool in actors.pools.items():
        lost = f", {pool.lost} replaced" if pool.lost else ""
        say(out, name, "dim", f"{pool.actors} actor(s) with {pool.memory_gb:.1f} GB of memory{lost}")
    for warning in actors.warnings:
        say(out, "actors", "yellow", warning)
    for stall in actors.waiting:
        say(out, "waiting", "red", stall)


def _show_validation(stages: Mapping[str, StageStatus]) -> None:
    rows = []
    for name, stage in stages.items():
        of_episodes, after = {"score", "valid", "arrived"} if stage.episodes else set(), numbers_in(stage.metrics)
        for metric, before in numbers_in(stage.before).items():
            is_reward = metric.startswith("eval.rewards.")
            if metric.removeprefix("eval.rewards.") in stage.task_scores or metric == "eval.cut_off_share":
                continue  # these are among the task scores
            if metric.rpartition(".")[2] not in of_episodes or is_reward:
                rows.append((name, harmless(metric), number(metric, before), number(metric, after.get(metric))))
    if rows:
        table = new_table("Held-out rows", ["stage", "metric"], ["before", "after"])
        for row in rows:
            table.add_row(*row)
        show(table)


def _show_task_scores(stages: Mapping[str, StageStatus]) -> None:
    scores = [(name, stage, *pair) for name, stage in stages.items() for pair in stage.task_scores.items()]
    if scores:
        out.print("\nTask scores on held-out rows", style="bold")
    for name, stage, reward, found in scores:
        if stage.kind == "export" and (trained := stages.get(stage.parent or "", stage).task_scores.get(reward)):
            found = found.model_copy(update={"pass_fail": found.pass_fail and trained.pass_fail})  # in the same unit
        before, after = (task_score(value, found.pass_fail) for value in (found.a, found.b))
        change = f"{before} before, {after} after"
        if stage.kind == "export":
            change = f"{before} trained, {after} in the {'GGUF file' if stage.gguf else 'merged model'}"
        say(out, f"{name} {reward}", VERDICT_STYLES[found.verdict], f"{change}. {verdict_sentence(found)}")
    for name, stage in stages.items():
        if stage.task_scores:
            cut = [
                task_score(each.get("eval.cut_off_share", 0), pass_fail=True) for each in (stage.before, stage.metrics)
            ]
            limited = f" ({cut[0]} were cut off before, {cut[1]} after)" if set(cut) != {"0%"} else ""
            say(out, f"{name} answers", "dim", short_path(f"{stage.folder}/answers-after.jsonl") + limited)


def _show_episodes_by_stage(stages: Mapping[str, StageStatus]) -> None:
    evaluated = ((name, stage.parent, stage) for name, stage in stages.items() if stage.episodes_before)
    for models in policies_by_worlds(evaluated):
        scripted, tasks = scripted_of(models), [*models.values()][-1]["tasks"]
        table = new_table("Held-out episode scores", ["policy"], [*tasks, "mean", "arrived", "valid"])
        for label, result in (models | scripted).items():
            scores = [metrics["score"] for metrics in (*result["tasks"].values(), result)]
            cells = [*(number("score", score) for score in scores), arrivals(result), number("valid", result["valid"])]
            table.add_row(harmless(label), *cells, style="dim" if label in scripted else "")
        show(table)

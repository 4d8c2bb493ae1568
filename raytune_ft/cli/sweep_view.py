"""A sweep's ranked trials and its verdict."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.table import Table
from rich.text import Text

from raytune_ft.cli.output import harmless, out, say
from raytune_ft.cli.tables import STATE_STYLES, duration, new_table, short_path, show

_VERDICTS = {
    "better": "It is better than the job's own settings",
    "no better": "It is no better than the job's own settings, as far as these figures can tell",
}


def trials_table(sweep: Mapping[str, Any], title: str | None = None) -> Table:
    trials = sweep["trials"]
    paths = list(trials[0]["params"]) if trials else []
    order = "highest" if sweep["maximize"] else "lowest"
    title = title or f"Trials of {sweep['stage']}, {order} {sweep['metric']} first"
    headings = [name.replace(".", " ") for name in _short_names(paths)]  # so that they wrap between words
    figures = [*headings, "steps", "at rung", sweep["metric"].removeprefix("eval."), "time"]
    table = new_table(title, ["trial", "state"], figures)
    for trial in trials:
        state = trial.get("phase") if trial["state"] == "running" else None
        table.add_row(
            f"{trial['number']} (own)" if trial["own_settings"] else str(trial["number"]),
            Text(state or trial["state"], STATE_STYLES.get(trial["state"], "")),
            *(_param(trial["params"][path]) for path in paths),
            f"{trial['steps']}/{trial['total_steps']}" if trial.get("total_steps") else "",
            _figure(trial["rungs"].get(max(trial["rungs"], default=""))),
            _figure(trial["value"]),
            duration(trial["seconds"]) if trial["seconds"] else "",
            style="bold" if trial == sweep["best"] else "",
        )
    return table


def trial_line(sweep: Mapping[str, Any], trial: Mapping[str, Any]) -> str:
    if trial["state"] == "running":
        names = zip(_short_names(list(trial["params"])), trial["params"].values(), strict=True)
        return f"trial {trial['number']}: running with {', '.join(f'{name} {_param(value)}' for name, value in names)}"
    value = f", {sweep['metric']} {_figure(trial['value'])}" if trial["value"] is not None else ""
    return f"trial {trial['number']}: {trial['state']} after {trial['steps']} steps{value}"


def show_sweep(status: Mapping[str, Any]) -> None:
    sweep = status["sweep"]
    show(trials_table(sweep))
    if any(trial["rungs"] for trial in sweep["trials"]):
        out.print(f"at rung: {sweep['rung_metric'] or sweep['metric']} at the last rung reached", style="dim")
    for trial in sweep["trials"]:
        if trial["note"]:
            say(out, f"trial {trial['number']}", "yellow", trial["note"])
    if found := sweep["confirmation"]:
        fresh = f"{sweep['metric']} is {_with_interval(found)} on {found['count']} fresh {found['unit']}"
        out.print(f"\nTrial {sweep['best']['number']} won: its {fresh}.")
        if found["lead"]:
            theirs = f"they give {_figure(found['own']['value'])}, and its lead is {_with_interval(found['lead'])}"
            out.print(f"{_VERDICTS[found['verdict']]}: {theirs}.")
        elif found["verdict"] == "own settings won":
            out.print("These are the job's own settings: the search found nothing better.")
        say(out, "best job", "dim", short_path(Path(status["folder"]) / "best.yaml"))


def _short_names(paths: Sequence[str]) -> list[str]:
    """Each path's end: `learning_rate`, `format.weight`, or as much as tells it from the others."""
    parts = [path.split(".") for path in paths]
    names = []
    for own in parts:
        keep = 2 if own[-1] == "weight" or "lora" in own[-2:] else 1
        while keep < len(own) and sum(other[-keep:] == own[-keep:] for other in parts) > 1:
            keep += 1
        names.append(".".join(own[-keep:]))
    return names


def _param(value: Any) -> str:
    if value is None:
        return "default"
    return (
        f"{value:.3g}" if isinstance(value, float) else harmless(value if isinstance(value, str) else json.dumps(value))
    )


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}"


def _with_interval(found: Mapping[str, Any]) -> str:
    if found["low"] is None:
        return f"{_figure(found['value']) or 'unknown'} (too few for an interval)"
    return f"{found['value']:.4f} (95% interval {found['low']:.4f} to {found['high']:.4f})"

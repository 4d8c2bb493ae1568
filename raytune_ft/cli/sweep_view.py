"""A sweep's ranked trials and its verdict."""

from collections.abc import Mapping
from typing import Any

from rich.table import Table
from rich.text import Text

from raytune_ft.cli.output import harmless, out, say
from raytune_ft.cli.tables import STATE_STYLES, new_table, short_path, show
from raytune_ft.report.words import duration, last_rung, setting, short_names, sweep_verdict, trial_figure
from raytune_ft.storage.remote import below


def trials_table(sweep: Mapping[str, Any], title: str | None = None) -> Table:
    trials = sweep["trials"]
    paths = list(trials[0]["params"]) if trials else []
    order = "highest" if sweep["maximize"] else "lowest"
    title = title or f"Trials of {sweep['stage']}, {order} {sweep['metric']} first"
    headings = [name.replace(".", " ") for name in short_names(paths)]  # so that they wrap between words
    metrics = [*headings, "steps", "at rung", sweep["metric"].removeprefix("eval."), "time"]
    table = new_table(title, ["trial", "state"], metrics)
    for trial in trials:
        state = trial.get("phase") if trial["state"] == "running" else None
        table.add_row(
            f"{trial['number']} (own)" if trial["own_settings"] else str(trial["number"]),
            Text(state or trial["state"], STATE_STYLES.get(trial["state"], "")),
            *(_param(trial["params"][path]) for path in paths),
            f"{trial['steps']}/{trial['total_steps']}" if trial.get("total_steps") else "",
            trial_figure(last_rung(trial)),
            trial_figure(trial["value"]),
            duration(trial["seconds"]) if trial["seconds"] else "",
            style="bold" if trial == sweep["best"] else "",
        )
    return table


def show_sweep(status: Mapping[str, Any]) -> None:
    sweep = status["sweep"]
    show(trials_table(sweep))
    if any(trial["rungs"] for trial in sweep["trials"]):
        out.print(f"at rung: {sweep['rung_metric'] or sweep['metric']} at the last rung reached", style="dim")
    for trial in sweep["trials"]:
        if trial["note"]:
            say(out, f"trial {trial['number']}", "yellow", trial["note"])
    if verdict := sweep_verdict(sweep):
        out.print("\n" + "\n".join(verdict))
        say(out, "best job", "dim", short_path(below(status["folder"], "best.yaml")))


def _param(value: Any) -> str:
    return harmless(setting(value))

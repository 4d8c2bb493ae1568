"""A sweep's ranked trials and its verdict."""

from rich.table import Table
from rich.text import Text

from raytune_ft.cli.output import harmless, out, say
from raytune_ft.cli.tables import STATE_STYLES, new_table, short_path, show
from raytune_ft.pipeline.status import SweepStatus
from raytune_ft.report.words import duration, last_rung, setting, short_names, sweep_verdict, trial_value
from raytune_ft.storage.remote import below


def trials_table(sweep: SweepStatus, title: str | None = None) -> Table:
    paths = list(sweep.trials[0].params) if sweep.trials else []
    title = title or f"Trials of {sweep.stage}, {'highest' if sweep.maximize else 'lowest'} {sweep.metric} first"
    headings = [name.replace(".", " ") for name in short_names(paths)]  # so that they wrap between words
    metrics = [*headings, "steps", "at rung", sweep.metric.removeprefix("eval."), "time"]
    table = new_table(title, ["trial", "state"], metrics)
    for trial in sweep.trials:
        table.add_row(
            f"{trial.number} (own)" if trial.own_settings else str(trial.number),
            Text((trial.state == "running" and trial.phase) or trial.state, STATE_STYLES.get(trial.state, "")),
            *(harmless(setting(trial.params[path])) for path in paths),
            f"{trial.steps}/{trial.total_steps}" if trial.total_steps else "",
            trial_value(last_rung(trial)),
            trial_value(trial.value),
            duration(trial.seconds) if trial.seconds else "",
            style="bold" if trial == sweep.best else "",
        )
    return table


def show_sweep(sweep: SweepStatus, folder: str) -> None:
    show(trials_table(sweep))
    if any(trial.rungs for trial in sweep.trials):
        out.print(f"at rung: {sweep.rung_metric or sweep.metric} at the last rung reached", style="dim")
    for trial in sweep.trials:
        if trial.note:
            say(out, f"trial {trial.number}", "yellow", trial.note)
    if verdict := sweep_verdict(sweep):
        out.print("\n" + "\n".join(verdict))
        say(out, "best job", "dim", short_path(below(folder, "best.yaml")))

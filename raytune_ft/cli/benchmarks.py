"""The table of `raytune-ft eval --benchmark`."""

from collections.abc import Mapping
from typing import Any

from raytune_ft.cli.output import harmless
from raytune_ft.cli.tables import new_table, show


def show_benchmarks(result: Mapping[str, Any]) -> None:
    table = new_table("Benchmarks", ["task", "metric"], ["value", "standard error", "rows", "shots"])
    for task, metrics in result["benchmarks"].items():
        counts = {name: str(metrics.get(name, "-")) for name in ("rows", "shots")}
        for name in (name for name in metrics if name not in counts and "_stderr" not in name):
            metric, comma, of_filter = name.partition(",")
            error = metrics.get(f"{metric}_stderr{comma}{of_filter}")
            shown = f"{metrics[name]:.4f}", "-" if error is None else f"{error:.4f}"
            table.add_row(harmless(task), harmless(name), *shown, *counts.values())
    show(table)

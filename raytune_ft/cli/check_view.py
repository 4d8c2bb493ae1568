"""Shows what `check` found."""

from collections.abc import Mapping
from typing import Any

from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from raytune_ft.cli.output import harmless, out, say

_SAMPLES_SHOWN = 2
_SPAN_CHARACTERS = 700


def show_reports(reports: Mapping[str, Mapping[str, Any]]) -> None:
    for name, report in reports.items():
        out.rule(Text(f"{name} ({harmless(report['kind'])})", "bold"), align="left", style="dim")
        facts = Table.grid(padding=(0, 2))
        for label, value in (_training_facts(report) if "rows" in report else _other_facts(report)).items():
            if value:
                facts.add_row(Text(label, "dim"), Text(harmless(value)))
        out.print(facts)
        for sample in report.get("samples", ())[:_SAMPLES_SHOWN]:
            out.print(_sample_panel(sample))
        for warning in report.get("warnings", ()):
            say(out, "warning", "yellow", warning)
        out.print()
    warnings = sum(len(report.get("warnings", ())) for report in reports.values())
    out.print(f"The job is ready to run{f', with {warnings} warning(s)' if warnings else ''}.", style="green")


def _training_facts(report: Mapping[str, Any]) -> dict[str, str]:
    validation, memory = report["validation"], report.get("memory")
    return {
        "rows": f"{report['rows']:,} kept, making {report['examples']:,} examples an epoch",
        "dropped": _counts(report["dropped"]) or "none",
        "truncated": _counts(report["truncated"]) or "none",
        "columns": ", ".join(
            f"{field} from '{column}'" for field, column in report["columns"].items() if field != column
        ),
        "not read": ", ".join(f"'{name}'" for name in report.get("unused_columns", ())),
        "duplicates": f"{report['duplicates']:,}",
        "validation": f"{validation['rows']:,} rows" if validation else "none",
        "validation dropped": validation and _counts(validation["dropped"]),
        "validation truncated": validation and _counts(validation["truncated"]),
        "lengths": ", ".join(f"{name} {value:,}" for name, value in report["lengths"].items()),
        "tokens": f"{report['tokens']:,} an epoch, {report['loss_tokens']:,} of them under the loss",
        "steps": f"{report['steps']:,} of {report['batch_size']} rows ({report['epochs']:.2f} epochs), "
        f"in micro-batches of {report['micro_batch_size']}",
        "tools": report.get("tools", ""),
        "audit": report.get("audit", ""),
        "memory": memory["summary"] if memory else "",
    }


def _other_facts(report: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: str(value) for name, value in report.items() if name not in ("kind", "warnings") and value is not None
    }


def _counts(by_reason: Mapping[str, int]) -> str:
    return "; ".join(f"{count:,}: {reason}" for reason, count in by_reason.items())


def _sample_panel(sample: Mapping[str, Any]) -> Panel:
    """Without colours, trained tokens stand between ⟦ and ⟧."""
    text = Text()
    for span, trained in sample["spans"]:
        if len(span) > _SPAN_CHARACTERS:
            span = f"{span[: _SPAN_CHARACTERS // 2]} […] {span[-_SPAN_CHARACTERS // 2 :]}"
        marked = f"⟦{span}⟧" if trained and (out.color_system is None or out.no_color) else span
        text.append(harmless(marked), "black on green" if trained else "")
    title = f"{sample['label'] or 'sample'}{', trained tokens marked' if sample['trained'] else ''}"
    return Panel(text, title=Text(title), title_align="left", border_style="dim")

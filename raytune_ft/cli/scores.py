"""What `eval --data` and `compare` print."""

from collections.abc import Mapping
from typing import Any

from raytune_ft.api.models import Comparison
from raytune_ft.cli.output import harmless, out, say
from raytune_ft.cli.tables import VERDICT_STYLES, new_table, show
from raytune_ft.report.words import counted, number, task_score, verdict_sentence

_SHOWN_OTHERWISE = ("trained_on", "cut_off", "cut_off_share", "max_tokens")


def show_metrics(result: Mapping[str, Any]) -> None:
    numbers = {
        name: value
        for name, value in result.items()
        if isinstance(value, int | float) and name not in _SHOWN_OTHERWISE and not name.startswith("rewards.")
    }
    table = new_table(
        _title(result) + (f", scored as in {kind}" if (kind := result.get("scored_as")) else ""), [], numbers
    )
    table.add_row(*(number(name, value) for name, value in numbers.items()))
    show(table)
    if "rewards" in result:
        _show_rewards(result)
    _show_left_out(result)


def _show_rewards(result: Mapping[str, Any]) -> None:
    pass_at = result.get("pass_at", {})
    ks = next(iter(pass_at.values()), ())
    table = new_table("Greedy answers", ["reward"], ["score", "95% interval", *(f"pass@{k}" for k in ks)])
    for name, mean in result["rewards"].items():
        score, *span = (task_score(x, result["pass_fail"][name]) for x in (mean, *(result["intervals"][name] or ())))
        passes = [task_score(pass_at[name][k], pass_fail=True) for k in ks]
        table.add_row(harmless(name), score, " to ".join(span), *passes)
    show(table)
    _show_gaps(result["cut_off"], result["missing"], "answer", result["max_tokens"])
    if sampled := result.get("sampled"):
        how = f"{counted(sampled['samples'], 'answer')} to each row at temperature {sampled['temperature']:g}"
        say(out, "pass@k", "dim", f"from {how}; one passes with a score of at least 1")
        _show_gaps(sampled["cut_off"], sampled["missing"], "sampled answer", result["max_tokens"])


def show_comparison(result: Comparison) -> None:
    table = new_table(_title(result), ["reward"], ["A", "B", "rows mended", "rows broken"])
    for name, found in result.rewards.items():
        scores = (task_score(value, found.pass_fail) for value in (found.a, found.b))
        table.add_row(harmless(name), *scores, f"{found.mended:,}", f"{found.broken:,}")
    show(table)
    out.print()
    for name, found in result.rewards.items():
        say(out, f"B against A on {harmless(name)}", VERDICT_STYLES[found.verdict], verdict_sentence(found))
    for at, side in enumerate("AB"):
        missing = {name: found.missing[at] for name, found in result.rewards.items()}
        _show_gaps(result.cut_off[at], missing, f"{side} answer", result["max_tokens"])
    _show_left_out(result)


def _title(result: Mapping[str, Any]) -> str:
    trained_on = result.get("trained_on")
    return f"Rows ({trained_on:,} of them trained on, so not held out)" if trained_on else "Held-out rows"


def _show_gaps(cut_off: int, missing: Mapping[str, int], noun: str, limit: int) -> None:
    if cut_off:
        say(out, "cut off", "yellow", f"{counted(cut_off, noun)} at {limit} tokens (--max-tokens), and scored as cut")
    for name, count in missing.items():
        if count:
            say(out, "no score", "yellow", f"{counted(count, noun)} by {name}, left out of its mean")


def _show_left_out(result: Mapping[str, Any]) -> None:
    for fate in ("dropped", "truncated"):
        for reason, count in result[fate].items():
            say(out, fate, "yellow", f"{count:,} row(s): {reason}")

"""The `selftest` command."""

from collections import Counter
from typing import Annotated, Any

import typer
from rich.text import Text

from raytune_ft.cli.jobs import AsJson
from raytune_ft.cli.output import harmless, out, print_json, quietly

_MARKS = {True: ("ok", "green"), False: ("FAILED", "bold red"), None: ("skipped", "yellow")}


def selftest(
    device: Annotated[str, typer.Option(metavar="D", help="cuda, mps or cpu; auto takes the best here.")] = "auto",
    bench: Annotated[bool, typer.Option("--bench", help="Also time the fast path against plain TRL.")] = False,
    as_json: AsJson = False,
) -> None:
    """Train tiny models on this machine's device, and check the results. Needs no network and no Ray."""
    shown = (lambda _: None) if as_json else out.print
    with quietly():
        from raytune_ft.pipeline.doctor import examine
        from raytune_ft.pipeline.selftest.suite import chosen_device, run_bench, run_checks

        chosen = chosen_device(device)
        shown(f"Checking {chosen.kind} with tiny models, which takes about a minute")
        checks = run_checks(chosen, (lambda _: None) if as_json else _show_check)
        found: dict[str, Any] = {"device": chosen.kind, "checks": checks}
        shown(f"\n{_tally(checks)}")
        if bench:
            shown("Timing the fast path against plain TRL")
            machine = {key: value for key, value in examine().items() if key in ("platform", "devices", "versions")}
            found["bench"] = machine | run_bench(chosen)
    if as_json:
        print_json(found)
    elif bench:
        out.print(harmless("\n".join(["", "```", *_bench_lines(found), "```"])), soft_wrap=True)
    timings = found["bench"]["stages"].values() if bench else ()
    if any(check["ok"] is False for check in checks) or any("error" in timing for timing in timings):
        raise typer.Exit(1)


def _show_check(check: dict[str, Any]) -> None:
    mark, style = _MARKS[check["ok"]]
    out.print(Text.assemble((f"  {mark:9}", style), f"{check['name']:24}{harmless(check['detail'])}"), soft_wrap=True)


def _tally(checks: list[dict[str, Any]]) -> str:
    counts = Counter(check["ok"] for check in checks)
    return f"{counts[True]} passed, {counts[False]} failed, {counts[None]} skipped"


def _bench_lines(found: dict[str, Any]) -> list[str]:
    """Without any path or host name, since it is meant to be posted."""
    bench, devices = found["bench"], found["bench"]["devices"]
    card = f"{devices['gpus'][0]['name']}, CUDA {devices['cuda']}, {devices['dtype']}" if devices["gpus"] else ""
    device = card if found["device"] == "cuda" else found["device"]
    lines = [
        f"device    {device}; {devices['cpus']} CPUs; {bench['platform']}",
        f"versions  {', '.join(f'{name} {version}' for name, version in bench['versions'].items() if version)}",
        f"checks    {_tally(found['checks'])}",
        *(f"failed    {check['name']}: {check['detail']}" for check in found["checks"] if check["ok"] is False),
        f"model     {bench['model']}",
        "",
        f"stage  tokens  plain TRL  fast path  speed-up   (for a step; the median of {bench['steps']})",
    ]
    for kind, timing in bench["stages"].items():
        if "error" in timing:
            lines.append(f"{kind:6} failed: {timing['error']}")
        else:
            plain, fast = timing["plain"], timing["fast"]
            note = f"   {timing['fell_back']}" if timing["fell_back"] else ""
            lines.append(f"{kind:6}{timing['tokens']:7,}{plain:9.3f} s{fast:9.3f} s{plain / fast:9.2f}×{note}")
    return lines

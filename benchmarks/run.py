"""Measures the fast path against plain TRL, on CUDA if there is a GPU and else on the CPU."""

import argparse
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

from benchmarks import report, scaling
from benchmarks.baseline import REPOSITORY, Baseline, checked_out
from benchmarks.comparison import MICRO, Result, Store, compare
from benchmarks.processes import LOG, in_own_process
from benchmarks.stages import measure_stages
from benchmarks.trial import Side, Trial
from benchmarks.warmup import warm_adapter
from benchmarks.workloads import DATA_FILES, WORKLOADS, load_rows
from raytune_ft.core.errors import InputError, RunError, did_you_mean
from raytune_ft.core.files import write_json

NAMES = [*WORKLOADS, "scaling", "stages"]
_TURNS_A_STEP = 10  # by default 30 turns, in which a good driver finishes its episodes
_REUSED = {None: set(), "peer": {"peer", "head", "baseline"}, "all": {*get_args(Side), "scaling", "stages"}}


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"all if left out: {', '.join(NAMES)}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3, help="timed steps on each side")
    parser.add_argument("--scale", type=int, default=1, help="multiplies every batch, to fill a GPU")
    parser.add_argument(
        "--peer-micro-batch", type=int, action="append", metavar="N", help="try this (repeatable) and search no further"
    )
    parser.add_argument(
        "--quick", action="store_true", help="take the peer's best known micro-batch, and shorten its run with our head"
    )
    parser.add_argument("--baseline", metavar="GIT_REF", help="measure this earlier commit of ours too")
    for name, shipped in DATA_FILES.items():
        users = ", ".join(key for key, workload in WORKLOADS.items() if workload.data == name)
        parser.add_argument(f"--{name}", type=Path, default=shipped, metavar="FILE", help=f"data for {users}")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"), help="where results are kept")
    parser.add_argument("--reuse", choices=["peer", "all"], help="take these measurements from --out if they are there")
    options = parser.parse_args(arguments)
    for name in options.workloads:
        if name not in NAMES:
            parser.error(f"no workload '{name}'; {did_you_mean(name, NAMES)}")
    if min(options.steps, options.scale) < 1:
        parser.error("--steps and --scale must be at least 1")
    options.workloads = options.workloads or NAMES
    for data in {WORKLOADS[name].data for name in options.workloads if name in WORKLOADS} & DATA_FILES.keys():
        if not getattr(options, data).exists():
            parser.error(f"--{data}: no such file: {getattr(options, data)}")
    return options


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    machine = in_own_process(_meter, "machine")
    print(f"{options.model}, {machine['dtype']}, {machine['device']}. Library output goes to {LOG}.", flush=True)
    store = Store(options.out, machine, _REUSED[options.reuse])
    try:
        with checked_out(options.baseline) if options.baseline else nullcontext() as baseline:
            names = [name for name in options.workloads if name in WORKLOADS]
            results = {name: _run_workload(name, options, store, baseline) for name in names}
            points = _run_scaling(options, store) if "scaling" in options.workloads else []
            stages = _run_stages(options, store, baseline) if "stages" in options.workloads else {}
    except (InputError, RunError) as error:
        print(error, file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    if results:
        peak = max(result["matmul_peak"] for result in results.values())
        results = {name: result | {"matmul_peak": peak} for name, result in results.items()}
        print(f"\nMedian of {options.steps} steps (least–most). Matmul peak: {peak / 1e9:.0f} GFLOP/s.\n")
        print(report.speed_table(results), report.memory_table(results), sep="\n\n")
        if options.baseline:
            print("\n" + report.baseline_table(results, options.baseline))
    if stages:
        print("\n" + report.stages_table(stages))
    if points:
        print("\n" + report.scaling_table(points))
    differences = [f"{name}, {line}" for name, result in results.items() for line in result["differences"]]
    print(*differences, sep="\n", file=sys.stderr)
    return 1 if differences else 0


def _run_workload(name: str, options: argparse.Namespace, store: Store, baseline: Baseline | None) -> Result:
    workload = replace(WORKLOADS[name], batch=WORKLOADS[name].batch * options.scale)
    rows = in_own_process(load_rows, workload, options.model, getattr(options, workload.data, None), options.steps)
    lora = str(warm_adapter(options.model, workload.warm_up)) if workload.warm_up else workload.lora
    settings = {MICRO: workload.batch, "activation_checkpointing": False}
    if any(size < 1 or workload.batch % size for size in options.peer_micro_batch or ()):
        raise InputError(f"--peer-micro-batch must divide {name}'s batch of {workload.batch}")
    steps = options.steps * (_TURNS_A_STEP if workload.kind == "drive" else 1)
    ours = Trial(workload, options.model, lora, rows, "ours", settings, steps)
    sizes = options.peer_micro_batch or ([workload.peer_micro_batch or workload.batch] if options.quick else None)
    result = compare(ours, store, sizes, options.quick, baseline.package if baseline else None)
    result |= store.get("ours", "peak", lambda: {"matmul_peak": in_own_process(_meter, "matmul_peak")})
    write_json(options.out / f"{name}.json", result | {"machine": store.machine, "model": options.model})
    return result


def _run_scaling(options: argparse.Namespace, store: Store) -> list[Result]:
    trials = [(options.model, *point) for point in scaling.POINTS]
    points = [store.get("scaling", each, partial(in_own_process, scaling.measure_point, *each)) for each in trials]
    write_json(options.out / "scaling.json", {"points": points, "machine": store.machine, "model": options.model})
    return points


def _run_stages(options: argparse.Namespace, store: Store, baseline: Baseline | None) -> dict[str, Result]:
    checkouts = {"ours": REPOSITORY} | ({options.baseline: baseline.folder} if baseline else {})
    results = {
        name: store.get("stages", [options.model, name], partial(measure_stages, options.model, checkout))
        for name, checkout in checkouts.items()
    }
    write_json(options.out / "stages.json", results | {"machine": store.machine})
    return results


def _meter(name: str) -> Any:
    from benchmarks import meters  # imports torch, which this process does without

    return getattr(meters, name)()


if __name__ == "__main__":
    sys.exit(main())

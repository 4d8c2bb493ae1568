"""Runs the checks and the benchmark in a scratch folder. One that fails doesn't stop the rest."""

import gc
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from raytune_ft.core.errors import InputError, did_you_mean
from raytune_ft.core.files import read_rows
from raytune_ft.core.isolation import isolated
from raytune_ft.models.devices import Device
from raytune_ft.pipeline.selftest.checks import CHECKS, DoesNotApply
from raytune_ft.pipeline.selftest.runs import Runs, Size
from raytune_ft.stage.failures import explain

_BENCH_SIZES = {
    "cpu": Size(hidden=256, layers=4, head=64, vocabulary=8192, batch=4, text=2),
    "mps": Size(hidden=512, layers=8, head=64, vocabulary=32768, batch=8, text=4),
    "cuda": Size(hidden=1024, layers=16, head=64, vocabulary=49152, batch=16, text=8),
}
_WARM_UP_STEPS, _TIMED_STEPS = 2, 4


def chosen_device(name: str) -> Device:
    best, name = Device.best(), name.strip().lower()
    if name not in (known := ("auto", *_BENCH_SIZES)):
        raise InputError(f"--device: unknown device '{name}'; {did_you_mean(name, known)}")
    if name not in ("auto", "cpu", best.kind):
        raise InputError(f"--device: torch finds no {name} on this machine; `raytune-ft doctor` shows what it has")
    return Device("cpu") if name == "cpu" else best


def run_checks(device: Device, on_result: Callable[[dict[str, Any]], None]) -> list[dict[str, Any]]:
    """Each check's `name`, `ok` and `detail`. `ok` is None for one that doesn't apply to the device."""
    results = []
    with _scratch(device, Size()) as runs:
        for name, check in CHECKS.items():
            ok, detail = _outcome(partial(check, runs))
            results.append({"name": name, "ok": ok, "detail": detail})
            on_result(results[-1])
    return results


def run_bench(device: Device) -> dict[str, Any]:
    """The median seconds of a step, on the fast path and with TRL's trainers as they come, on the same batches."""
    size, stages = _BENCH_SIZES[device.kind], {}
    with _scratch(device, size) as runs:
        for kind in ("sft", "dpo", "grpo"):
            ok, found = _outcome(partial(_timed, runs, kind))
            stages[kind] = found if ok else {"error": found}
    model = f"a random Llama: {size.layers} layers of width {size.hidden}, {size.vocabulary:,} tokens, LoRA"
    return {"model": model, "steps": _TIMED_STEPS, "stages": stages}


def _timed(runs: Runs, kind: str) -> dict[str, Any]:
    job = runs.job(kind, {"max_steps": _WARM_UP_STEPS + _TIMED_STEPS, "save_strategy": "no", "learning_rate": 1e-5})
    found: dict[str, Any] = {}
    for side, speed in (("plain", "off"), ("fast", "auto")):
        folder = runs.run(job | {"speed": speed})
        steps = read_rows(folder.metrics)
        found[side] = median(step["step_time"] for step in steps[_WARM_UP_STEPS:])
        gc.collect()  # a trainer is full of reference cycles
    return found | {"tokens": steps[-1]["tokens"] // len(steps), "fell_back": folder.progress().fast_path_reason}


def _outcome(work: Callable[[], Any]) -> tuple[bool | None, Any]:
    try:
        return True, work()
    except DoesNotApply as reason:
        return None, str(reason)
    except Exception as error:
        return False, explain(error)


@contextmanager
def _scratch(device: Device, size: Size) -> Iterator[Runs]:
    with isolated(), tempfile.TemporaryDirectory(prefix="rft-selftest-") as folder:
        os.environ["RAYTUNE_FT_CACHE"] = folder
        yield Runs(Path(folder), device, size)

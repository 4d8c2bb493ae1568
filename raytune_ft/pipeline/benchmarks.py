"""Standard benchmarks, run by lm-evaluation-harness on a model as we load it."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from raytune_ft.core.errors import InputError, did_you_mean, first_line
from raytune_ft.core.extras import require
from raytune_ft.pipeline.inference import find_pinned

_BATCH_ROWS = 8  # on a CPU, where the harness's own search for a batch size would run out of memory for good


def run_benchmarks(
    model: str,
    names: Sequence[str],
    limit: int | None = None,
    shots: int | None = None,
    chat_template: bool = False,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Each task's metrics under `benchmarks`. A name is a task, group or tag of the harness, or a task's YAML file."""
    require("lm_eval", extra="benchmarks", wanted_for="--benchmark")
    spec = find_pinned(model, trust_remote_code)

    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM

    from raytune_ft.evaluation.prompting import Prompting
    from raytune_ft.models.devices import Device
    from raytune_ft.models.loading import load_model
    from raytune_ft.models.tokenizers import load_tokenizer

    class Loaded(HFLM):
        def get_model_info(self) -> dict[str, Any]:
            return {}  # the harness would ask the hub, under a name made of the whole model's description

    listed = names if isinstance(names, str) else ",".join(names)
    manager, tasks = _load_tasks([name.strip() for name in listed.split(",")])
    tokenizer, device = load_tokenizer(spec), Device.best()
    if chat_template:
        Prompting.of(spec.folder, tokenizer).ship(tokenizer)
        if not tokenizer.chat_template:
            raise InputError(f"--chat-template: {model} has no chat template")
    batch_size = "auto" if device.kind == "cuda" else _BATCH_ROWS
    found = simple_evaluate(
        Loaded(load_model(spec, device), tokenizer=tokenizer, backend="causal", batch_size=batch_size),
        tasks=tasks,
        task_manager=manager,
        limit=limit,
        num_fewshot=shots,
        apply_chat_template=chat_template,
        log_samples=False,
    )
    return {"benchmarks": {name: _metrics(name, found) for name in found["results"]}}


def _load_tasks(names: list[str]) -> tuple[Any, list[Any]]:
    """With their data, before any weights are loaded."""
    import datasets.config
    from lm_eval.tasks import TaskManager

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # it would report even the loading of a local file
    files = {name: Path(name).expanduser() for name in names if name.lower().endswith((".yaml", ".yml"))}
    for name, file in files.items():
        if not file.is_file():
            raise InputError(f"--benchmark: no such file: {name}")
    manager = TaskManager(include_defaults=any(name not in files for name in names))  # it reads thousands of files
    tasks = []
    for name in dict.fromkeys(names):
        if name not in files and name not in manager.all_tasks:
            hint = did_you_mean(name, manager.all_tasks)
            raise InputError(f"--benchmark: the harness has no task '{name}'; {hint} (your own is a .yaml file)")
        try:
            loaded = manager.load([str(files.get(name, name))])
        except Exception as error:  # a task is its author's code and data, and can fail in any way
            raise InputError(f"--benchmark {name} can't be loaded: {first_line(error)}") from error
        if any(task.get_config("unsafe_code") for task in loaded["tasks"].values()):
            raise InputError(f"--benchmark {name} runs the model's code outside any sandbox; use the harness itself")
        tasks += list(loaded["groups"].values())[:1] or list(loaded["tasks"].values())
    return manager, tasks


def _metrics(task: str, found: dict[str, Any]) -> dict[str, float]:
    """The harness names each `metric,filter`, and gives "N/A" for a standard error that it doesn't have."""
    values = {name.removesuffix(",none"): value for name, value in found["results"][task].items() if "," in name}
    counts = {"rows": found["n-samples"].get(task, {}).get("effective"), "shots": found["n-shot"].get(task)}
    return {
        name: value
        for name, value in (values | counts).items()
        if isinstance(value, int | float) and math.isfinite(value)
    }

"""Small jobs on tiny models, run in this process without Ray."""

import json
import os
import tempfile
from unittest import mock

from raytune_ft.config.document import to_yaml
from raytune_ft.config.job import load_job
from raytune_ft.core.files import read_rows
from raytune_ft.pipeline.executor import InProcessExecutor
from raytune_ft.pipeline.inputs import Inputs
from raytune_ft.pipeline.run import run_job
from raytune_ft.pipeline.store import RunStore
from raytune_ft.pipeline.working_directory import WorkingDirectory


class Unchecked(InProcessExecutor):
    """Leaves out `check`, so that a test sees what the stage itself does."""

    def check(self, tasks, device=None): ...


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def sums(count, start=0):
    """Prompts that share their start, with completions of different lengths."""
    return [
        {"prompt": f"Question: what is {n} and {n}?", "completion": f"{2 * n}" + " is the answer" * (n % 3)}
        for n in range(start, start + count)
    ]


def write_job(folder, model, stages, **settings):
    file = folder / "job.yaml"
    file.write_text(
        to_yaml({"name": "test", "model": model, "lora": {"r": 4, "alpha": 8}, **settings, "stages": stages})
    )
    return file


def run_here(job_file, *overrides, out=None, stop_requested=lambda: False):
    """Runs the stages that aren't done. Returns each stage's folder."""
    return _run(job_file, overrides, out or job_file.parent / "run", should_stop=lambda task: stop_requested())


def run_on_nodes(job_file, *overrides, out, stop_requested=lambda task: False, lacking=()):
    """As on a cluster: each stage gathers its inputs, and works with a new, empty cache."""
    with tempfile.TemporaryDirectory() as caches, mock.patch.dict(os.environ):
        return _run(job_file, overrides, out, should_stop=stop_requested, caches=caches, lacking=lacking)


def run_task(job, task):
    """One stage, as it was planned. Returns its result."""
    return Unchecked(job, RunStore(task.folder.path.parents[1])).run(job.stages[task.name], task)


def logged(folder, name):
    return [row[name] for row in read_rows(folder.metrics)]


def _run(job_file, overrides, out, should_stop, caches=None, lacking=()):
    job = load_job(job_file, overrides)
    executor = Unchecked(job, store := RunStore.for_job(job, out))

    def on_a_new_node(stage, task):
        inputs = Inputs.gather(stage, task, store, lacking)
        os.environ["RAYTUNE_FT_CACHE"] = tempfile.mkdtemp(dir=caches)
        return WorkingDirectory(store, task, inputs)

    executor.should_stop = should_stop
    if caches:
        executor.working_directory = on_a_new_node
    with store.locked():
        return {name: task.folder for name, task in run_job(executor).items()}

"""Small jobs on tiny models, run in this process without Ray."""

import json
import os
import tempfile
from unittest import mock

from raytune_ft.config.document import to_yaml
from raytune_ft.config.job import load_job
from raytune_ft.core.files import read_rows
from raytune_ft.core.plugins import Parcel
from raytune_ft.core.pools import InProcessPool
from raytune_ft.envs.service import Simulators
from raytune_ft.models import identity
from raytune_ft.pipeline.inputs import Inputs
from raytune_ft.pipeline.store import RunStore
from raytune_ft.pipeline.tasks import plan_tasks
from raytune_ft.pipeline.working_directory import WorkingDirectory
from raytune_ft.rewards.service import Scorers
from raytune_ft.stage.base import StageContext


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
    """Runs the stages that aren't done, as the workers would. Returns each stage's folder."""
    job = load_job(job_file, overrides)
    store = RunStore.for_job(job, out or job_file.parent / "run")
    tasks = plan_tasks(job, store)
    store.record_job(job, tasks)
    for name, task in tasks.items():
        if task.folder.result() is None:
            context = StageContext(
                task, InProcessPool(Simulators), InProcessPool(Scorers), stop_requested=stop_requested
            )
            job.stages[name].run_and_record(context)
    return {name: task.folder for name, task in tasks.items()}


def run_task(job, task):
    """One stage, as it was planned. Returns its record."""
    _work(
        WorkingDirectory(RunStore(task.folder.path.parents[1]), task, Inputs()),
        job.stages[task.name],
        lambda task: False,
    )
    return task.folder.result()


def logged(folder, name):
    return [row[name] for row in read_rows(folder.metrics)]


def run_on_nodes(job_file, *overrides, out, stop_requested=lambda task: False, lacking=()):
    """As `run_here`, but by way of the driver's and the workers' own steps, each stage with a new, empty cache."""
    job = load_job(job_file, overrides)
    store = RunStore.for_job(job, out)
    with store.locked():
        store.record_job(job, tasks := plan_tasks(job, store))
        for name, task in tasks.items():
            if task.folder.result() is None:
                task.folder.start_attempt()
                store.send_progress(task.folder)
                inputs = Inputs.gather(job.stages[name], task, store, lacking)
                with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, RAYTUNE_FT_CACHE=cache):
                    _work(WorkingDirectory(store, task, inputs), job.stages[name], stop_requested)
                store.fetch_outcome(task.folder)
    return {name: task.folder for name, task in tasks.items()}


def _work(place, stage, stop_requested):
    pools = InProcessPool(Simulators), InProcessPool(Scorers)
    context = StageContext(place.task, *pools, stop_requested=lambda: stop_requested(place.task), storage=place.storage)
    with place.synced(), mock.patch.dict(identity.known_bases), mock.patch.object(Parcel, "unpacked"):
        place.stage(stage.model_dump(mode="json", by_alias=True)).run_and_record(context)

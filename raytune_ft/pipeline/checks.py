"""Checks a job's stages and their data, without Ray or model weights."""

from collections.abc import Mapping
from typing import Any

from raytune_ft.core.errors import InputError
from raytune_ft.core.pools import InProcessPool
from raytune_ft.envs.service import Simulators
from raytune_ft.models.devices import Device
from raytune_ft.pipeline.job import Job
from raytune_ft.rewards.service import Scorers
from raytune_ft.stages.base import StageContext, StageTask


def check_stages(job: Job, tasks: Mapping[str, StageTask], *, will_run: bool = True) -> dict[str, dict[str, Any]]:
    """Each stage's report. Tokenised data stays in the cache, where the workers find it."""
    device = Device.best().kind if job.resources.device == "auto" else job.resources.device
    simulators, scorers = InProcessPool(Simulators), InProcessPool(Scorers)
    reports = {}
    for name, task in tasks.items():
        stage = job.stages[name]
        context = StageContext(task, simulators, scorers, device, will_run=will_run)
        try:
            reports[name] = {"kind": stage.kind} | stage.check(context)
        except InputError as error:
            raise InputError(f"stage {name}: {error}") from error
    return reports

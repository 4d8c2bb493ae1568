"""Checks a job's stages and their data, without Ray or model weights."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from raytune_ft.config.job import Job
from raytune_ft.core.errors import InputError
from raytune_ft.core.masking import VARIABLE_PREFIX
from raytune_ft.core.pools import InProcessPool
from raytune_ft.core.secrets import is_option, references
from raytune_ft.envs.service import Simulators
from raytune_ft.models.devices import Device
from raytune_ft.rewards.service import Scorers
from raytune_ft.stage.base import Stage, StageContext, StageTask
from raytune_ft.training.idle_settings import IdleSetting


class RowWatcher(Protocol):
    def counting(self, name: str, phase: str, done: int, total: int | None) -> None: ...

    def counted(self) -> None: ...


def check_stages(
    job: Job, tasks: Mapping[str, StageTask], watcher: RowWatcher | None = None, *, will_run: bool = True
) -> dict[str, dict[str, Any]]:
    """Each stage's report. Tokenised data stays in the cache, where the workers find it."""
    device = Device.best().kind if job.resources.device == "auto" else job.resources.device
    simulators, scorers = InProcessPool(Simulators), InProcessPool(Scorers)
    reports: dict[str, dict[str, Any]] = {}
    trained: dict[str | None, bytes] = {}  # the prompts that each stage's model will have seen
    for name, task in tasks.items():
        stage = job.stages[name].for_task(task)
        task = replace(task, earlier_prompts=task.earlier_prompts + trained.get(stage.parent, b""))
        on_rows = partial(watcher.counting, name) if watcher else lambda phase, done, total: None
        context = StageContext(task, simulators, scorers, device, will_run=will_run, on_rows=on_rows)
        try:
            spelled_out = _check_secrets(stage)
            reports[name] = {"kind": stage.kind} | stage.check(context)
            if spelled_out:
                reports[name]["warnings"] = [*reports[name].get("warnings", ()), *spelled_out]
        except IdleSetting as error:
            raise InputError(f"{job.where(('stages', name, *error.keys))}: stages.{name}.{error}") from error
        except InputError as error:
            raise InputError(f"stage {name}: {error}") from error
        finally:
            if watcher:
                watcher.counted()
        trained[name] = task.trained_prompts().tobytes() + reports[name].pop("trained_prompts", b"")
    return reports


def _check_secrets(stage: Stage) -> list[str]:
    """Raises InputError for a variable that is unset. Returns a warning for each secret that the job spells out."""
    settings, warnings = stage.model_dump(mode="json", by_alias=True), []
    for keys, variable in references(settings):
        path = ".".join(keys)
        if is_option(settings, keys) and not os.environ.get(variable):
            raise InputError(f"{path} needs the environment variable {variable}, which is not set")
        if variable.startswith(VARIABLE_PREFIX):
            warnings.append(
                f"{path} is taken for a secret, so it is not recorded, and changing it retrains nothing. "
                'Keep it out of the job file too: write "${env:NAME}", and set that variable'
            )
    return list(dict.fromkeys(warnings))

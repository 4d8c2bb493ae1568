"""What a stage is, and the little that it knows of the world around it."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field

from raytune_ft.core.errors import Interrupted
from raytune_ft.core.plugins import Parcel
from raytune_ft.core.pools import Pool, StatefulPool
from raytune_ft.core.settings import Settings
from raytune_ft.stage.folder import FORMAT, StageFolder
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.storage.base import Folder, Storage

if TYPE_CHECKING:
    from raytune_ft.stage.trained_prompts import Hashes

_RESERVED_KEYS = ("format", "files", "kind", "key")  # of result.json


@dataclass(frozen=True)
class Rungs:
    """When a sweep's trial evaluates, in place of the stage's own interval."""

    shares: tuple[float, ...]  # of the stage's steps
    episodes: bool = False  # whether they include the episode evaluation
    pause_at: int | None = None  # the rung at which the trial waits to be compared with the others
    grace_steps: int = 0  # the least that a trial trains for each rung

    def by_step(self, steps: int) -> dict[int, int]:
        """Each rung's number, from 1. In a very short stage they take a step each, as far as the steps go.

        The first grace period ends at the latest after half of the stage. A later rung is left out if its own would
        not: it would save few steps, and the best trials still change places as their learning rates decay.
        """
        places: dict[int, int] = {}
        for number, share in enumerate(self.shares, 1):
            grace = min(self.grace_steps * number, steps // 2)
            if number > 1 and grace < self.grace_steps * number:
                break
            places[max(math.ceil(steps * share), grace, max(places, default=0) + 1)] = number
        return {step: number for step, number in places.items() if step < steps}

    def pauses(self, step: int, steps: int) -> bool:
        return any(number == self.pause_at and at <= step < steps for at, number in self.by_step(steps).items())


@dataclass(frozen=True)
class StageTask:
    """One stage's place in a run."""

    name: str
    key: str
    folder: StageFolder
    source: ModelSpec  # the job's model, pinned; its tokenizer serves every stage
    start: ModelSpec  # what this stage starts from: the source, or its parent's model
    start_key: str = ""
    parent: StageFolder | None = None
    uses: dict[str, StageFolder] = field(default_factory=dict)  # the earlier stages that its settings name
    continues: StageFolder | None = None  # this stage as its time limit ended it, to train on from
    scores: Path | None = None  # episode evaluations by model key, so that none is repeated in a run
    seed: int = 42
    fast: bool = True
    workers: int = 1
    gpu_memory_gb: float | None = None
    rungs: Rungs | None = None
    job_name: str = ""
    trial: int | None = None  # its number, where a sweep is trying this stage
    format: int = FORMAT  # 1 for a stage that an earlier release began, which keeps its key and its defaults
    fingerprint: str = ""  # the key by today's rules
    # What the key was made from, so that a change in mid-run can't get into the result.
    data_fingerprints: tuple[str | None, ...] | None = None
    plug_ins: Parcel = field(default_factory=Parcel, repr=False)
    commits: dict[str, str] = field(default_factory=dict)
    earlier_prompts: bytes = field(default=b"", repr=False)  # hashes that the parent's model folder may lack

    def trained_prompts(self) -> "Hashes":
        """The hashes of the prompts that the starting model has been trained on."""
        from raytune_ft.stage.trained_prompts import joined, read_trained_prompts

        return joined(self.earlier_prompts, read_trained_prompts(self.parent.model if self.parent else None))


@dataclass(frozen=True)
class StageContext:
    """A task with the means to carry it out, from a Ray Train worker or from a test."""

    task: StageTask
    simulators: Pool
    scorers: Pool
    device: Literal["cuda", "mps", "cpu"] = "cpu"
    rank: int = 0
    stop_requested: Callable[[], bool] = field(default=lambda: False)
    storage: Storage = field(default_factory=lambda: Folder(Path()))  # the task's folders lie in its working folder
    first_on_node: bool = True  # of the workers that share that folder
    will_run: bool = True  # false under `check`, whose machine need not be the one that trains
    tools: StatefulPool | None = None  # without actors, they run in this process
    on_rows: Callable[[str, int, int | None], None] | None = None  # the driver's progress bar, while it checks
    actor_metrics: Callable[[], dict[str, float]] = dict  # logged with each step

    def stop_if_requested(self) -> None:
        if self.stop_requested():
            raise Interrupted

    def report(self, **progress: Any) -> None:
        """Tells the terminal and `status` what is going on: `phase`, `total_steps`, `fast_path` and so on."""
        if self.rank == 0:
            self.task.folder.update_progress(**progress)


class Stage(Settings):
    """A kind of stage. Its fields are its keys in the job file; it imports heavy libraries inside its methods."""

    kind: str
    parent: str | None = Field(None, alias="from")

    trains: ClassVar[bool] = False  # whether later stages start from its model
    distributed: ClassVar[bool] = False  # whether it gets every worker even if it doesn't

    @property
    def pools(self) -> set[str]:
        """Which of "simulators", "scorers" and "tools" need actors."""
        return set()

    def identity(self, workers: int) -> dict[str, Any]:
        """All that decides its result, with files by their content. The stage's key is made from it."""
        return self.model_dump(mode="json", exclude={"parent", "kind"}, exclude_defaults=True)

    def data_fingerprints(self) -> tuple[str | None, ...] | None:
        return None

    def for_task(self, task: StageTask) -> Self:
        return self

    def check(self, context: StageContext) -> dict[str, Any]:
        """Raises InputError for what would make `run` fail; returns what `check` shows, such as `warnings`.

        It runs in the driver before any stage does, so it has neither weights nor its parent's model.
        """
        return {}

    @abstractmethod
    def run(self, context: StageContext) -> Mapping[str, Any]:
        """Does the work, on every rank. Returns a StageResult or a dict: `model` (a Path), `metrics`, `steps`, …"""

    def run_and_record(self, context: StageContext) -> None:
        task = context.task
        task.folder.path.mkdir(parents=True, exist_ok=True)
        returned = self.for_task(task).run(context)
        if context.rank == 0:
            if self.trains and task.folder.model.is_dir():
                from raytune_ft.stage.trained_prompts import add_trained_prompts

                add_trained_prompts(task.folder.model, task.trained_prompts())
            task.folder.write_result({"name": task.name, "kind": self.kind, "key": task.key, **_as_record(returned)})


def _as_record(returned: Any) -> dict[str, Any]:
    """The work is done and paid for, so nothing that a user's stage returns is lost or fails it."""
    if returned is None:
        return {}
    if not isinstance(returned, Mapping):
        warning = f"`run` should return a dict, not {type(returned).__name__}; its value is recorded as `returned`"
        return {"returned": returned, "warnings": [warning]}
    return {f"own_{key}" if key in _RESERVED_KEYS else key: value for key, value in returned.items()}

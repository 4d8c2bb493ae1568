"""Executors, which run a job's stages: the interface, the in-process one, and what any worker does for a stage."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raytune_ft.config.job import Job
from raytune_ft.core.errors import InputError, Interrupted, RunError
from raytune_ft.core.files import NO_ROOM
from raytune_ft.core.plugins import Parcel
from raytune_ft.core.pools import InProcessPool
from raytune_ft.core.signals import StopSignals
from raytune_ft.models import identity
from raytune_ft.pipeline.inputs import Inputs
from raytune_ft.pipeline.status import SweepStatus
from raytune_ft.pipeline.store import RunStore
from raytune_ft.pipeline.working_directory import WorkingDirectory
from raytune_ft.speed.crowding import yielding_when_crowded
from raytune_ft.stage.base import Stage, StageContext, StageTask
from raytune_ft.stage.failures import explain
from raytune_ft.stage.records import StageResult
from raytune_ft.storage.base import TakenOver


class Watcher:
    """Progress callbacks. These do nothing."""

    def quiet(self, log: Path) -> AbstractContextManager[None]:
        """Is entered around all the work, to send what libraries print to the log."""
        return nullcontext()

    def note(self, message: str) -> None: ...

    def warn(self, message: str) -> None: ...

    def running(self, task: StageTask, stopping: bool) -> None:
        """Called several times a second."""

    def finished(self, task: StageTask) -> None: ...

    def counting(self, name: str, phase: str, done: int, total: int | None) -> None:
        """Called every few hundred rows, while data is prepared or answered."""

    def counted(self) -> None: ...

    def searching(self, sweep: SweepStatus, stopping: bool) -> None:
        """Called every few seconds, and at the search's end."""

    def searched(self) -> None: ...


@dataclass
class Executor(ABC):
    """Runs the stages of one run or sweep. Nothing heavy happens before `start`, so a run that is done ends at once."""

    job: Job
    store: RunStore
    watcher: Watcher = field(default_factory=Watcher)
    signals: StopSignals = field(default_factory=StopSignals)
    has_started: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self.store.storage.on_outage(self.watcher.warn, self._stop_if_signalled)

    @abstractmethod
    def start(self, tasks: Mapping[str, StageTask], runs_at_once: int = 1, variants: Sequence[Job] = ()) -> None:
        """Checks the stages that will run, and gets what they need. `variants` are the jobs that a sweep will try."""

    @abstractmethod
    def _run(self, stage: Stage, task: StageTask) -> None: ...

    def close(self) -> None:  # noqa: B027
        """Gives back what `start` took."""

    def run(self, stage: Stage, task: StageTask) -> StageResult:
        """A stage that is done is not run again. A signal ends one at a checkpoint, with Interrupted."""
        if task.folder.result() is None:
            try:
                with self.signals.deferred():
                    self._run(stage, task)
            finally:
                self.watcher.finished(task)
        result = task.folder.result()
        assert result is not None
        return result

    def should_stop(self, task: StageTask) -> bool:
        self.watcher.running(task, stopping := self.signals.received is not None)
        return stopping

    def _stop_if_signalled(self) -> None:
        if self.signals.received is not None:
            raise Interrupted(self.signals.received)

    def check(self, tasks: Mapping[str, StageTask], device: str | None = None) -> None:
        from raytune_ft.pipeline.checks import check_stages

        resources = self.job.resources.model_copy(update={"device": device or self.job.resources.device})
        # What an earlier release finished stays done, whatever today's checks would say of it.
        tasks = {name: task for name, task in tasks.items() if task.format != 1 or task.folder.result() is None}
        job = self.job.model_copy(update={"resources": resources})
        for name, report in check_stages(job, tasks, self.watcher).items():
            for fate in ("dropped", "truncated"):
                for reason, count in report.get(fate, {}).items():
                    self.watcher.warn(f"{name}: {count:,} row(s) {fate}: {reason}")
            for warning in report.get("warnings", ()):
                self.watcher.warn(f"{name}: {warning}")


class InProcessExecutor(Executor):
    """Runs stages, rewards and environments in the caller's thread, without Ray. Exceptions pass unchanged."""

    def start(self, tasks: Mapping[str, StageTask], runs_at_once: int = 1, variants: Sequence[Job] = ()) -> None:
        if any(task.workers > 1 for task in tasks.values()):
            where = self.job.where(("resources", "workers"))
            raise InputError(f"{where}: an in-process run has one worker; override with resources.workers=1")
        self.watcher.note("Checking the data")
        self.check(tasks, self._device())
        self.watcher.note(f"Training on {self._device().upper()}, in this process")
        self.has_started = True

    def working_directory(self, stage: Stage, task: StageTask) -> WorkingDirectory:
        return WorkingDirectory(self.store, task, Inputs())

    def _run(self, stage: Stage, task: StageTask) -> None:
        from huggingface_hub import constants

        from raytune_ft.envs.service import Simulators
        from raytune_ft.rewards.service import Scorers

        with (
            recording_failure(self.store, task),
            # A worker's process would take these with it.
            _replaced(identity, "known_bases", dict(identity.known_bases)),
            _replaced(Parcel, "unpacked", None),
            _replaced(constants, "HF_HUB_DISABLE_TELEMETRY", True),  # the caller may have imported it before we set it
        ):
            task.folder.start_attempt()
            self.store.send_progress(task.folder)
            place = self.working_directory(stage, task)
            context = StageContext(
                place.task,
                InProcessPool(Simulators),
                InProcessPool(Scorers),
                device=self._device(),
                stop_requested=lambda: self.should_stop(place.task),
                storage=place.storage,
            )
            try:
                run_stage(place, stage.model_dump(mode="json", by_alias=True), context)
            finally:
                self.store.fetch_outcome(task.folder)

    def _device(self) -> Any:
        from raytune_ft.models.devices import Device

        resources, best = self.job.resources, Device.best().kind
        by_gpus = best if resources.gpus is None else "cuda" if resources.gpus else "cpu"
        if (device := by_gpus if resources.device == "auto" else resources.device) not in ("cpu", best):
            raise InputError(f"resources asks for {device}, which this machine doesn't have")
        return device


def run_stage(
    place: WorkingDirectory, settings: dict[str, Any], context: StageContext, barrier: Callable[[], None] = lambda: None
) -> None:
    """One rank's part in a stage: it fetches the inputs, runs the stage and sends the results."""
    folder = place.task.folder
    found_unsealed = folder.unsealed_checkpoints()  # they may lack nothing but the manifest
    with place.synced(context.rank, context.first_on_node, barrier), yielding_when_crowded():
        stage = place.stage(settings)
        if place.task.gpu_memory_gb:
            from raytune_ft.models.devices import Device

            Device(context.device).cap_memory(place.task.gpu_memory_gb)
        try:
            stage.run_and_record(context)
        except Exception:
            for half_written in folder.unsealed_checkpoints() - found_unsealed if context.rank == 0 else ():
                shutil.rmtree(half_written, ignore_errors=True)  # on a full disk, the records need the room
            raise


@contextmanager
def recording_failure(store: RunStore, task: StageTask) -> Iterator[None]:
    """Notes in the stage's progress that it failed or was interrupted."""

    def record(**progress: str) -> None:
        with suppress(OSError, RunError):  # a full disk or a lost storage must not hide why it ended
            task.folder.update_progress(**progress)
            store.send_progress(task.folder)

    try:
        yield
    except TakenOver:
        raise
    except Exception as error:
        record(state="failed", error=explain(error))
        if getattr(error, "errno", None) in NO_ROOM:
            raise RunError(f"stage {task.name} failed: {explain(error)}") from error
        raise
    except BaseException:
        record(state="interrupted")
        raise


@contextmanager
def _replaced(holder: object, name: str, value: object) -> Iterator[None]:
    before = getattr(holder, name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        setattr(holder, name, before)

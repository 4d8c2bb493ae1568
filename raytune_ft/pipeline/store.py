"""A run's folder: which stages it holds, and who is writing to it."""

import fcntl
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from raytune_ft.core.errors import InputError
from raytune_ft.core.files import read_json, write_json, write_whole
from raytune_ft.models.origin import read_origin
from raytune_ft.models.settings import ModelSpec
from raytune_ft.pipeline.job import Job
from raytune_ft.stages.base import StageTask
from raytune_ft.stages.folder import FORMAT, StageFolder, check_format


@dataclass(frozen=True)
class RunStore:
    path: Path

    @classmethod
    def for_job(cls, job: Job, out: Path | str | None = None) -> "RunStore":
        return cls(Path(out or Path("runs") / job.name).expanduser().absolute())

    @classmethod
    def open(cls, folder: Path | str) -> "RunStore":
        store = cls(Path(folder).expanduser().absolute())
        if not store._record_file.is_file():
            raise InputError(f"{folder} is not a run's folder: it has no {store._record_file.name}")
        return store

    @property
    def log(self) -> Path:
        return self.path / "run.log"

    @property
    def job_file(self) -> Path:
        return self.path / "job.yaml"

    @property
    def scores(self) -> Path:
        return self.path / "scores"

    @property
    def _record_file(self) -> Path:
        return self.path / "run.json"

    def stage_folder(self, name: str, key: str) -> StageFolder:
        """Found by key alone, so that renaming a stage doesn't train it again."""
        known = sorted((self.path / "stages").glob(f"*-{key}"))
        return StageFolder(known[0] if known else self.path / "stages" / f"{name}-{key}")

    def record(self) -> dict[str, Any]:
        """The job that was last run here: its name, and each stage's kind, key and parent."""
        record = read_json(self._record_file) or {"stages": {}}
        check_format(record, self._record_file)
        return record

    def record_job(self, job: Job, tasks: Mapping[str, StageTask]) -> None:
        self.record()  # never write over a newer format
        stages = {
            name: {"kind": stage.kind, "key": tasks[name].key, "from": stage.parent, "trains": stage.trains}
            for name, stage in job.stages.items()
        }
        write_whole(self.job_file, job.to_yaml())
        write_json(self._record_file, {"format": FORMAT, "name": job.name, "stages": stages})

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Held by the driver. The kernel releases it however the driver ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("a")
        except OSError as error:
            raise InputError(f"can't write results to {self.path}: {error.strerror}; choose another --out") from None
        with lock:
            for patience in range(5, -1, -1):  # `status` takes the lock for an instant to see whether it is free
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if not patience:
                        raise InputError(f"another run is using {self.path}; wait, or choose another --out") from None
                    time.sleep(0.05)
            yield

    def is_in_use(self) -> bool:
        try:
            with (self.path / ".lock").open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def last_trained_model(self) -> Path:
        for name, stage in reversed(self.record()["stages"].items()):
            if stage["trains"] and (result := self.stage_folder(name, stage["key"]).result()):
                return Path(result["model"])
        raise InputError(f"no training stage of {self.path} is done yet")


def find_model(name: str) -> ModelSpec:
    """A command's MODEL: a hub name, a model or adapter folder, or a run's folder (its last trained stage)."""
    if (Path(name).expanduser() / "run.json").is_file():
        name = str(RunStore.open(name).last_trained_model())
    try:
        spec = ModelSpec.model_validate(name)
    except ValidationError as error:
        raise InputError(f"model '{name}': {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None
    if spec.folder is None or not (spec.folder / "adapter_config.json").exists():
        return spec
    # An adapter answers as it was trained only on a base that is loaded the same way. Trust is never read from a file.
    trained_on = read_origin(spec.folder).get("source", {})
    return spec.model_copy(update={key: trained_on[key] for key in ("quantize", "dtype") if key in trained_on})

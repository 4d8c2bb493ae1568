"""A run's folder: its records, the stages that it holds, and which of its files the driver syncs."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from raytune_ft.config.job import Job
from raytune_ft.core.errors import InputError
from raytune_ft.core.files import write_atomically, write_json
from raytune_ft.pipeline.sweep.ledger import Ledger
from raytune_ft.stage import run_record, syncing
from raytune_ft.stage.base import StageTask
from raytune_ft.stage.folder import FORMAT, StageFolder
from raytune_ft.stage.origin import TRAINED_PROMPTS
from raytune_ft.stage.run_record import RECORD
from raytune_ft.storage.lease import LEASES
from raytune_ft.storage.mirror import open_storage
from raytune_ft.storage.remote import as_bad_input, below


class RunStore:
    def __init__(self, place: Path | str, user: str = "driver") -> None:
        self.place, self.storage = place, open_storage(place, user)
        self.path = self.storage.path

    @classmethod
    def for_job(cls, job: Job, out: Path | str | None = None) -> "RunStore":
        store = cls(out or below(os.environ.get("RAYTUNE_FT_STORAGE") or "runs", job.name))
        if job.model_run == store.path.resolve():  # its model would be another one each time that it is run
            raise InputError(
                f"{job.where(('model',))}: the job would be run in {job.model_run}, which its `model` names. "
                "Give it another `name`, or another folder with --out"
            )
        return store

    @classmethod
    def open(cls, place: Path | str) -> "RunStore":
        """For reading. Of a run at a URI it fetches the records and logs; weights are empty files until pulled."""
        store = cls(place, "reader")
        with as_bad_input():
            if not store.storage.is_file(store._record_file):  # before a whole bucket is taken for a run
                raise InputError(f"{store.shown(store.path)} is not a run's folder: it has no {RECORD}")
            store.storage.pull(store.path, lambda name: _is_small(name) or name.parts[0] == LEASES, _is_named)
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
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def actors(self) -> Path:
        return self.path / "actors.json"

    @property
    def _record_file(self) -> Path:
        return self.path / RECORD

    def shown(self, path: Path | str) -> str:
        return self.storage.shown(path)

    def stage_folder(self, name: str, key: str) -> StageFolder:
        return run_record.stage_folder(self.path, name, key)

    def record(self) -> dict[str, Any]:
        return run_record.read_record(self.path)

    def record_job(self, job: Job, tasks: Mapping[str, StageTask]) -> None:
        earlier = self.record()  # never write over a newer format
        stages = {
            name: {"kind": stage.kind, "key": tasks[name].key, "from": stage.parent, "trains": stage.trains}
            for name, stage in job.stages.items()
        }
        commits = {name: commit for task in tasks.values() for name, commit in task.commits.items()}
        record = {"format": FORMAT, "name": job.name, "stages": stages, "commits": commits}
        if self.has_format_1_work():
            taken_on = {task.key: task.fingerprint for task in tasks.values() if task.format == 1}
            record["format_1_keys"] = earlier.get("format_1_keys", {}) | taken_on
        write_atomically(self.job_file, job.to_yaml())
        write_json(self._record_file, record)

    def has_format_1_work(self) -> bool:
        return "format_1_keys" in (record := self.record()) or record.get("format") == 1

    def commits_in_use(self) -> dict[str, str]:
        """What the hub's branches stood for when the run began. Once it is done, they are looked up afresh."""
        record, ledger = self.record(), Ledger.current(self.path)
        folders = (self.stage_folder(name, stage["key"]) for name, stage in record["stages"].items())
        is_done = all((folder.path / "result.json").exists() for folder in folders)
        return {} if is_done and (ledger is None or ledger.confirmation) else record.get("commits", {})

    def trained_model(self, stage: str | None = None) -> Path:
        return run_record.trained_model(self.path, stage, self.shown)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The driver's lock. While it is held, the driver's own files are pushed."""
        with ExitStack() as stack:
            with as_bad_input():
                stack.enter_context(self.storage.locked())
                self.storage.pull(self.path, _is_small, _is_named)
            with syncing.sending(self.send_records, self.send_records):
                yield

    def is_in_use(self) -> bool:
        return self.storage.is_in_use()

    def send_records(self) -> None:
        self.storage.push(self.path, _is_the_drivers)

    def send_progress(self, folder: StageFolder) -> None:
        self.storage.push(folder.path, lambda name: str(name) == "progress.json")

    def fetch_progress(self, folder: StageFolder) -> None:
        self.storage.pull(folder.path, lambda name: syncing.is_log(name) and name.name != folder.samples.name)

    def fetch_outcome(self, folder: StageFolder) -> None:
        stage = PurePosixPath(folder.path.relative_to(self.path))
        self.storage.pull(folder.path, lambda name: _is_small(stage / name), lambda name: _is_named(stage / name))


def _is_named(name: PurePosixPath) -> bool:
    """Whether a record can refer to it."""
    return name.parts[0] == "stages" and name.parts[2:3] != ("checkpoints",)


def _is_small(name: PurePosixPath) -> bool:
    is_text = name.suffix in (".json", ".jsonl", ".yaml", ".csv", ".md", ".log", ".html")
    is_vocabulary = name.name in ("tokenizer.json", "vocab.json")
    is_record = (is_text and not is_vocabulary) or name.name == TRAINED_PROMPTS
    return is_record and (_is_named(name) or _is_the_drivers(name))


def _is_the_drivers(name: PurePosixPath) -> bool:
    return len(name.parts) == 1 or name.parts[0] == "sweeps"

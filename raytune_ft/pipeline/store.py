"""A run's folder: which stages it holds, and who is writing to it. For a run at a URI, the folder is a mirror."""

import fcntl
import os
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from pydantic import ValidationError

from raytune_ft.config.job import Job
from raytune_ft.core.errors import InputError, RunError, did_you_mean
from raytune_ft.core.files import read_json, whole_file, write_json, write_whole
from raytune_ft.core.working_dir import working_dir_of
from raytune_ft.models.identity import ADAPTER_CONFIG
from raytune_ft.pipeline.sweep.ledger import Ledger
from raytune_ft.stage import syncing
from raytune_ft.stage.base import StageTask
from raytune_ft.stage.folder import FORMAT, StageFolder, check_format
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.stage.origin import ORIGIN_FILE, read_origin
from raytune_ft.storage.lease import LEASES, Lease, is_leased
from raytune_ft.storage.mirror import Choice, Mirror, Paced
from raytune_ft.storage.remote import Remote, StorageError, below, is_uri, locate

STORAGE_ADVICE = (
    "set --out or RAYTUNE_FT_STORAGE to a folder that every node mounts, or to a URI such as s3://bucket/runs"
)
_RECORD = "run.json"


class TakenOver(RunError):
    """Another driver has the run now, so this one and its workers must not write to it."""


@dataclass(frozen=True)
class RunStore:
    path: Path
    mirror: Mirror | None = field(default=None, compare=False)
    holder: str = field(default_factory=lambda: uuid.uuid4().hex, compare=False, repr=False)  # names this driver

    def __post_init__(self) -> None:
        if self.mirror:
            self.mirror.guard = self.require_held

    def __reduce__(self) -> tuple[Any, ...]:
        return RunStore, (self.path, self.mirror, self.holder)

    @classmethod
    def for_job(cls, job: Job, out: Path | str | None = None) -> "RunStore":
        return cls._at(out or below(os.environ.get("RAYTUNE_FT_STORAGE") or "runs", job.name), "driver")

    @classmethod
    def open(cls, folder: Path | str) -> "RunStore":
        """Of a run at a URI it fetches the records and logs. Weights are empty files until they are asked for."""
        store = cls._at(folder, "reader")
        with _as_bad_input():
            if store.mirror and not store.mirror.remote.entry(_RECORD):  # before a whole bucket is taken for a run
                store._record_file.unlink(missing_ok=True)
            elif store.mirror:
                store.mirror.pull(store.path, lambda name: _is_small(name) or name.parts[0] == LEASES, _is_named)
        if not store._record_file.is_file():
            place = store.mirror.remote if store.mirror else folder
            raise InputError(f"{place} is not a run's folder: it has no {_RECORD}")
        return store

    @classmethod
    def _at(cls, place: Path | str, user: str) -> "RunStore":
        if isinstance(found := locate(place), Remote):
            mirror = Mirror.of(found, user)
            return cls(mirror.path, mirror)
        return cls(found)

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
    def _record_file(self) -> Path:
        return self.path / _RECORD

    def shown(self, path: Path | str) -> str:
        """A path in the run as its user knows it."""
        return str(path).replace(str(self.path), str(self.mirror.remote), 1) if self.mirror else str(path)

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
        write_whole(self.job_file, job.to_yaml())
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
        """Of that stage, or else of the last one that trains. No earlier stage's model stands in for it."""
        stages, run = self.record()["stages"], self.shown(self.path)
        folders = {name: self.stage_folder(name, each["key"]) for name, each in stages.items() if each["trains"]}
        if not folders:
            raise InputError(f"{run} has no training stage")
        if stage is not None and stage not in folders:
            raise InputError(f"--stage: {run} has no training stage '{stage}'; {did_you_mean(stage, folders)}")
        wanted = stage or list(folders)[-1]
        if result := folders[wanted].result():
            return Path(result["model"])
        done = [name for name, folder in folders.items() if folder.result()]
        if not done:
            raise InputError(f"no training stage of {run} is done yet")
        state = "failed" if folders[wanted].progress().get("state") == "failed" else "is not done"
        raise InputError(
            f"stage '{wanted}' of {run} {state}, so it has no model. Run the job to its end, or ask for "
            f"stage '{done[-1]}' with --stage {done[-1]} or as {self.shown(folders[done[-1]].model)}"
        )

    # Who is writing to it.

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Held by the driver, and freed however the driver ends. Meanwhile the driver's own files go to the URI."""
        if self.mirror is None and working_dir_of(self.path.resolve()):
            raise InputError(
                f"the results would go to {self.path}, in the Ray job's temporary folder, and be lost: {STORAGE_ADVICE}"
            )
        with self._locked_here():
            if self.mirror is None:
                yield
            else:
                with self._leased(self.mirror):
                    yield

    def is_in_use(self) -> bool:
        try:
            with (self.path / ".lock").open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return is_leased(self.path)

    def sign(self) -> None:
        """By this, workers know that they see the driver's folder, and that they still work for its driver."""
        if self.mirror is None:
            write_json(self.path / ".driver", self.holder)

    def is_held(self) -> bool:
        if self.mirror:
            return Lease(self.mirror.remote, self.holder).is_held()
        return bool(read_json(self.path / ".driver") == self.holder)

    def require_held(self) -> None:
        if not self.is_held():
            raise TakenOver(f"another run has taken over {self.shown(self.path)}, so this one ends")

    @contextmanager
    def _locked_here(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("a")
        except OSError as error:
            remedy = "set RAYTUNE_FT_CACHE to another folder" if self.mirror else "choose another --out"
            raise InputError(f"can't write results to {self.path}: {error.strerror}; {remedy}") from None
        with lock:
            for patience in range(5, -1, -1):  # `status` takes the lock for an instant to see whether it is free
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if not patience:
                        place = self.shown(self.path)
                        raise InputError(f"another run is using {place}; wait, or choose another --out") from None
                    time.sleep(0.05)
            yield

    @contextmanager
    def _leased(self, mirror: Mirror) -> Iterator[None]:
        with ExitStack() as stack:
            with _as_bad_input():
                stack.enter_context(Lease(mirror.remote, self.holder).held(mirror.mark()))
                mirror.pull(self.path, _is_small, _is_named)
            try:
                with Paced(self.send_records).in_background():
                    yield
            except BaseException:
                with suppress(RunError, OSError):  # it must not hide how the run ended
                    self.send_records()
                raise
            self.send_records()

    # What keeps a mirror and its URI alike. For a plain folder there is little or nothing to do.

    def send_progress(self, folder: StageFolder) -> None:
        self._send(folder.path, lambda name: str(name) == "progress.json")

    def fetch_progress(self, folder: StageFolder) -> None:
        if self.mirror:
            self.mirror.pull(folder.path, lambda name: syncing.is_log(name) and name.name != folder.samples.name)

    def fetch_outcome(self, folder: StageFolder) -> None:
        if self.mirror:
            stage = PurePosixPath(self.mirror.name_of(folder.path))
            self.mirror.pull(folder.path, lambda name: _is_small(stage / name), lambda name: _is_named(stage / name))

    def publish(self, file: Path) -> None:
        """Puts a file that was written into `path` where the run lies."""
        if self.mirror:
            self.mirror.remote.upload(file, self.mirror.name_of(file))

    def send_records(self) -> None:
        self._send(self.path, _is_the_drivers)

    def remove(self, folder: Path) -> None:
        if self.mirror:
            self.mirror.remove(folder)
        shutil.rmtree(folder, ignore_errors=True)

    def holds(self, name: str) -> bool:
        return bool(self.mirror.remote.children(name)) if self.mirror else (self.path / name).exists()

    def sizes(self, name: str) -> dict[str, int]:
        if self.mirror:
            return {inside: entry.size for inside, entry in self.mirror.remote.files(name).items()}
        files = (file for file in (self.path / name).rglob("*") if file.is_file())
        return {file.relative_to(self.path / name).as_posix(): file.stat().st_size for file in files}

    def take_in(self, file: Path, name: str) -> None:
        if self.mirror:
            self.mirror.remote.upload(file, name)
        else:
            with whole_file(self.path / name) as partial:
                shutil.copyfile(file, partial)

    def _send(self, folder: Path, wanted: Choice) -> None:
        if self.mirror:
            self.mirror.push(folder, wanted)


def _is_named(name: PurePosixPath) -> bool:
    """Whether a record can refer to it."""
    return name.parts[0] == "stages" and name.parts[2:3] != ("checkpoints",)


def _is_small(name: PurePosixPath) -> bool:
    is_text = name.suffix in (".json", ".jsonl", ".yaml", ".csv", ".md", ".log", ".html")
    is_vocabulary = name.name in ("tokenizer.json", "vocab.json")
    is_record = (is_text and not is_vocabulary) or name.name == "trained_prompts.npy"
    return is_record and (_is_named(name) or _is_the_drivers(name))


def _is_the_drivers(name: PurePosixPath) -> bool:
    return len(name.parts) == 1 or name.parts[0] == "sweeps"


@contextmanager
def _as_bad_input() -> Iterator[None]:
    """A storage that fails at the very first try is most likely named or set up wrongly."""
    try:
        yield
    except StorageError as error:
        raise InputError(f"{error}\nCheck the URI, and the credentials and endpoint in the environment.") from None


def find_model(name: str, stage: str | None = None) -> ModelSpec:
    """A command's MODEL: a hub name, a model or adapter folder, or a run's folder (`stage`, or its last to train)."""
    place = locate(name) if is_uri(name) else Path(name).expanduser()
    if isinstance(place, Remote):
        name = str(download_model(name, stage))
    elif (place / _RECORD).is_file():
        name = str(RunStore.open(place).trained_model(stage))
    elif stage is not None:
        raise InputError(f"--stage is for a run's folder, and {name} is not one")
    elif is_uri(name):
        name = str(place)
    try:
        spec = ModelSpec.model_validate(name)
    except ValidationError as error:
        raise InputError(f"model '{name}': {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None
    if spec.folder is None or not (spec.folder / "adapter_config.json").exists():
        return spec
    # An adapter answers as it was trained only on a base that is loaded the same way. Trust is never read from a file.
    trained_on = read_origin(spec.folder).get("source", {})
    return spec.model_copy(update={key: trained_on[key] for key in ("quantize", "dtype") if key in trained_on})


def download_model(uri: str, stage: str | None = None) -> Path:
    """The URI of a run, or of a model folder or GGUF file in one or anywhere else."""
    if not isinstance(remote := locate(uri), Remote):
        return remote
    with _as_bad_input():
        if remote.entry(_RECORD):
            store = RunStore.open(uri)
            mirror, model = store.mirror, store.trained_model(stage)
        elif stage is not None:
            raise InputError(f"--stage is for a run's folder, and {remote} is not one")
        else:
            # From the run or else the bucket, so that an adapter's base is within reach.
            around = str(remote).rpartition("/stages/")[0] or "/".join(str(remote).split("/")[:3])
            mirror = Mirror.of(Remote(around + "".join(uri.partition("?")[1:])), "reader")
            model = mirror.path / unquote(str(remote).removeprefix(around).lstrip("/"))
        assert mirror is not None
        if model.suffix.lower() == ".gguf" and mirror.remote.entry(mirror.name_of(model)):
            mirror.pull(model.parent, lambda name: str(name) in (model.name, f"merged/{ORIGIN_FILE}"))
        elif any(mirror.remote.entry(mirror.name_of(model / name)) for name in ("config.json", ADAPTER_CONFIG)):
            syncing.fetch_model(mirror, model, with_references=True)
        else:
            raise InputError(f"{remote} is neither a run, nor a model folder, nor a GGUF file")
    return model

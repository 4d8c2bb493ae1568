"""Finds the local files that a job names, and spells their paths so that they hold in a copy of the tree."""

import ast
import glob
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from raytune_ft.config.document import Document, Keys
from raytune_ft.config.job import Job, override
from raytune_ft.core import plugins
from raytune_ft.core.errors import InputError
from raytune_ft.core.imported import source_files
from raytune_ft.core.masking import VARIABLE_PREFIX
from raytune_ft.core.secrets import leaves, references
from raytune_ft.core.settings import nested_values
from raytune_ft.data.sources import Source
from raytune_ft.launch.variables import STAND_IN
from raytune_ft.models.identity import ADAPTER_CONFIG, adapter_base
from raytune_ft.pipeline.inputs import Input
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.stage.origin import ORIGIN_FILE, read_origin
from raytune_ft.tools.settings import ToolSpec

Files = dict[Path, Path | bytes]  # where each belongs, and the file to read or its content
_PROGRAMS = ("llama_cpp", "converter")  # installed on the nodes
_MAY_BE_ON_THE_HUB = ("model", "teacher", "path", "tokenizer", "data", "validation")
_CREDENTIAL_FILE = re.compile(
    r".*\.(env|pem|key|p12|pfx)|id_(rsa|ecdsa|ed25519)|kubeconfig|(stored_)?tokens?"
    r"|(.*[-_.])?(credentials?|secrets?|service[-_]account)([-_][\w-]*)?(\.(json|ya?ml|toml|ini|txt))?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class JobFiles:
    job: Job  # as checked here, with a stand-in for what only the cluster has
    document: Document  # to be read from the copy of its folder
    named: dict[str, Files] = field(default_factory=dict)  # by the job's words for them


def find_files(document: Document, shared: Sequence[PurePosixPath] = ()) -> JobFiles:
    """Checks the job too. What lies in a `shared` folder is left where it is, and need not be on this machine."""
    folder, checked = document.folder.resolve(), _with_stand_ins(document, shared)
    job = checked.parse(Job)
    if job.model_run:  # only that run's model is sent
        for key in ("path", "quantize", "dtype"):
            document = override(document, ("model", key), getattr(job.model, key), document.where(("model",)))
        checked = _with_stand_ins(document, shared)
    named: dict[str, Files] = {}
    for keys, text in _texts(checked.values):
        if _is_in(Path(text), shared) or (found := _locate(text, folder)) is None:
            continue
        path, thing = found
        if (reader := _job_that_reads(checked, keys, f"{path}{thing}")) is None:
            continue
        place = Path(os.path.normpath(path if path.exists() else folder / Path(text).expanduser()))
        if _is_in(place, shared):
            spelled = str(place)
        else:
            spelled = os.path.join(".", os.path.relpath(place, folder))  # noqa: PTH118 (a Path would drop the dot)
            files = _python_files(path) if thing else _files_at(path, reader, shared)
            named.setdefault(text.removesuffix(thing), {}).update(files)
        if Path(spelled + thing) != Path(text):
            document = document.with_value(keys, spelled + thing, document.where(keys))
    return JobFiles(job, document, named)


def all_files(path: Path) -> Files:
    """A file, or all that a folder holds but for caches and what is hidden."""
    if path.is_file():
        return {path: path}
    found = (file for file in path.rglob("*") if file.is_file())
    return {
        file: file
        for file in found
        if not any(part.startswith(".") or part == "__pycache__" for part in file.relative_to(path).parts)
    }


def included_files(path: Path) -> tuple[Files, list[Path]]:
    """Also returns the files of a folder that stay here, since they hold secrets. A file that is named is sent."""
    files = all_files(path)
    kept_back = [] if path.is_file() else sorted(filter(_holds_secrets, files))
    return {place: source for place, source in files.items() if place not in kept_back}, kept_back


def swept_jobs(document: Document, shared: Sequence[PurePosixPath] = ()) -> list[Job]:
    """The job with each value that its sweep lists: they can name other models, data and secrets."""
    checked, jobs = _with_stand_ins(document, shared), []
    for keys in dict.fromkeys(keys[:5] for keys, _ in _texts(checked.values) if _is_swept(keys)):
        with suppress(InputError):  # the sweep's own check reports it
            jobs.append(override(checked, tuple(keys[2].split(".")), checked.get(keys), "").parse(Job))
    return jobs


def _holds_secrets(file: Path) -> bool:
    """By its name, or as a job file or a model's origin does that spells one out."""
    if file.suffix in (".yaml", ".yml") or file.name == ORIGIN_FILE:
        with suppress(InputError):
            if spells_out_secrets(Document.read(file)):
                return True
    return bool(_CREDENTIAL_FILE.fullmatch(file.name))


def spells_out_secrets(document: Document) -> bool:
    """Whether its file does: a reference that stands in the values and not in the file was made from a literal."""
    text = document.file.read_bytes()
    return any(
        name.startswith(VARIABLE_PREFIX) and name.encode() not in text for _, name in references(document.values)
    )


def _texts(values: Any) -> Iterator[tuple[Keys, str]]:
    for keys, leaf in leaves(values):
        if isinstance(leaf, str) and (keys[0] != "sweep" or _is_swept(keys)) and keys[-1] not in _PROGRAMS:
            yield keys, leaf


def _is_swept(keys: Keys) -> bool:
    """Whether they lead into a listed value: sweep, space, the setting's path, choice or grid, the value's place."""
    return keys[:2] == ("sweep", "space") and len(keys) >= 5


def _is_in(path: Path, folders: Sequence[PurePosixPath]) -> bool:
    return any(PurePosixPath(os.path.normpath(path)).is_relative_to(folder) for folder in folders)


def _with_stand_ins(document: Document, shared: Sequence[PurePosixPath]) -> Document:
    for keys, text in _texts(document.values):
        setting = (*keys[2].split("."), *keys[5:]) if _is_swept(keys) else keys
        name = [key for key in setting if not key.isdecimal()][-1:]
        if _is_in(Path(text), shared) and set(name) & set(_MAY_BE_ON_THE_HUB):
            document = document.with_value(keys, STAND_IN, document.where(keys))
    return document


def _locate(text: str, folder: Path) -> tuple[Path, str] | None:
    """The absolute path or pattern that a text could stand for, and a plug-in's `:thing`."""
    with suppress(OSError, ValueError, RuntimeError, ImportError):  # most texts are no paths
        if (path := folder / Path(text).expanduser()).exists():
            return path.resolve(), ""
        if plugins.is_plugin(text) and text.rpartition(":")[2].isidentifier():
            file, _, thing = plugins.resolve(text, folder).rpartition(":")
            return (Path(file), f":{thing}") if file.endswith(".py") else None
        if glob.has_magic(text):
            return Path(glob.escape(str(folder))) / Path(text).expanduser(), ""
    return None


def _job_that_reads(document: Document, keys: Keys, absolute: str) -> Job | None:
    """A text names a file if another spelling of that file gives the same job. So no list of such keys is kept."""

    def job_of(document: Document) -> Job:
        if _is_swept(keys):
            document = override(document, tuple(keys[2].split(".")), document.get(keys[:5]), document.where(keys))
        return document.parse(Job)

    job = job_of(document)
    with suppress(InputError):
        respelled = job_of(document.with_value(keys, f"/.{absolute}", ""))
        if respelled.model_dump(exclude={"sweep"}) == job.model_dump(exclude={"sweep"}):
            return job
    return None


def _files_at(path: Path, job: Job, shared: Sequence[PurePosixPath]) -> Files:
    if sources := [one for one in nested_values(job) if isinstance(one, Source) and one.path == str(path)]:
        return {Path(os.path.normpath(file)): file for source in sources for file in source.files()}
    read = {file for one in nested_values(job) if isinstance(one, ToolSpec) for file in one.files()}
    if read := {file for file in read if file.is_relative_to(path)}:
        return {file: file for file in sorted(read) if file == path or not _holds_secrets(file)}
    return _with_base(path, shared)


def _with_base(folder: Path, shared: Sequence[PurePosixPath]) -> Files:
    """One file, or a model's files with those of an adapter's base."""
    files: Files = dict(Input(str(folder)).to_send())
    if not (folder / ADAPTER_CONFIG).is_file():
        return files
    base = adapter_base(ModelSpec(path=str(folder)))
    if base is None or base.folder is None or _is_in(base.folder, shared):
        return files
    origin, nearby = read_origin(folder), os.path.relpath(base.folder, folder)
    if origin.get("base_nearby") != nearby:  # the adapter names its base by a path that the cluster lacks
        files[folder / ORIGIN_FILE] = json.dumps(origin | {"base_nearby": nearby}).encode()
    return files | _with_base(base.folder, shared)


def _python_files(plug_in: Path) -> Files:
    """All that its key is made from, and the rest of the packages among that."""
    files: Files = {}
    for name, source in source_files(plug_in, with_packages=True).items():
        file = plug_in.parent / name
        try:
            ast.parse(source)
        except (SyntaxError, ValueError) as error:
            raise InputError(f"{file} is not valid Python: {error}") from None
        if not name.startswith("raytune_ft/"):  # it travels anyway
            files[file] = file
    return files

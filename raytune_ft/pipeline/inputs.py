"""Inputs: the files on the driver's disk that a stage reads, and how a worker on another node gets them.

What Ray unpacked on every node, or what a node sees anyway, is read there. The rest is copied into the run, once.
"""

import glob
import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raytune_ft.core import plugins
from raytune_ft.core.digests import digest_of, file_digest
from raytune_ft.core.files import cache_folder, on_this_node, read_json, working_dir_of, write_json
from raytune_ft.core.settings import nested_values
from raytune_ft.core.stage_paths import stage_in
from raytune_ft.data.sources import Source, data_files
from raytune_ft.models.identity import adapter_base, model_files
from raytune_ft.pipeline.store import RunStore
from raytune_ft.stage.base import Stage, StageTask
from raytune_ft.stage.folder import INPUTS
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.stage.origin import ORIGIN_FILE, TRAINED_PROMPTS, read_origin

Stats = list[tuple[str, int, int]]  # each file's name, size and time


class NotOnThisNode(Exception):
    def __init__(self, paths: list[str]) -> None:
        super().__init__(f"this node doesn't have {', '.join(paths)} as the driver has it")
        self.paths = paths


@dataclass(frozen=True)
class Input:
    path: str  # a file, a folder or, for data, a glob
    is_data: bool = False

    def files(self) -> list[Path]:
        path = Path(self.path)
        if self.is_data:
            return data_files(self.path)
        if path.is_file():
            return [path]
        return [
            *model_files(path),
            *path.glob(TRAINED_PROMPTS),
            *sorted(path.glob("additional_chat_templates/*.jinja")),
        ]

    def to_send(self) -> dict[Path, Path]:
        """Each of its files, and the file to read for it. `submit`'s archive takes a model's files from here too."""
        files = {file: file for file in self.files()}
        file = Path(self.path, ORIGIN_FILE)
        # An older origin can spell out a plug-in's secret, which `read_origin` leaves out.
        if file in files and not self.is_data and (origin := read_origin(file.parent)) != read_json(file):
            files[file] = cache_folder() / "origins" / f"{digest_of(origin)}.json"
            write_json(files[file], origin)
        return files

    def stats(self) -> Stats:
        try:
            return [(str(file), file.stat().st_size, int(file.stat().st_mtime)) for file in self.files()]
        except OSError:
            return []


@dataclass(frozen=True)
class Copy:
    folder: str  # below the run's
    inside: str  # what follows the folder in the input's new path

    def below(self, run: Path) -> str:
        folder = str(run / self.folder)
        return str(Path(glob.escape(folder) if self.inside == "**" else folder, self.inside))


@dataclass(frozen=True)
class Inputs:
    """Made by the driver and sent to the workers. Empty where all run on one machine."""

    copies: dict[str, Copy] = field(default_factory=dict)
    in_place: dict[Input, Stats] = field(default_factory=dict)
    bases: dict[str, str] = field(default_factory=dict)  # of the adapters among them
    plug_ins: plugins.Parcel = field(default_factory=plugins.Parcel)

    @classmethod
    def gather(cls, stage: Stage, task: StageTask, store: RunStore, lacking: Collection[str] = ()) -> "Inputs":
        """`lacking` holds the paths that some node has been found not to see."""
        values = list(nested_values([stage, task.source]))
        models = [value for value in values if isinstance(value, ModelSpec)]
        bases = {one.path: base.path for one in models if one.folder and (base := adapter_base(one)) and base.folder}
        weights = {*(one.path for one in models if one.folder), *bases.values()}
        found = {Input(path) for path in weights}
        tokenizers = (name for one in models for name in (one.tokenizer, one.template_model))
        found |= {Input(name) for name in tokenizers if name and Path(name).is_absolute()}
        sources = (one for one in values if isinstance(one, Source))
        found |= {Input(one.path, is_data=True) for one in sources if not (one.on_hub or stage_in(one.path))}
        inputs = cls(bases=bases, plug_ins=task.plug_ins.for_other_nodes())
        has_copies = bool(store.storage.children(store.path / INPUTS))
        for one in found:
            is_temporary = working_dir_of(Path(one.path)) is not None
            if is_temporary and one.path not in weights:
                continue
            # An adapter needs its base for good, and so a model from the job's temporary folder is kept.
            needed = is_temporary or one.path in lacking
            if (needed or has_copies) and (copy := _copy_of(one, store, make=needed)):
                inputs.copies[one.path] = copy
            else:
                inputs.in_place[one] = one.stats()
        return inputs

    def require_here(self) -> None:
        if lacking := [one.path for one, stats in self.in_place.items() if one.stats() != stats]:
            raise NotOnThisNode(sorted(lacking))

    def moved(self, value: Any, run: Path) -> Any:
        """Settings with the paths of this node, on which the run's folder is `run`."""
        if isinstance(value, dict):
            return {key: self.moved(item, run) for key, item in value.items()}
        if isinstance(value, list):
            return [self.moved(item, run) for item in value]
        if not isinstance(value, str) or value.rpartition(":")[0] in self.plug_ins.files:
            return value  # a plug-in keeps its name, which goes on to actors on yet other nodes
        return self.copies[value].below(run) if value in self.copies else on_this_node(value)


def _copy_of(one: Input, store: RunStore, *, make: bool) -> Copy | None:
    """Folders keep their names, from which a data set's splits and an export's name are read."""
    path, files = Path(one.path), one.to_send()
    top = path if path.is_dir() else Path(os.path.commonpath([file.parent for file in files]))
    names = {file.relative_to(top).as_posix(): source for file, source in files.items()}
    key = digest_of({name: file_digest(top / name) for name in names})[:16]
    folder = f"{INPUTS}/{key}/{top.name.lstrip('.') or 'files'}"
    sizes = store.storage.sizes(store.path / folder)
    missing = {name: file for name, file in names.items() if sizes.get(name) != file.stat().st_size}
    if missing and not make:
        return None
    for name, file in missing.items():
        store.storage.put(file, store.path / folder / name)
    return Copy(folder, "" if path.is_dir() else path.name if path.is_file() else "**")

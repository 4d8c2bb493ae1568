"""A worker's working directory: the run's folder as its node has it, synced around the stage."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from raytune_ft.config.kinds import parse_stage
from raytune_ft.core import commits
from raytune_ft.models import identity
from raytune_ft.pipeline.inputs import Inputs
from raytune_ft.pipeline.store import RunStore
from raytune_ft.stage import syncing
from raytune_ft.stage.base import Stage, StageTask
from raytune_ft.stage.folder import StageFolder
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.stage.origin import read_origin


class WorkingDirectory:
    """`store` and `task` are as the driver sees them; `self.task` has the paths of this node."""

    def __init__(self, store: RunStore, task: StageTask, inputs: Inputs) -> None:
        self._store, self._inputs = store, inputs
        self.storage = store.storage.for_worker()
        self._root = self.storage.path
        source = self._moved(task.source)
        self.task = replace(
            task,
            folder=StageFolder(self._here(task.folder.path)),
            parent=task.parent and StageFolder(self._here(task.parent.path)),
            uses={name: StageFolder(self._here(folder.path)) for name, folder in task.uses.items()},
            continues=task.continues and StageFolder(self._here(task.continues.path)),
            scores=task.scores and self._here(task.scores),
            source=source,
            start=source if task.start == task.source else source.at(self._here(Path(task.start.path))),
        )

    @contextmanager
    def synced(
        self, rank: int = 0, first_on_node: bool = True, barrier: Callable[[], None] = lambda: None
    ) -> Iterator[None]:
        """One worker on each node pulls what the stage reads, and rank 0 pushes what it writes."""
        with ExitStack() as stack:
            if first_on_node:
                self._fetch()
                # The model stays on this node for the next stage, unless it is one of a sweep's many.
                folder = self.task.folder
                stack.callback(self.storage.evict, folder.checkpoints if self.task.rungs is None else folder.path)
            if self.task.workers > 1:
                barrier()
            if rank == 0:
                stack.enter_context(syncing.sending(self._send_logs, self._send))
            yield

    def stage(self, settings: dict[str, Any]) -> Stage:
        """Also tells this process where plug-ins and adapters' bases lie on its node."""
        (self._inputs.plug_ins if self._inputs.plug_ins.files else self.task.plug_ins).unpack()
        commits.known.update(self.task.commits)
        identity.known_bases.update(self._inputs.moved([*map(list, self._inputs.bases.items())], self._root))
        source, start = self.task.source, self.task.start
        beneath = (identity.adapter_base(source) or source) if source.folder else source
        used = [source.at(folder.model) for folder in self.task.uses.values() if folder.model.is_dir()]
        for model in (start, *used):
            if beneath.folder and model != source and _lies_on_the_jobs_model(model):
                identity.known_bases[model.path] = beneath.path  # it names a path that held where it was trained
        return parse_stage(self._inputs.moved(settings, self._root))

    def _fetch(self) -> None:
        task, storage = self.task, self.storage
        storage.evict(task.folder.checkpoints)
        for folder in filter(None, (task.folder, task.parent, task.continues, *task.uses.values())):
            syncing.fetch_stage(storage, folder.path)
        for folder in task.uses.values():
            syncing.fetch_model(storage, folder.model)
        if task.start != task.source:
            syncing.fetch_model(storage, Path(task.start.path))
        for path in filter(None, (task.scores, *(self._root / copy.folder for copy in self._inputs.copies.values()))):
            storage.pull(path)

    def _send_logs(self) -> None:
        self.storage.push(self.task.folder.path, syncing.is_log)

    def _send(self) -> None:
        if self.task.scores:
            self.storage.push(self.task.scores)
        syncing.send_stage(self.storage, self.task.folder.path)

    def _here(self, path: Path) -> Path:
        return self._root / path.relative_to(self._store.path)

    def _moved(self, model: ModelSpec) -> ModelSpec:
        return model.model_copy(
            update=self._inputs.moved(model.model_dump(include={"path", "tokenizer", "chat_template"}), self._root)
        )


def _lies_on_the_jobs_model(model: ModelSpec) -> bool:
    """Whether it is an adapter whose base no stage made."""
    base = (identity.adapter_config(model) or {}).get("base_model_name_or_path")
    is_the_source = base == read_origin(Path(model.path)).get("source", {}).get("path")
    return base is not None and (is_the_source or Path(base).parts[-3:-2] != ("stages",))

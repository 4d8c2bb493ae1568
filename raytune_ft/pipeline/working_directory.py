"""Where a worker does a stage: in the run's folder or, for a run at a URI, in its node's mirror of it."""

import logging
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from raytune_ft.config.kinds import parse_stage
from raytune_ft.core import commits
from raytune_ft.core.errors import RunError
from raytune_ft.models import identity
from raytune_ft.pipeline.inputs import Inputs
from raytune_ft.pipeline.store import RunStore
from raytune_ft.stage import syncing
from raytune_ft.stage.base import Stage, StageTask
from raytune_ft.stage.folder import StageFolder
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.stage.origin import read_origin
from raytune_ft.storage.mirror import Mirror

logger = logging.getLogger(__name__)


class WorkingDirectory:
    """`store` and `task` are as the driver sees them; `self.task` has the paths of this node."""

    def __init__(self, store: RunStore, task: StageTask, inputs: Inputs) -> None:
        self._store, self._inputs = store, inputs
        # By host, since several nodes may have their cache in one shared home.
        user = f"worker-{socket.gethostname()}"
        self.mirror = store.mirror and Mirror.of(store.mirror.remote, user, guard=store.require_held)
        self._root = self.mirror.path if self.mirror else store.path
        source = self._moved(task.source)
        self.task = replace(
            task,
            folder=StageFolder(self._here(task.folder.path)),
            parent=task.parent and StageFolder(self._here(task.parent.path)),
            continues=task.continues and StageFolder(self._here(task.continues.path)),
            scores=task.scores and self._here(task.scores),
            source=source,
            start=source if task.start == task.source else source.at(self._here(Path(task.start.path))),
        )

    def fetch(self) -> None:
        """All that the stage reads from the run. One worker on each node does it, before any of them goes on."""
        if (mirror := self.mirror) is None:
            return
        task = self.task
        shutil.rmtree(task.folder.checkpoints, ignore_errors=True)
        for folder in filter(None, (task.folder, task.parent, task.continues)):
            syncing.fetch_stage(mirror, folder.path)
        if task.start != task.source:
            syncing.fetch_model(mirror, Path(task.start.path))
        for path in filter(None, (task.scores, *(self._root / copy.folder for copy in self._inputs.copies.values()))):
            mirror.pull(path)

    def stage(self, settings: dict[str, Any]) -> Stage:
        """Also tells this process where plug-ins and adapters' bases lie on its node."""
        (self._inputs.plug_ins if self._inputs.plug_ins.files else self.task.plug_ins).unpack()
        commits.known.update(self.task.commits)
        identity.known_bases.update(self._inputs.moved([*map(list, self._inputs.bases.items())], self._root))
        source, start = self.task.source, self.task.start
        beneath = (identity.adapter_base(source) or source) if source.folder else source
        if beneath.folder and start != source and _lies_on_the_jobs_model(start):
            identity.known_bases[start.path] = beneath.path  # it names a path that held where and when it was trained
        return parse_stage(self._inputs.moved(settings, self._root))

    def send_logs(self) -> None:
        if self.mirror:
            self.mirror.push(self.task.folder.path, syncing.is_log)

    @contextmanager
    def sent_afterwards(self) -> Iterator[None]:
        """For rank 0. What a failed stage leaves is sent too, where that can be done."""
        try:
            yield
        except BaseException:
            try:
                self._send()
            except (RunError, OSError) as error:
                logger.warning("%s", error)
            raise
        self._send()

    def tidy(self) -> None:
        """The model stays on this node for the next stage, unless it is one of a sweep's many."""
        if self.mirror:
            folder = self.task.folder
            shutil.rmtree(folder.checkpoints if self.task.rungs is None else folder.path, ignore_errors=True)

    def as_stored(self, text: str) -> str:
        """A message with the run's own address in place of this node's mirror."""
        return text.replace(str(self._root), self._store.shown(self._store.path))

    def _send(self) -> None:
        if self.mirror:
            if self.task.scores:
                self.mirror.push(self.task.scores)
            syncing.send_stage(self.mirror, self.task.folder.path)

    def _here(self, path: Path) -> Path:
        return self._root / path.relative_to(self._store.path)

    def _moved(self, model: ModelSpec) -> ModelSpec:
        return model.model_copy(update=self._inputs.moved(model.model_dump(include={"path", "tokenizer"}), self._root))


def _lies_on_the_jobs_model(model: ModelSpec) -> bool:
    """Whether it is an adapter whose base no stage made."""
    base = (identity.adapter_config(model) or {}).get("base_model_name_or_path")
    is_the_source = base == read_origin(Path(model.path)).get("source", {}).get("path")
    return base is not None and (is_the_source or Path(base).parts[-3:-2] != ("stages",))

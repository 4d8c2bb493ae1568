"""What runs inside each Ray Train worker."""

import logging
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray.train
from ray.util.placement_group import PlacementGroup

from raytune_ft.core.errors import InputError, Interrupted
from raytune_ft.core.files import read_json, write_json, write_whole
from raytune_ft.launch.actors import Pools
from raytune_ft.launch.placement import Placement
from raytune_ft.speed.imports import import_training_libraries
from raytune_ft.stages.base import StageContext, StageTask
from raytune_ft.stages.failures import explain, is_lost_peer
from raytune_ft.stages.kinds import parse_stage
from raytune_ft.stages.training.stage import TrainingStage

_GROUP_FILE = "placement-group"


def release_workers(stage_folder: Path) -> None:
    """Frees what a stage's workers had reserved. Ray Train does so itself, unless its controller was killed."""
    for file in stage_folder.glob(f".attempt-*/{_GROUP_FILE}"):
        group = ray.PlacementGroupID.from_hex(file.read_text())
        ray.util.remove_placement_group(PlacementGroup(group))


@dataclass(frozen=True)
class Attempt:
    """One try at a stage. Its folder carries messages between the driver and the workers, and is then removed."""

    settings: dict[str, Any]  # not the stage itself, since a user's own class can't be unpickled elsewhere
    task: StageTask
    placement: Placement
    pools: Pools
    folder: Path

    def request_stop(self) -> None:
        (self.folder / "stop").touch()

    def failure(self) -> dict[str, Any] | None:
        """The first error that a worker raised itself. None where workers were only killed, or lost each other."""
        notes = [read_json(file) for file in self.folder.glob("failure-*.json")]
        return min(notes, key=lambda note: note["time"], default=None)

    def work(self) -> None:
        logging.basicConfig(format="%(asctime)s %(name)s: %(message)s")
        logging.getLogger("raytune_ft").setLevel(logging.INFO)
        rank = ray.train.get_context().get_world_rank()
        if rank == 0 and (group := ray.util.get_current_placement_group()):
            write_whole(self.folder / _GROUP_FILE, group.id.hex())
        context = StageContext(
            self.task,
            self.pools.simulators,
            self.pools.scorers,
            device=self.placement.device,
            rank=rank,
            stop_requested=(self.folder / "stop").exists,
        )
        try:
            stage = parse_stage(self.settings)
            if isinstance(stage, TrainingStage):
                import_training_libraries()
            stage.run_and_record(context)
        except Interrupted:
            return
        except Exception as error:
            if not is_lost_peer(error):
                note = {"message": explain(error), "bad_input": isinstance(error, InputError), "time": time.time()}
                write_json(self.folder / f"failure-{rank}.json", note | {"traceback": traceback.format_exc()})
            raise

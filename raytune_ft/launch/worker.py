"""What runs inside each Ray Train worker."""

import logging
import os
import shutil
import time
import traceback
from dataclasses import dataclass
from typing import Any

import ray.train
from ray.train.collective import barrier
from ray.util.placement_group import PlacementGroup

from raytune_ft.core.errors import InputError, Interrupted
from raytune_ft.core.threads import Paced
from raytune_ft.launch import nodes
from raytune_ft.launch.actors import Pools
from raytune_ft.launch.control_channel import ControlChannel
from raytune_ft.launch.placement import Placement
from raytune_ft.pipeline.inputs import Inputs, NotOnThisNode
from raytune_ft.pipeline.store import RunStore
from raytune_ft.pipeline.working_directory import WorkingDirectory
from raytune_ft.speed.imports import import_training_libraries
from raytune_ft.stage.base import StageContext, StageTask
from raytune_ft.stage.failures import explain, is_lost_peer
from raytune_ft.training.stage import TrainingStage

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunResources:
    """What the stages of one run or sweep are carried out with."""

    store: RunStore
    placement: Placement
    pools: Pools
    on_cluster: bool

    def channel(self, key: str) -> ControlChannel:
        return ControlChannel(f"{self.store.storage.holder}/{key}")

    def release_workers(self, key: str) -> None:
        """Frees what a stage's workers had reserved. Ray Train does so itself, unless its controller was killed."""
        for group in self.channel(key).all("group"):
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group)))


@dataclass(frozen=True)
class Attempt:
    """One try at a stage. It lasts while its channel holds an order: to go on, or to stop."""

    settings: dict[str, Any]  # not the stage itself, since a user's own class can't be unpickled elsewhere
    task: StageTask
    inputs: Inputs
    run_resources: RunResources
    channel: ControlChannel

    def order(self, what: str) -> None:
        self.channel.put("order", what)

    def has_begun(self) -> bool:
        return self.channel.get("group") is not None

    def failures(self) -> list[dict[str, Any]]:
        """The errors that workers raised themselves, in order. None where they were killed, or lost each other."""
        return sorted(self.channel.all("failure"), key=lambda note: note["time"])

    def work(self) -> None:
        logging.basicConfig(format="%(asctime)s %(name)s: %(message)s")
        logging.getLogger("raytune_ft").setLevel(logging.INFO)
        rank = ray.train.get_context().get_world_rank()
        if rank == 0 and (group := ray.util.get_current_placement_group()):
            self.channel.put("group", group.id.hex())
        place = WorkingDirectory(self.run_resources.store, self.task, self.inputs)
        found_unsealed = place.task.folder.unsealed_checkpoints()  # they may lack nothing but the manifest
        try:
            self._work_at(place, rank)
        except Interrupted:
            if self.task.workers > 1:  # others may not have seen the order yet, and would wait for this one
                raise RuntimeError("stopped on request") from None
        except Exception as error:
            for half_written in place.task.folder.unsealed_checkpoints() - found_unsealed if rank == 0 else ():
                shutil.rmtree(half_written, ignore_errors=True)  # on a full disk, the records need the room
            if not is_lost_peer(error):
                note = {
                    "message": place.storage.shown(explain(error)),
                    "bad_input": isinstance(error, InputError),
                    "lacking": error.paths if isinstance(error, NotOnThisNode) else [],
                    "time": time.time(),
                    "traceback": traceback.format_exc(),
                }
                self.channel.below(str(rank)).put("failure", note)
            raise

    def _work_at(self, place: WorkingDirectory, rank: int) -> None:
        store, pools = self.run_resources.store, self.run_resources.pools
        first_on_node = self._is_first_on_node(place, rank)
        context = StageContext(
            place.task,
            pools.simulators,
            pools.scorers,
            device=self.run_resources.placement.device,
            rank=rank,
            stop_requested=lambda: self.channel.get("order") != "go",
            storage=place.storage,
            first_on_node=first_on_node,
        )
        context.stop_if_requested()
        nodes.require_visible(store)
        self.inputs.require_here()
        with Paced(self._end_if_orphaned).in_background(), place.synced(rank, first_on_node, barrier):
            stage = place.stage(self.settings)
            if isinstance(stage, TrainingStage):
                import_training_libraries()
            if self.task.gpu_memory_gb:
                from raytune_ft.models.devices import Device

                Device(context.device).cap_memory(self.task.gpu_memory_gb)
            stage.run_and_record(context)

    def _is_first_on_node(self, place: WorkingDirectory, rank: int) -> bool:
        """Ray's local rank goes by address, and containers with disks of their own can have the same one."""
        if self.task.workers == 1:
            return True
        mark = place.storage.folder_id()
        self.channel.below(str(rank)).put("folder", [mark, rank])
        barrier()
        return not any(theirs == mark and other < rank for theirs, other in self.channel.all("folder"))

    def _end_if_orphaned(self) -> None:
        """Ray ends a dead driver's workers, but not those of one that is frozen or cut off."""
        if self.channel.get("order") is None or not self.run_resources.store.storage.is_held():
            logger.error("the driver of stage %s is gone or has been replaced", self.task.name)
            os._exit(1)

"""What runs inside each Ray Train worker, and its control channel to the driver."""

import json
import logging
import os
import time
import traceback
from dataclasses import asdict, dataclass
from typing import Any

import ray.train
from ray.train.collective import barrier
from ray.util.placement_group import PlacementGroup

from raytune_ft.core.errors import InputError, Interrupted
from raytune_ft.core.threads import Paced
from raytune_ft.launch import nodes, ray_compat
from raytune_ft.launch.actors import Pools
from raytune_ft.launch.placement import Placement
from raytune_ft.pipeline.executor import run_stage
from raytune_ft.pipeline.inputs import Inputs, NotOnThisNode
from raytune_ft.pipeline.store import RunStore
from raytune_ft.pipeline.working_directory import WorkingDirectory
from raytune_ft.speed.imports import import_training_libraries
from raytune_ft.stage.base import StageContext, StageTask
from raytune_ft.stage.failures import explain, is_lost_peer

logger = logging.getLogger(__name__)
_NAMESPACE = "raytune-ft"


@dataclass(frozen=True)
class ControlChannel:
    """Values that the driver and the workers share. Ray's head keeps them, so they need no disk and no process."""

    prefix: str

    def below(self, name: str) -> "ControlChannel":
        return ControlChannel(f"{self.prefix}/{name}")

    def put(self, name: str, value: Any) -> None:
        ray_compat.kv_put(f"{self.prefix}/{name}", json.dumps(value), namespace=_NAMESPACE)

    def get(self, name: str) -> Any:
        return json.loads(ray_compat.kv_get(f"{self.prefix}/{name}", namespace=_NAMESPACE) or "null")

    def all(self, name: str) -> list[Any]:
        """The values of this name, here and in the channels below."""
        keys = (key.decode() for key in ray_compat.kv_list(f"{self.prefix}/", namespace=_NAMESPACE))
        values = (self.get(key.removeprefix(f"{self.prefix}/")) for key in keys if key.endswith(f"/{name}"))
        return [value for value in values if value is not None]

    def clear(self) -> None:
        ray_compat.kv_delete(f"{self.prefix}/", del_by_prefix=True, namespace=_NAMESPACE)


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
        """Removes a stage's placement group. Ray Train does so itself, unless its controller was killed."""
        for group in self.channel(key).all("group"):
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group)))


@dataclass(frozen=True, order=True)
class Failure:
    """An exception that a worker raised itself."""

    time: float
    message: str
    traceback: str
    bad_input: bool
    lacking: list[str]  # the paths that its node doesn't see


@dataclass(frozen=True)
class Attempt:
    """One `fit()` of a stage. It lasts while its channel holds a command: "run" or "stop"."""

    settings: dict[str, Any]  # not the stage itself, since a user's own class can't be unpickled elsewhere
    uses_trl: bool
    task: StageTask
    inputs: Inputs
    resources: RunResources
    channel: ControlChannel

    def has_begun(self) -> bool:
        return self.channel.get("group") is not None

    def failures(self) -> list[Failure]:
        """The earliest first. None where the workers were killed, or lost each other."""
        return sorted(Failure(**failure) for failure in self.channel.all("failure"))

    def work(self) -> None:
        logging.basicConfig(format="%(asctime)s %(name)s: %(message)s")
        logging.getLogger("raytune_ft").setLevel(logging.INFO)
        rank = ray.train.get_context().get_world_rank()
        if rank == 0 and (group := ray.util.get_current_placement_group()):
            self.channel.put("group", group.id.hex())
        place = WorkingDirectory(self.resources.store, self.task, self.inputs)
        try:
            self._work_at(place, rank)
        except Interrupted:
            if self.task.workers > 1:  # others may not have seen the command yet, and would wait for this one
                raise RuntimeError("stopped on request") from None
        except Exception as error:
            if not is_lost_peer(error):
                message = place.storage.shown(explain(error))
                lacking = error.paths if isinstance(error, NotOnThisNode) else []
                failure = Failure(time.time(), message, traceback.format_exc(), isinstance(error, InputError), lacking)
                self.channel.below(str(rank)).put("failure", asdict(failure))
            raise

    def _work_at(self, place: WorkingDirectory, rank: int) -> None:
        context = StageContext(
            place.task,
            self.resources.pools.simulators,
            self.resources.pools.scorers,
            device=self.resources.placement.device,
            rank=rank,
            stop_requested=lambda: self.channel.get("command") != "run",
            storage=place.storage,
            first_on_node=self._is_first_on_node(place, rank),
        )
        context.stop_if_requested()
        nodes.require_visible(self.resources.store)
        self.inputs.require_here()
        with Paced(self._end_if_orphaned).in_background():
            if self.uses_trl:
                import_training_libraries()
            run_stage(place, self.settings, context, barrier)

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
        if self.channel.get("command") is None or not self.resources.store.storage.is_held():
            logger.error("the driver of stage %s is gone or has been replaced", self.task.name)
            os._exit(1)

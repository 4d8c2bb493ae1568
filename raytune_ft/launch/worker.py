"""What runs inside each Ray Train worker."""

import logging
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray.train

from raytune_ft.core.errors import InputError, Interrupted
from raytune_ft.core.files import read_json, write_json
from raytune_ft.launch.actors import Pools
from raytune_ft.launch.placement import Placement
from raytune_ft.stages.base import StageContext, StageTask
from raytune_ft.stages.failures import explain, is_lost_peer
from raytune_ft.stages.kinds import parse_stage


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
        context = StageContext(
            self.task,
            self.pools.simulators,
            self.pools.scorers,
            device=self.placement.device,
            rank=rank,
            stop_requested=(self.folder / "stop").exists,
        )
        try:
            parse_stage(self.settings).run_and_record(context)
        except Interrupted:
            return
        except Exception as error:
            if not is_lost_peer(error):
                note = {"message": explain(error), "bad_input": isinstance(error, InputError), "time": time.time()}
                write_json(self.folder / f"failure-{rank}.json", note | {"traceback": traceback.format_exc()})
            raise

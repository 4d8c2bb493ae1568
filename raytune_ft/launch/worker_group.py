"""One Ray Train run, whose workers take stage after stage: Ray Train ends them when `fit()` returns."""

import itertools
import os
import tempfile
import threading
import uuid
from dataclasses import dataclass

from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from raytune_ft.launch import ray_compat
from raytune_ft.launch.control_channel import ControlChannel
from raytune_ft.launch.worker import Attempt, RunResources, Worker, release_workers


@dataclass(frozen=True)
class ProcessGroup:
    """What is fixed once workers have started. The Trainer would read the `ddp_` settings too late."""

    workers: int
    backend: str | None = None
    timeout: int | None = None
    shards: bool = False

    @classmethod
    def of(cls, attempt: Attempt) -> "ProcessGroup":
        train = attempt.settings.get("train")  # a user's own stage may have none, or mean something else by it
        if attempt.task.workers == 1 or not isinstance(train, dict):
            return cls(attempt.task.workers)
        return cls(attempt.task.workers, train.get("ddp_backend"), train.get("ddp_timeout"), bool(train.get("fsdp")))


class WorkerGroup:
    """Its workers start at once, in the background."""

    def __init__(self, resources: RunResources, owner: str, process_group: ProcessGroup) -> None:
        self.process_group = process_group
        self.error: BaseException | None = None
        self._resources, self._name = resources, f"{owner}-{uuid.uuid4().hex[:8]}"
        self._channel = resources.channel(owner).below(self._name)
        self._numbers = itertools.count()
        self._channel.put("command", "run")
        self._thread = threading.Thread(target=self._fit, daemon=True)  # on the main thread, fit() takes over SIGINT
        self._thread.start()

    def submit(self, attempt: Attempt) -> ControlChannel:
        channel = self._channel.below(str(next(self._numbers)))
        channel.put("attempt", attempt)
        return channel

    def is_alive(self, after: float = 0) -> bool:
        self._thread.join(after)
        return self._thread.is_alive()

    def has_started(self) -> bool:
        return self._channel.get("group") is not None

    def close(self, *, wait: bool) -> None:
        """Idle workers return, and Ray Train frees their resources. Workers that aren't waited for exit at once."""
        if wait:
            self._channel.put("command", "end")
            self._thread.join()
        release_workers(self._channel)

    def _fit(self) -> None:
        try:
            with tempfile.TemporaryDirectory(prefix="rft-train-") as scratch:  # for the controller, on this node
                ray_compat.fit_without_idle_helpers(self._trainer(scratch))
        except BaseException as error:
            self.error = error

    def _trainer(self, scratch: str) -> DataParallelTrainer:
        placement, group = self._resources.placement, self.process_group
        threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, int(placement.cpus)))
        options = {
            "scaling_config": ScalingConfig(
                num_workers=group.workers,
                use_gpu=bool(placement.gpus),
                resources_per_worker={"CPU": placement.cpus} | ({"GPU": placement.gpus} if placement.gpus else {}),
            ),
            "run_config": RunConfig(
                name=self._name,
                storage_path=scratch,
                failure_config=FailureConfig(max_failures=0),
                worker_runtime_env={"env_vars": {**placement.env_vars, "OMP_NUM_THREADS": threads}},
            ),
        }
        loop = Worker(self._resources, self._channel).serve
        if group.workers == 1:  # no process group is needed, and Ray's controller then starts without importing torch
            return DataParallelTrainer(loop, **options)
        from ray.train.torch import TorchTrainer

        from raytune_ft.launch.rendezvous import torch_config

        config = torch_config(group.backend, group.timeout, shards_on_gpus=group.shards and bool(placement.gpus))
        return TorchTrainer(loop, torch_config=config, **options)

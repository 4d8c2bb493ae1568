"""What FSDP needs around the Trainer: the model is sharded before anything runs it, so it never has to fit one GPU."""

from typing import Any

import torch

from raytune_ft.models.devices import Device
from raytune_ft.models.loading import is_quantized
from raytune_ft.stage.base import StageTask
from raytune_ft.training.stage import TrainingStage


def loading_place(stage: TrainingStage, task: StageTask, device: Device) -> torch.device:
    """Quantising needs the GPU, and so does a reference pass that TRL makes before the sharding."""
    waits = stage.train.get("fsdp") and not stage.train.get("precompute_ref_log_probs") and not is_quantized(task.start)
    return torch.device("cpu") if waits and device.kind == "cuda" else device.place


def shard(trainer: Any) -> None:
    """As `Trainer.evaluate` does when it comes before training."""
    if trainer.is_fsdp_enabled:
        from torch.distributed.fsdp import register_fsdp_forward_method

        trainer.accelerator.prepare(trainer.model)
        register_fsdp_forward_method(trainer.model, "generate")


def reshard(model: Any) -> None:
    """A pass without gradients leaves the last layers gathered, where a checkpoint and the optimizer expect shards."""
    for module in model.modules():
        if hasattr(module, "reshard"):
            module.reshard()

"""Keeps the reference model in the checkpoints where `sync_ref_model` moves it. TRL leaves it out."""

from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from raytune_ft.core.errors import InputError

_FILE = "reference_model.pt"


class SyncedReference(TrainerCallback):
    """It must come before the callback that seals a checkpoint."""

    def __init__(self, trainer: Any, checkpoint: Path | None) -> None:
        self._model, self._checkpoint = trainer.ref_model, checkpoint
        self._is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._checkpoint is None or state.global_step < args.ref_model_sync_steps:
            return
        if self._is_sharded or not (self._checkpoint / _FILE).is_file():
            raise InputError(
                f"it can't resume from step {state.global_step}: train.sync_ref_model has moved the reference model, "
                "which a checkpoint of FSDP, DeepSpeed or an earlier release doesn't hold. To train from the first "
                f"step, delete {Path(*self._checkpoint.parts[-4:-1])} in the run's folder"
            )
        self._model.load_state_dict(torch.load(self._checkpoint / _FILE, map_location="cpu", weights_only=True))

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.should_save and not self._is_sharded and state.global_step >= args.ref_model_sync_steps:
            torch.save(self._model.state_dict(), Path(args.output_dir, f"checkpoint-{state.global_step}", _FILE))

"""The Transformers Trainer, with a loss that is a pure function of each row."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

Batch = dict[str, Tensor]
Terms = dict[str, Tensor]  # [rows] each: `loss` is trained on, the others are logged, with NaN where a row has none


class LossTrainer(Trainer):
    # Micro-batches are equal in size, so the Trainer's mean of their means is the mean over the step's rows.
    loss_is_scaled_for_ga = False

    def __init__(self, terms: Callable[[Any, Batch], Terms], *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._terms = terms
        self._unlogged: list[Terms] = []

    def compute_loss(self, model: Any, inputs: Batch, *_: Any, **__: Any) -> Tensor:
        terms = self._terms(model, inputs)
        loss = terms.pop("loss")
        self._unlogged.append({name: values.detach() for name, values in terms.items()})
        return loss.mean()

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        for name in self._unlogged[0] if self._unlogged else ():
            values = self.accelerator.gather(torch.cat([terms[name] for terms in self._unlogged]))
            if not values.isnan().all():
                logs[name] = values.nanmean().item()
        self._unlogged.clear()
        super().log(logs, start_time)

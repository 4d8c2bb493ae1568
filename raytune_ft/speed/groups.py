"""What GRPO's groups allow: micro-batches that keep them together, and no backward pass for those that can't teach."""

from typing import Any

import torch
from torch import Tensor
from trl import GRPOTrainer

from raytune_ft.speed.fused import LabelledForward

_ROW = "raytune_ft_row"


def _is_sum_over_rows(trainer: Any) -> bool:
    """Whether each row's part in the loss is TRL's policy and KL terms alone, whichever rows are beside it."""
    return (
        type(trainer)._compute_loss is GRPOTrainer._compute_loss
        and trainer.loss_type != "bnpo"
        and trainer.top_entropy_quantile >= 1
        and not trainer._entropy_bonus_enabled
        and not trainer.aux_loss_enabled
    )


def keep_groups_together(trainer: Any) -> None:
    """TRL shuffles rows before it cuts micro-batches. This sorts them back, within each optimizer step."""
    generated, accumulated = trainer.args.steps_per_generation, trainer.args.gradient_accumulation_steps
    together = min(generated, accumulated)
    if together == 1 or max(generated, accumulated) % together or not _is_sum_over_rows(trainer):
        return
    generate, prepare = trainer._generate_and_score_completions, trainer._prepare_inputs
    fresh: list[dict[str, Tensor]] = []

    def generate_numbered(inputs: Any) -> dict[str, Any]:
        batch = generate(inputs)
        if not trainer.model.training or "pixel_values" in batch or not all(map(torch.is_tensor, batch.values())):
            return batch
        fresh[:] = [batch]
        return batch | {_ROW: torch.arange(len(batch["advantages"]))}

    def prepare_regrouped(inputs: Any) -> dict[str, Any]:
        prepared = prepare(inputs)
        if not fresh:
            return prepared
        batch = fresh.pop()
        rows = torch.stack([part[_ROW] for part in trainer._buffered_inputs])
        rows = rows.view(generated // together, -1).sort().values.view_as(rows)
        trainer._buffered_inputs = [{key: x[part] if x.ndim else x for key, x in batch.items()} for part in rows]
        return trainer._buffered_inputs[trainer._step % generated]

    trainer._generate_and_score_completions, trainer._prepare_inputs = generate_numbered, prepare_regrouped


def skip_idle_rows(trainer: Any, forward: LabelledForward) -> None:
    """Without a KL term, a row whose advantage is 0 has no gradient. It is still scored, for the logged metrics."""
    if not _is_sum_over_rows(trainer):
        return
    compute_loss = trainer._compute_loss

    def compute_loss_of_live_rows(model: Any, inputs: dict[str, Any]) -> Tensor:
        idle = (inputs["advantages"] == 0).reshape(len(inputs["advantages"]), -1).all(1)
        forward.idle_rows = idle if trainer.beta == 0 and idle.any() else None
        try:
            return compute_loss(model, inputs)
        finally:
            forward.idle_rows = None

    trainer._compute_loss = compute_loss_of_live_rows

"""Supervised fine-tuning: plain text, prompts with completions, chats, and an environment's demonstrations."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from raytune_ft.algorithms.tool_use import ToolUse
from raytune_ft.evaluation.metrics import RowMetrics
from raytune_ft.training.stage import TrainerParts, Validator, ValidatorParts

if TYPE_CHECKING:
    from raytune_ft.data.prepare import Kind
    from raytune_ft.training.schedule import Schedule


class SftStage(ToolUse):
    data_kind: ClassVar[Kind] = "sft"
    config_name = "SFTConfig"
    takes_env_rows = True

    def trl_settings(self, values: dict[str, Any], schedule: Schedule) -> dict[str, Any]:
        already_masked = {"assistant_only_loss": False, "completion_only_loss": None, "shuffle_dataset": False}
        return values | already_masked | {"max_length": None, "dataset_kwargs": {"skip_prepare_dataset": True}}

    def trainer(self, parts: TrainerParts) -> Any:
        from trl import SFTTrainer

        return SFTTrainer(
            parts.model, parts.arguments, train_dataset=parts.scheduled_rows(), processing_class=parts.tokenizer
        )

    def validator(self, parts: ValidatorParts) -> Validator:
        from raytune_ft.evaluation.likelihood import token_losses

        def loss_per_token(model: Any) -> list[RowMetrics]:
            return [{"loss": loss} for loss in token_losses(model, parts.rows, parts.micro_tokens, parts.on_batch)]

        return loss_per_token

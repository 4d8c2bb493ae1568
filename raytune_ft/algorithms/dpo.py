"""Direct preference optimisation, against the model that the stage starts from."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from raytune_ft.algorithms.base import Algorithm
from raytune_ft.evaluation.metrics import RowMetrics, of_rows
from raytune_ft.training.stage import TrainerParts, Validator, ValidatorParts

if TYPE_CHECKING:
    from raytune_ft.training.schedule import Schedule

_TRL_BETA = 0.1


class DpoStage(Algorithm):
    data_kind = "preference"
    config_name = "DPOConfig"
    lora_learning_rate = 5e-5

    @property
    def has_reference(self) -> bool:
        return not self.train.get("precompute_ref_log_probs")

    def trl_settings(self, values: dict[str, Any], schedule: Schedule) -> dict[str, Any]:
        return values | {"max_length": None}

    def trainer(self, parts: TrainerParts) -> Any:
        from trl import DPOTrainer

        from raytune_ft.training.prepared_trainer import PreparedTrainer

        class PreparedDpoTrainer(PreparedTrainer, DPOTrainer): ...

        return PreparedDpoTrainer(
            parts.model, args=parts.arguments, train_dataset=parts.scheduled_rows(), processing_class=parts.tokenizer
        )

    @property
    def validation_metrics(self) -> tuple[str, ...]:
        return ("loss", "accuracy")

    def metric_fingerprint(self, metric: str, seed: int) -> Any:
        return [super().metric_fingerprint(metric, seed), metric == "loss" and self.train.get("beta", _TRL_BETA)]

    def validator(self, parts: ValidatorParts) -> Validator:
        """The paper's sigmoid loss, whichever `loss_type` is trained on, so that the types can be compared."""
        from raytune_ft.evaluation.pairs import dpo_terms, held_out_logprobs

        pairs, beta = parts.rows.to_list(), self.train.get("beta", _TRL_BETA)
        reference, _ = held_out_logprobs(parts.starting_model(), pairs, parts.micro_tokens, parts.on_batch)

        def terms(model: Any) -> list[RowMetrics]:
            sums, _ = held_out_logprobs(model, pairs, parts.micro_tokens, parts.on_batch)
            return of_rows(dpo_terms(sums, reference, beta))

        return terms

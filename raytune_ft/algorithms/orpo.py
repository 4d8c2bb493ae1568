"""Odds ratio preference optimisation: preference tuning without a reference model."""

from typing import Any

from pydantic import NonNegativeFloat

from raytune_ft.algorithms.base import Algorithm
from raytune_ft.evaluation.metrics import RowMetrics, of_rows
from raytune_ft.training.stage import TrainerParts, Validator, ValidatorParts


class OrpoStage(Algorithm):
    lambda_or: NonNegativeFloat = 1.0

    data_kind = "preference"

    def trainer(self, parts: TrainerParts) -> Any:
        from raytune_ft.evaluation.pairs import answer_logprobs, orpo_terms, pair_batch
        from raytune_ft.training.loss_trainer import Batch, LossTrainer, Terms

        def terms(model: Any, batch: Batch) -> Terms:
            return orpo_terms(*answer_logprobs(model, batch), self.lambda_or)

        return LossTrainer(
            terms, parts.model, parts.arguments, pair_batch, parts.scheduled_rows(), processing_class=parts.tokenizer
        )

    @property
    def validation_metrics(self) -> tuple[str, ...]:
        return ("loss", "nll_loss", "odds_loss", "accuracy")

    def metric_fingerprint(self, metric: str, seed: int) -> Any:
        return [super().metric_fingerprint(metric, seed), metric == "loss" and self.lambda_or]

    def validator(self, parts: ValidatorParts) -> Validator:
        from raytune_ft.evaluation.pairs import held_out_logprobs, orpo_terms

        pairs = parts.rows.to_list()

        def terms(model: Any) -> list[RowMetrics]:
            sums, counts = held_out_logprobs(model, pairs, parts.micro_tokens, parts.on_batch)
            return of_rows(orpo_terms(sums, counts, self.lambda_or))

        return terms

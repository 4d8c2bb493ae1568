"""Kahneman-Tversky optimisation: answers with a thumb up or down, against the model that the stage starts from."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from raytune_ft.algorithms.base import Algorithm
from raytune_ft.evaluation.metrics import RowMetrics
from raytune_ft.training.stage import TrainerParts, Validator, ValidatorParts

if TYPE_CHECKING:
    from datasets import Dataset

    from raytune_ft.training.schedule import Schedule

_TRL_BETA = 0.1
_MOST_LOPSIDED = 1.5  # the weighted count of one label over the other's


class KtoStage(Algorithm):
    data_kind = "feedback"
    config_name = "KTOConfig"
    lora_learning_rate = 5e-5

    @property
    def has_reference(self) -> bool:
        return not self.train.get("precompute_ref_log_probs")

    def batch_problem(self, workers: int) -> str | None:
        if self.train.rows_per_step(workers) < 2 and self.train.get("loss_type", "kto") == "kto":
            return "should be at least 2, since KTO's reference point pairs each prompt with another row's answer"
        return super().batch_problem(workers)

    def row_warnings(self, rows: Dataset) -> list[str]:
        up = sum(rows["label"])
        down = len(rows) - up
        if not (up and down):
            return [f"every row is a thumb {'up, which suits `kind: sft`' if up else 'down: none shows what to do'}"]
        ratio = up * self.train.get("desirable_weight", 1) / (down * self.train.get("undesirable_weight", 1) or 1e-9)
        if 1 / _MOST_LOPSIDED <= ratio <= _MOST_LOPSIDED:
            return []
        return [
            f"the feedback is lopsided, with {up:,} up and {down:,} down, so one side outweighs the other. "
            f"Under `train:`, write `desirable_weight: {round(max(1, down / up), 2):g}` and "
            f"`undesirable_weight: {round(max(1, up / down), 2):g}`"
        ]

    def trl_settings(self, values: dict[str, Any], schedule: Schedule) -> dict[str, Any]:
        return values | {"max_length": schedule.longest}  # it cuts only a prompt with another row's answer

    def trainer(self, parts: TrainerParts) -> Any:
        from raytune_ft.training.kto_trainer import PreparedKtoTrainer

        return PreparedKtoTrainer(parts)

    @property
    def validation_metrics(self) -> tuple[str, ...]:
        return ("loss", "accuracy")

    def metric_fingerprint(self, metric: str, seed: int) -> Any:
        return [super().metric_fingerprint(metric, seed), metric == "loss" and self.train.get("beta", _TRL_BETA)]

    def validator(self, parts: ValidatorParts) -> Validator:
        from raytune_ft.data.examples import IGNORED
        from raytune_ft.evaluation.likelihood import summed_logprobs

        rows, beta = parts.rows.to_list(), self.train.get("beta", _TRL_BETA)
        labelled = [
            (row["prompt_ids"] + row["completion_ids"], [IGNORED] * len(row["prompt_ids"]) + row["completion_ids"])
            for row in rows
        ]
        reference = summed_logprobs(parts.starting_model(), labelled, parts.micro_tokens, parts.on_batch)

        def terms(model: Any) -> list[RowMetrics]:
            sums = summed_logprobs(model, labelled, parts.micro_tokens, parts.on_batch)
            both = zip(rows, sums, reference, strict=True)
            return [held_out_terms(beta * (now - before), row["label"]) for row, (now, _), (before, _) in both]

        return terms


def held_out_terms(reward: float, label: bool) -> RowMetrics:
    """Ethayarajh et al. 2024, arXiv 2402.01306. Unweighted and with a reference point of 0, to be a row's own."""
    gain = reward if label else -reward
    return {
        "loss": ((1 - math.tanh(gain / 2)) / 2, 1),  # 1 - sigmoid(gain), which can't overflow so
        "accuracy": (0.5 if gain == 0 else float(gain > 0), 1),
        "reward_up" if label else "reward_down": (reward, 1),
    }

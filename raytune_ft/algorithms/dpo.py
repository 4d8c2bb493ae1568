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

        class PreparedDpoTrainer(DPOTrainer):
            def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
                """The pairs were rendered and cut once, exactly as `check` shows them."""
                return dataset

            def _precompute_ref_logps(self, dataset: Any, *arguments: Any) -> Any:
                """TRL has rank 0 write a file for all. Other nodes lack it, so each rank writes a temporary one."""
                if self.accelerator.num_processes == 1:
                    return super()._precompute_ref_logps(dataset, *arguments)
                accelerator: Any = self.accelerator
                self.accelerator: Any = _AsMainProcess(accelerator)
                try:
                    return super()._precompute_ref_logps(dataset.flatten_indices(keep_in_memory=True), *arguments)
                finally:
                    self.accelerator = accelerator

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


class _AsMainProcess:
    """An Accelerator on which every rank is the main process."""

    is_main_process = True

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

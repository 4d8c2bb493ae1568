"""TRL's KTOTrainer, with one reference point for a whole step.

TRL estimates it in each micro-batch. The update would then depend on how a step is cut, and none could have one row.
"""

from typing import Any

import torch
from datasets import concatenate_datasets
from trl import KTOTrainer

from raytune_ft.training.prepared_trainer import PreparedTrainer
from raytune_ft.training.stage import TrainerParts


class PreparedKtoTrainer(PreparedTrainer, KTOTrainer):
    def __init__(self, parts: TrainerParts) -> None:
        self._parts, self._step_kl = parts, torch.zeros(())
        parts.arguments.per_device_train_batch_size = parts.schedule.batch_size  # for TRL's check that it is above 1
        super().__init__(
            parts.model, args=parts.arguments, train_dataset=parts.scheduled_rows(), processing_class=parts.tokenizer
        )
        self.precompute_ref_logps = True  # by `get_batch_samples`, if not before

    def _prepare_dataset(self, dataset: Any, _: Any, arguments: Any, *__: Any) -> Any:
        """For the reference point, each prompt also gets the answer of the row before it in its step."""
        schedule = self._parts.schedule
        arguments.per_device_train_batch_size = schedule.micro_rows
        if not self.calculate_KL:
            return dataset
        neighbours = torch.from_numpy(schedule.rows).view(-1, schedule.batch_size).roll(1, dims=1).flatten().numpy()
        answers = self._parts.prepared.train.select_columns("completion_ids").select(neighbours, keep_in_memory=True)
        columns = (dataset, answers.rename_column("completion_ids", "KL_completion_ids"))
        return concatenate_datasets([some.flatten_indices(keep_in_memory=True) for some in columns], axis=1)

    def get_batch_samples(self, *arguments: Any) -> Any:
        """Makes the passes without gradients that TRL would make in each micro-batch, for the whole step at once."""
        batches, count = super().get_batch_samples(*arguments)
        self.model_wrapped.train()  # as in a step; loading a checkpoint leaves the other mode
        log_ratios = []
        for batch in batches:
            if "ref_logps" not in batch:
                batch["ref_logps"], mismatched = self.compute_ref_log_probs(self.ref_model or self.model, batch)
                batch |= {"ref_KL_logps": mismatched} if self.calculate_KL else {}
            if self.calculate_KL:
                log_ratios.append(super()._compute_kl_logps(self.model_wrapped, batch) - batch["ref_KL_logps"])
        if log_ratios:
            self._step_kl = self.accelerator.gather(torch.cat(log_ratios)).mean()
        return batches, count

    def _compute_kl_logps(self, model: Any, batch: dict[str, Any]) -> Any:
        """TRL subtracts the reference's from these, and takes the mean."""
        return batch["ref_KL_logps"] + self._step_kl if self.calculate_KL else None

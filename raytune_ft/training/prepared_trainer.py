"""What TRL's offline trainers need in order to take rows that are tokenised already."""

from typing import Any

from transformers import Trainer


class PreparedTrainer(Trainer):
    """Goes before TRL's trainer among the bases."""

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        """The rows were rendered and cut once, exactly as `check` shows them."""
        return dataset

    def _precompute_ref_logps(self, dataset: Any, *arguments: Any) -> Any:
        """TRL has rank 0 write a file for all. Other nodes lack it, so each rank writes a temporary one."""
        precompute = super()._precompute_ref_logps
        if self.accelerator.num_processes == 1:
            return precompute(dataset, *arguments)
        accelerator: Any = self.accelerator
        self.accelerator: Any = _AsMainProcess(accelerator)
        try:
            return precompute(dataset.flatten_indices(keep_in_memory=True), *arguments)
        finally:
            self.accelerator = accelerator


class _AsMainProcess:
    """An Accelerator on which every rank is the main process."""

    is_main_process = True

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

"""What the stages that train on preference pairs have in common."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from raytune_ft.training.stage import TrainingStage

if TYPE_CHECKING:
    from datasets import Dataset

    from raytune_ft.data.prepare import Prepared
    from raytune_ft.training.schedule import Ints


class PairStage(TrainingStage):
    data_kind = "preference"

    def row_tokens(self, rows: Dataset, tokenizer: Any) -> Ints:
        from raytune_ft.training.schedule import list_lengths

        prompt, chosen, rejected = (list_lengths(rows, f"{part}_ids") for part in ("prompt", "chosen", "rejected"))
        return 2 * prompt + chosen + rejected

    def longest_row(self, prepared: Prepared, tokens: Ints) -> int:
        return 2 * prepared.report.lengths["max"]

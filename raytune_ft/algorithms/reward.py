"""A reward model from preference pairs: the stage's starting model with a head that gives one score."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from raytune_ft.algorithms.base import Algorithm
from raytune_ft.evaluation.metrics import RowMetrics, of_rows
from raytune_ft.training.stage import TrainerParts, Validator, ValidatorParts

if TYPE_CHECKING:
    from raytune_ft.training.schedule import Schedule


class RewardStage(Algorithm):
    data_kind = "preference"
    config_name = "RewardConfig"
    default_epochs = 1
    trains = False  # the stages after it carry on from the policy
    generates = False
    distributed = True

    def trl_settings(self, values: dict[str, Any], schedule: Schedule) -> dict[str, Any]:
        return values | {"max_length": None}

    def trainer(self, parts: TrainerParts) -> Any:
        from trl import RewardTrainer

        from raytune_ft.models.turns import ids_after_answer
        from raytune_ft.training.prepared_trainer import PreparedTrainer

        class PreparedRewardTrainer(PreparedTrainer, RewardTrainer): ...

        trainer = PreparedRewardTrainer(
            parts.model, parts.arguments, train_dataset=parts.scheduled_rows(), processing_class=parts.tokenizer
        )
        collate, ending = trainer.data_collator, ids_after_answer(parts.tokenizer)
        trainer.data_collator = lambda pairs: collate([_in_full(pair, ending) for pair in pairs])
        return trainer

    @property
    def validation_metrics(self) -> tuple[str, ...]:
        return ("loss", "accuracy")

    def validator(self, parts: ValidatorParts) -> Validator:
        import torch

        from raytune_ft.evaluation.likelihood import batches_by_length, padded
        from raytune_ft.evaluation.pairs import ranking_terms
        from raytune_ft.models.turns import ids_after_answer
        from raytune_ft.speed.checks import undisturbed

        ending, pad = ids_after_answer(parts.tokenizer), parts.tokenizer.pad_token_id
        pairs = [list(_in_full(pair, ending).values()) for pair in parts.rows]

        def terms(model: Any) -> list[RowMetrics]:
            scores = torch.zeros(len(pairs), 2)
            model.config.get_text_config().pad_token_id = pad  # a row is scored at its last token but this
            with undisturbed(model):
                for some in batches_by_length([2 * max(map(len, pair)) for pair in pairs], parts.micro_tokens):
                    parts.on_batch()
                    ids, mask = padded([side for index in some for side in pairs[index]], model.device, pad)
                    scores[some] = (
                        model(input_ids=ids, attention_mask=mask, use_cache=False).logits.view(-1, 2).float().cpu()
                    )
            return of_rows(ranking_terms(scores))

        return terms


def _in_full(pair: dict[str, list[int]], ending: list[int]) -> dict[str, list[int]]:
    """Each side ends as the chat template ends it, since any other program will ask for the score there."""
    return {side: pair["prompt_ids"] + pair[side] + ending for side in ("chosen_ids", "rejected_ids")}

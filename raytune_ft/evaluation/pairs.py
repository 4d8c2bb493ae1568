"""How a model ranks the two answers of preference pairs, and the losses of ORPO, DPO and reward models."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from raytune_ft.evaluation.likelihood import batches_by_length, padded
from raytune_ft.speed.checks import undisturbed
from raytune_ft.speed.head import token_logprobs

Pair = Mapping[str, list[int]]  # prompt_ids, chosen_ids, rejected_ids
_SIDES = ("chosen_ids", "rejected_ids")
_LOG_P_RANGE = (-33.0, -1e-6)  # at p = 1 the odds are infinite


def pair_batch(pairs: Sequence[Pair]) -> dict[str, Tensor]:
    """Both answers of each pair go through the model together, so that their prompt is computed once."""
    rows = [(pair["prompt_ids"], pair[side]) for pair in pairs for side in _SIDES]
    input_ids, attention_mask = padded([prompt + answer for prompt, answer in rows])
    starts = torch.tensor([max(1, len(prompt)) for prompt, _ in rows])  # nothing predicts a first token
    answer_mask = attention_mask * (torch.arange(input_ids.shape[1]) >= starts[:, None])
    return {"input_ids": input_ids, "attention_mask": attention_mask, "answer_mask": answer_mask}


def answer_logprobs(model: Any, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Each answer's summed log-probability and its number of tokens, as [pairs, 2] with the chosen answer first."""
    logprobs = token_logprobs(model, batch["input_ids"], batch["attention_mask"], batch["answer_mask"])
    return logprobs.sum(1).view(-1, 2), batch["answer_mask"].sum(1).view(-1, 2)


def held_out_logprobs(
    model: Any, pairs: Sequence[Pair], micro_tokens: int, on_batch: Callable[[], None]
) -> tuple[Tensor, Tensor]:
    """`answer_logprobs` of any number of pairs, without gradients."""
    sums, counts = torch.zeros(len(pairs), 2), torch.zeros(len(pairs), 2, dtype=torch.long)
    lengths = [2 * (len(pair["prompt_ids"]) + max(len(pair[side]) for side in _SIDES)) for pair in pairs]
    with undisturbed(model):
        for some in batches_by_length(lengths, micro_tokens):
            on_batch()
            batch = {name: x.to(model.device) for name, x in pair_batch([pairs[index] for index in some]).items()}
            sums[some], counts[some] = (x.cpu() for x in answer_logprobs(model, batch))
    return sums, counts


def orpo_terms(sums: Tensor, counts: Tensor, lambda_or: float) -> dict[str, Tensor]:
    """Hong et al. 2024, arXiv 2403.07691. Both terms come from the same token log-probabilities."""
    log_p = sums / counts
    bounded = log_p.clamp(*_LOG_P_RANGE)
    log_odds = bounded - torch.log(-torch.expm1(bounded))
    nll, odds_loss = -log_p[:, 0], -logsigmoid(log_odds[:, 0] - log_odds[:, 1])
    return {
        "loss": nll + lambda_or * odds_loss,
        "nll_loss": nll,
        "odds_loss": odds_loss,
        "accuracy": _wins(log_p[:, 0] - log_p[:, 1]),
    }


def dpo_terms(sums: Tensor, reference_sums: Tensor, beta: float) -> dict[str, Tensor]:
    return ranking_terms(beta * (sums - reference_sums))


def ranking_terms(rewards: Tensor) -> dict[str, Tensor]:
    """The Bradley-Terry loss of [pairs, 2] rewards, with the chosen answer's first."""
    margin = rewards[:, 0] - rewards[:, 1]
    return {"loss": -logsigmoid(margin), "accuracy": _wins(margin), "margin": margin}


def _wins(margin: Tensor) -> Tensor:
    """A tie counts as half, so a model that is its own reference starts at chance."""
    return (margin.sign() + 1) / 2

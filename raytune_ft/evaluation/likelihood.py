"""How likely a model finds tokenised rows."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from raytune_ft.data.examples import IGNORED
from raytune_ft.evaluation.metrics import Part
from raytune_ft.speed.checks import undisturbed
from raytune_ft.speed.head import token_logprobs

Labelled = tuple[Sequence[int], Sequence[int]]  # token ids, and the same with IGNORED outside the loss


def token_losses(model: Any, rows: Any, micro_tokens: int, on_batch: Callable[[], None]) -> list[Part]:
    """For each row of a tokenised data set, its summed loss and its number of tokens under the loss."""
    losses: list[Part] = []
    for some in rows.iter(batch_size=512):
        labelled = list(zip(some["input_ids"], some.get("labels", some["input_ids"]), strict=True))
        losses += [(-total, count) for total, count in summed_logprobs(model, labelled, micro_tokens, on_batch)]
    return losses


def summed_logprobs(
    model: Any, rows: Sequence[Labelled], micro_tokens: int, on_batch: Callable[[], None] = lambda: None
) -> list[tuple[float, int]]:
    """For each row, the log-probability of its labelled tokens, and how many they are."""
    found: dict[int, tuple[float, int]] = {}
    with undisturbed(model):
        for batch in batches_by_length([len(ids) for ids, _ in rows], micro_tokens):
            on_batch()
            input_ids, attention_mask = padded([rows[index][0] for index in batch], model.device)
            labelled = padded([rows[index][1] for index in batch], model.device, IGNORED)[0] != IGNORED
            labelled[:, 0] = False  # nothing predicts a first token
            sums = token_logprobs(model, input_ids, attention_mask, labelled).sum(dim=1)
            found |= zip(batch, zip(sums.tolist(), labelled.sum(dim=1).tolist(), strict=True), strict=True)
    return [found[index] for index in range(len(rows))]


def batches_by_length(lengths: Sequence[int], micro_tokens: int) -> Iterator[list[int]]:
    """Indices in batches of similar length, each within the budget once padded."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        size = max(1, micro_tokens // lengths[order[start]])
        yield order[start : start + size]
        start += size


def padded(rows: Sequence[Sequence[int]], device: Any = None, fill: int = 0) -> tuple[Tensor, Tensor]:
    """Rows padded on the right, [batch, time], and the mask of what is real."""
    values = pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], batch_first=True, padding_value=fill)
    real = torch.arange(values.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
    return values.to(device), real.long().to(device)

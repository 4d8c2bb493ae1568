"""Beam search for a prompt's likeliest answers."""

import heapq
import math
from collections.abc import Callable, Collection, Hashable
from typing import NamedTuple

from torch import Tensor

from raytune_ft.speed.sampling.requests import not_a_number


class Answer(NamedTuple):
    ids: list[int]
    log_probability: float


def beam_search(
    next_logits: Callable[[list[list[int]]], Tensor],
    stop_ids: Collection[int],
    max_new_tokens: int,
    k: int,
    width: int,
    key: Callable[[list[int]], Hashable] = tuple,
) -> list[Answer]:
    """The `k` likeliest answers found with `width` beams, likeliest first. There is no length penalty.

    `next_logits` takes answers so far. Answers with the same `key` count as one, with their probabilities added.
    """
    beams = [Answer([], 0.0)]
    found: dict[Hashable, list[Answer]] = {}
    best: list[Answer] = []
    while beams:
        scores = next_logits([beam.ids for beam in beams]).log_softmax(-1).cpu()
        if scores.isnan().any():
            raise not_a_number()
        scores += scores.new_tensor([beam.log_probability for beam in beams])[:, None]
        stops = sorted(token for token in set(stop_ids) if token < scores.shape[1])
        ended = [
            Answer([*beam.ids, token], score)
            for beam, row in zip(beams, scores[:, stops].tolist(), strict=True)
            for token, score in zip(stops, row, strict=True)
        ]
        scores[:, stops] = -math.inf
        values, places = scores.flatten().topk(min(width, scores.numel()))
        beams = [
            Answer([*beams[place // scores.shape[1]].ids, place % scores.shape[1]], score)
            for score, place in zip(values.tolist(), places.tolist(), strict=True)
        ]
        if len(beams[0].ids) == max_new_tokens:
            ended, beams = ended + beams, []
        for answer in ended:
            if answer.log_probability > -math.inf:
                found.setdefault(key(answer.ids), []).append(answer)
        best = heapq.nlargest(k, map(_merged, found.values()), key=lambda answer: answer.log_probability)
        # A beam only gets less likely, so one that is behind the k-th answer can't overtake it.
        least = best[-1].log_probability if len(best) == k else -math.inf
        beams = [beam for beam in beams if beam.log_probability > least]
    return best


def _merged(spellings: list[Answer]) -> Answer:
    ids, most = max(spellings, key=lambda answer: answer.log_probability)
    return Answer(ids, most + math.log(sum(math.exp(answer.log_probability - most) for answer in spellings)))

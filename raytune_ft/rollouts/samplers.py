"""Sampling from a model in this process."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from raytune_ft.models.tokenizers import stop_token_ids
from raytune_ft.rollouts.trajectory import Completion, Trajectory
from raytune_ft.speed.sampling.generator import Generator


class ModelSampler:
    """Greedy, by the fast sampler where that is exact and by `generate` elsewhere.

    Keep one for all turns of an evaluation, since it caches their shared prefix. Make a new one once weights change.
    `encode` turns a prompt into ids; the default is for prompts that are ids already.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        max_new_tokens: int,
        encode: Callable[[Any], list[int]] = list,
        *,
        fast: bool = True,
    ) -> None:
        self._tokenizer, self._encode, self._max_new_tokens = tokenizer, encode, max_new_tokens
        self.stop_ids = stop_token_ids(model, tokenizer)
        self._generator = Generator(model, self.stop_ids, tokenizer.pad_token_id, fast=fast)

    def __call__(self, waiting: Sequence[Trajectory]) -> list[Completion]:
        prompts = [self._encode(each.prompt) for each in waiting]
        return [
            Completion(answer_text(self._tokenizer, ids, self.stop_ids), prompt, ids)
            for prompt, ids in zip(prompts, self._generator.generate(prompts, self._max_new_tokens), strict=True)
        ]


def answer_text(tokenizer: Any, ids: Sequence[int], stop_ids: Collection[int]) -> str:
    """The token that ends a turn need not be marked as special, and is no part of the answer."""
    return tokenizer.decode([token for token in ids if token not in stop_ids], skip_special_tokens=True)

"""Sampling from a model in this process."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from raytune_ft.core.digests import digest_of
from raytune_ft.models.tokenizers import stop_token_ids
from raytune_ft.rollouts.trajectory import Completion, Trajectory
from raytune_ft.speed.checks import causal_lm
from raytune_ft.speed.sampling.generator import Generator
from raytune_ft.speed.sampling.options import Options
from raytune_ft.speed.sampling.requests import Request


class ModelSampler:
    """Answers prompts, by the fast sampler where that is exact and by `generate` elsewhere. Temperature 0 is greedy.

    Keep one for all turns of an evaluation, since it caches their shared prefix. Make a new one once weights change.
    `encode` turns a prompt into ids; the default is for prompts that are ids already.
    An answer is cut off at `max_new_tokens`, or where the model's context ends.

    An answer's random draws depend on `seed`, its prompt and a seed of its own, and never on the batch. Its own seed
    is by default the number of times that this sampler has been given the prompt before.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        max_new_tokens: int,
        encode: Callable[[Any], list[int]] = list,
        *,
        fast: bool = True,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        min_p: float | None = None,
        seed: int = 0,
    ) -> None:
        self._options = Options(max_new_tokens, temperature, top_p, top_k, min_p)
        self._encode, self._seed = encode, seed
        self.stop_ids = stop_token_ids(model, tokenizer)
        self._text = partial(answer_text, tokenizer, stop_ids=self.stop_ids)
        context = getattr(causal_lm(model).config.get_text_config(), "max_position_embeddings", None)
        self._generator = Generator(model, self.stop_ids, tokenizer.pad_token_id, fast, context)
        self._times_seen: Counter[str] = Counter()

    def __call__(self, waiting: Sequence[Trajectory]) -> list[Completion]:
        return self.complete([each.prompt for each in waiting])

    def complete(self, prompts: Sequence[Any], seeds: Sequence[int] | None = None) -> list[Completion]:
        """Give `seeds` where the copies of one prompt are spread over several samplers, as on several workers."""
        rows = list(map(self._encode, prompts))
        if self._options.greedy:
            answers = self._generator.generate(rows, self._options.max_new_tokens)
        else:
            own = [None] * len(rows) if seeds is None else seeds
            mixed = [self._seed_for(row, seed) for row, seed in zip(rows, own, strict=True)]
            answers = self._generator.generate(rows, seeds=mixed, **asdict(self._options))
        return list(map(self._finished, rows, answers))

    def top_answers(self, prompts: Sequence[Any], k: int) -> list[list[tuple[Completion, float]]]:
        """For each prompt, its `k` likeliest distinct texts by beam search, with the model's own probabilities."""
        found = []
        for row in map(self._encode, prompts):
            answers = self._generator.top_answers(row, self._options.max_new_tokens, k, key=self._text)
            found.append([(self._finished(row, ids), math.exp(log_probability)) for ids, log_probability in answers])
        return found

    def submit(self, prompt: Any, seed: int | None = None, **options: Any) -> Request:
        """Opens a request for `step` to work on. `options` take the place of the sampler's own."""
        row, chosen = self._encode(prompt), replace(self._options, **options)
        return self._generator.submit(row, chosen, 0 if chosen.greedy else self._seed_for(row, seed))

    @property
    def busy(self) -> bool:
        return self._generator.busy

    def step(self) -> list[Request]:
        """Gives one or more tokens to each running request, and returns those. A failure drops all open requests."""
        return self._generator.step()

    def cancel(self, request: Request) -> None:
        self._generator.cancel(request)

    def completion(self, request: Request) -> Completion:
        """The request's answer so far."""
        return Completion(self._text(request.ids), request.prompt, list(request.ids), cut_off=request.cut_off)

    def _finished(self, prompt: list[int], ids: list[int]) -> Completion:
        return Completion(self._text(ids), prompt, ids, cut_off=not ids or ids[-1] not in self.stop_ids)

    def _seed_for(self, prompt: list[int], own: int | None) -> int:
        digest = digest_of(prompt)
        if own is None:
            own = self._times_seen[digest]
            self._times_seen[digest] += 1
        return int(digest_of([self._seed, digest, int(own)])[:16], 16)


def answer_text(tokenizer: Any, ids: Sequence[int], stop_ids: Collection[int]) -> str:
    """The token that ends a turn need not be marked as special, and is no part of the answer."""
    return tokenizer.decode([token for token in ids if token not in stop_ids], skip_special_tokens=True)

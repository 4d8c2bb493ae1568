"""Greedy answers to prompts, from a model in this process."""

from typing import Any

from raytune_ft.data.chat import render_prompt
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.models.tokenizers import stop_token_ids
from raytune_ft.speed.sampling.generator import Generator

Prompt = str | list[dict[str, Any]]


class ModelAnswerer:
    """Keep one for all turns of an evaluation: it remembers the shared prefix. Make a new one once weights change."""

    def __init__(self, model: Any, tokenizer: Any, rendering: Rendering, *, fast: bool = True) -> None:
        self._tokenizer, self._rendering = tokenizer, rendering
        self._stop_ids = stop_token_ids(model, tokenizer)
        self._generator = Generator(model, self._stop_ids, tokenizer.pad_token_id, fast=fast)

    def __call__(self, prompts: list[Prompt], max_new_tokens: int) -> list[str]:
        ids = [render_prompt(self._tokenizer, prompt, self._rendering) for prompt in prompts]
        answers = self._generator.generate(ids, max_new_tokens)
        # A token that ends a turn need not be marked as special.
        texts = [[token for token in answer if token not in self._stop_ids] for answer in answers]
        return self._tokenizer.batch_decode(texts, skip_special_tokens=True)

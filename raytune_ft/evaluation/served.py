"""Answers and likelihoods from a GGUF file, computed by llama.cpp."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raytune_ft.core.errors import InputError
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.turns import PLAIN_TEMPLATE
from raytune_ft.models.gguf.server import LlamaServer, has_chat_template, serve

_SLOTS = 4
_CONTEXT = 16384
_IGNORED = -100


class GgufAnswerer:
    """It prompts with the file's own tokenizer and chat template, as the file's users will."""

    def __init__(self, server: LlamaServer, wraps_text: bool, template_options: dict[str, Any]) -> None:
        self._server, self._wraps_text, self._template_options = server, wraps_text, template_options

    def __call__(self, prompts: list[Any], max_new_tokens: int) -> list[str]:
        threads = ThreadPoolExecutor(_SLOTS)
        try:
            return list(threads.map(lambda prompt: self._answer(prompt, max_new_tokens), prompts))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _answer(self, prompt: Any, max_new_tokens: int) -> str:
        if isinstance(prompt, str) and self._wraps_text:
            prompt = [{"role": "user", "content": prompt}]
        if not prompt:
            raise InputError("the prompt is empty")
        text = prompt if isinstance(prompt, str) else self._server.render(prompt, self._template_options)
        return self._server.answer(text, max_new_tokens)


@contextmanager
def gguf_answerer(
    file: Path, rendering: Rendering | None = None, llama_cpp: Path | None = None
) -> Iterator[GgufAnswerer]:
    rendering = rendering or Rendering()
    own_template = has_chat_template(file) and rendering.chat is not False
    template = None if own_template else PLAIN_TEMPLATE
    with serve(file, llama_cpp, context=_CONTEXT, slots=_SLOTS, threads=_threads(), template=template) as server:
        yield GgufAnswerer(server, own_template or rendering.chat is True, rendering.template_options)


@contextmanager
def gguf_scorer(file: Path, context: int, llama_cpp: Path | None = None) -> Iterator[LlamaServer]:
    with serve(file, llama_cpp, context=context + 2, threads=_threads()) as server:
        yield server


def summed_logprob(server: LlamaServer, ids: Sequence[int], labels: Sequence[int]) -> tuple[float, int]:
    """The log-probability of a row's labelled tokens, and how many they are."""
    places = [place for place in range(1, len(ids)) if labels[place] != _IGNORED]
    return sum(server.logprobs(ids[:place], [ids[place]])[0] for place in places), len(places)


def _threads() -> int | None:
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    return int(chosen) if chosen.isdecimal() else None

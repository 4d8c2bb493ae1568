"""Tokenizer parity: whether llama.cpp turns text and chats into the tokens of training, and stops at the same ones."""

import unicodedata
from typing import Any

from raytune_ft.export.gguf.server import LlamaServer, RefusedError
from raytune_ft.models.turns import automatic_start, render

_TEXTS = (
    "The robot's at 12.5 m; it'll turn -0.25 rad. THEY'RE 1234567 apart!",
    "def f(x):\n\tif x  >= 10:\r\n        return {'a': [1, 2]}\n\n\n  ",
    "Größe, café, ¿qué? Привет, мир. 你好，世界。こんにちは مرحبا नमस्ते",
    "∀ x ∈ ℝ, x² ≥ 0 → ⊢ 🚀🙂 “quoted” — done…",
)
_CHATS = (
    (("user", "What is 2 + 2?"),),
    (("system", "Answer briefly."), ("user", "Größe in 你好?")),
    (("user", "Hello."), ("assistant", "Hello! How can I help?"), ("user", "Name a colour.")),
)
_SHOWN = 40


def token_differences(server: LlamaServer, tokenizer: Any, vocabulary_size: int, prompts: list[str]) -> list[str]:
    """`prompts` are plain ones, which get BOS as they did in training."""
    added = [token.content for number, token in tokenizer.added_tokens_decoder.items() if number < vocabulary_size]
    cases = [(text, False) for text in (*_TEXTS, "".join(added), " a\n".join(added))]
    found = []
    for text, as_prompt in cases + [(prompt, True) for prompt in prompts]:
        expected = (automatic_start(tokenizer) if as_prompt else []) + tokenizer.encode(text, add_special_tokens=False)
        if (served := server.tokenize(text, as_prompt=as_prompt)) != expected:
            found.append(_difference(tokenizer, expected, served))
    return found


def template_differences(server: LlamaServer, tokenizer: Any, chats: list[list[dict[str, Any]]]) -> list[str]:
    found = []
    for messages in probe_chats(chats):
        if (text := render(tokenizer, messages)) is None:
            continue
        try:
            served = server.tokenize(server.render(messages), as_prompt=True)
        except RefusedError as error:
            found.append(str(error))
            continue
        if not unicodedata.is_normalized("NFC", text) and tokenizer.decode(served) == text:
            continue  # the same template; unlike Qwen's tokenizer, llama.cpp leaves normalising to its caller
        if served != (expected := tokenizer.encode(text, add_special_tokens=False)):
            found.append(_difference(tokenizer, expected, served))
    return found


def missed_stops(server: LlamaServer, tokenizer: Any, stop_ids: list[int], prompt: list[int]) -> list[str]:
    return [repr(tokenizer.decode([token])) for token in stop_ids if not server.stops_at(token, prompt)]


def probe_chats(chats: list[list[dict[str, Any]]]) -> list[list[dict[str, Any]]]:
    """The given ones that wait for an answer, and some of each shape."""
    built_in = [[{"role": role, "content": content} for role, content in chat] for chat in _CHATS]
    return built_in + [messages for messages in chats if messages[-1]["role"] != "assistant"]


def _difference(tokenizer: Any, expected: list[int], served: list[int]) -> str:
    same = next((n for n, (a, b) in enumerate(zip(expected, served, strict=False)) if a != b), None)
    start = min(len(expected), len(served)) if same is None else same

    def shown(ids: list[int]) -> str:
        return f"{tokenizer.decode(ids[start : start + 8])[:_SHOWN]!r} {ids[start : start + 4]}"

    return f"from token {start} on, training saw {shown(expected)} and llama.cpp sees {shown(served)}"

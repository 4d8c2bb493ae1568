"""A byte-level BPE tokenizer, in the terms of a GGUF file."""

import json
from typing import Any

from gguf import GGUFWriter, TokenType

from raytune_ft.models.turns import automatic_start

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# A GGUF file can't say how text is cut into words; it names one of the ways that llama.cpp has built in.
_SPLITTERS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_WORDS.replace("DIGITS", r"\p{N}{1,3}"), "bytes"): "llama-bpe",
    (_WORDS.replace("DIGITS", r"\p{N}"), "bytes"): "qwen2",
}


def unsupported_tokenizer(tokenizer: Any) -> str | None:
    """Why `add_vocabulary` can't write it, or None."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return "its tokenizer has no tokenizer.json"
    parts = _parts(tokenizer)
    if parts["model"]["type"] != "BPE" or parts["model"].get("byte_fallback") or not parts["model"]["merges"]:
        return "its tokenizer is not a byte-level BPE"
    if any(step["type"] != "NFC" for step in _steps(parts["normalizer"], "normalizers")):
        return "its tokenizer rewrites text before cutting it"
    if _splitter(parts) is None:
        return "its tokenizer cuts text unlike those of Llama 3, SmolLM2, Qwen and GPT-2"
    return None


def add_vocabulary(writer: GGUFWriter, tokenizer: Any, size: int, stop_ids: list[int]) -> None:
    """`size` counts the model's embeddings, of which some may have no token."""
    parts = _parts(tokenizer)
    entries = {number: (text, TokenType.NORMAL) for text, number in parts["model"]["vocab"].items()}
    for added in parts["added_tokens"]:
        entries[added["id"]] = (added["content"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED)
    texts, types = zip(*(entries.get(n, (f"[PAD{n}]", TokenType.UNUSED)) for n in range(size)), strict=True)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_splitter(parts) or "")
    writer.add_token_list(list(texts))
    writer.add_token_types(list(types))
    writer.add_token_merges([" ".join(pair) for pair in parts["model"]["merges"]])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    other_stops = [number for number in stop_ids if number != tokenizer.eos_token_id]
    for add, number in zip((writer.add_eot_token_id, writer.add_eom_token_id), other_stops, strict=False):
        add(number)
    first = [*automatic_start(tokenizer), tokenizer.bos_token_id, tokenizer.eos_token_id]
    writer.add_bos_token_id(next(number for number in first if number is not None and number < size))
    writer.add_add_bos_token(runtime_adds_bos(tokenizer))
    writer.add_add_eos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.get_chat_template())


def runtime_adds_bos(tokenizer: Any) -> bool:
    """llama.cpp has one switch for plain text and for chats. Where the two differ, chats decide."""
    start = automatic_start(tokenizer)
    if not start or not tokenizer.chat_template:
        return bool(start)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    return tokenizer.encode(chat, add_special_tokens=False)[:1] == start


def _parts(tokenizer: Any) -> dict[str, Any]:
    return json.loads(tokenizer.backend_tokenizer.to_str())


def _steps(part: dict[str, Any] | None, plural: str) -> list[dict[str, Any]]:
    return [] if part is None else part.get(plural, [part])


def _splitter(parts: dict[str, Any]) -> str | None:
    return _SPLITTERS.get(tuple(_step_name(step) for step in _steps(parts["pre_tokenizer"], "pretokenizers")))


def _step_name(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": use_regex}:
            return "words" if use_regex else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return pattern
    return "unknown"

"""Hashes of a row's normalised prompt, which are equal whatever the row's shape and the stage that reads it."""

import hashlib
import json
import re
import unicodedata
from typing import NamedTuple

from raytune_ft.data.columns import Fields
from raytune_ft.data.examples import Shape
from raytune_ft.data.messages import Message, prompt_turns
from raytune_ft.data.questions import Question, options_of, question_text
from raytune_ft.data.shapes import Exchange, Pair, Prompt

_OPTION_LABEL = re.compile(r"^\(?(?:[A-Za-z][).:]|\d{1,2}(?:\)|[.:]\s))")


class PromptHashes(NamedTuple):
    """From the coarsest to the finest. For one user turn without a system prompt, all are equal."""

    first_turn: int
    user_turns: int
    with_system: int


def prompt_hashes(shape: Shape, fields: Fields) -> PromptHashes:
    """A document has no prompt, so its whole text stands for one."""
    messages = _messages(shape)
    asked = [message["content"] for message in messages if message["role"] == "user"]
    if isinstance(shape, Question) or (isinstance(shape, Exchange | Prompt) and fields.is_multiple_choice()):
        options = sorted(_normalised(_OPTION_LABEL.sub("", option)) for option in options_of(fields)[0])
        asked = ["\n".join([question_text(fields), *options])]  # not as the stage's `template` words it
    asked, system = [_normalised(text) for text in asked], system_prompt_of(shape)
    first = _hash(asked[:1])
    turns = _hash(asked) if len(asked) > 1 else first
    return PromptHashes(first, turns, _hash([_normalised(system), *asked]) if system else turns)


def system_prompt_of(shape: Shape) -> str | None:
    opening = next(iter(_messages(shape)), None)
    return opening["content"] if opening and opening["role"] in ("system", "developer") else None


def _messages(shape: Shape) -> list[Message]:
    match shape:
        case Exchange(prompt, list(completion)):
            return _messages(prompt) + completion
        case Exchange(prompt) | Pair(prompt):
            return _messages(prompt)
        case Prompt(list(messages)):
            return messages
        case Prompt(str(text)) | str(text):
            return prompt_turns(text) or [{"role": "user", "content": text}]
    return []


def _normalised(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _hash(texts: list[str]) -> int:
    return int.from_bytes(hashlib.blake2b(json.dumps(texts).encode(), digest_size=8).digest())

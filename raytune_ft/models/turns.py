"""The fixed text that a chat template puts around messages, and the tokens that end an answer."""

import re
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

_MARK = "RaytuneFtMessage"


@dataclass(frozen=True)
class ChatFrame:
    opening: str  # before the first question, where there is no system message
    around_system: tuple[str, str] | None  # in place of the opening; None where the template takes no such message
    around_answer: tuple[str, str]  # from one question to the next
    closing: str  # after the last question


def render(tokenizer: Any, messages: list[dict[str, Any]]) -> str | None:
    """The prompt for the next answer; None where the template does not take such a conversation."""
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except TemplateError:
        return None


def chat_frame(tokenizer: Any) -> ChatFrame | None:
    """None where the template does more than put the same text around every turn."""
    single, triple = _gaps(tokenizer, "user"), _gaps(tokenizer, "user", "assistant", "user", "assistant", "user")
    if not single or not triple or triple != [single[0], *triple[1:3], *triple[1:3], single[1]]:
        return None
    system = _gaps(tokenizer, "system", "user", "assistant", "user")
    if system and system[2:] != triple[3:]:
        return None
    return ChatFrame(single[0], (system[0], system[1]) if system else None, (triple[1], triple[2]), single[1])


def answer_end_ids(tokenizer: Any, generation_config: dict[str, Any]) -> list[int]:
    """EOS, what the generation config names, and the special token with which the template ends an answer."""
    named = generation_config.get("eos_token_id")
    ids = [tokenizer.eos_token_id, *([named] if isinstance(named, int) else named or [])]
    if tokenizer.chat_template and (gaps := _gaps(tokenizer, "user", "assistant", "user")):
        added = tokenizer.added_tokens_decoder
        after_answer = tokenizer.encode(gaps[2], add_special_tokens=False)[:1]
        ids += [number for number in after_answer if number in added and added[number].special]
    return list(dict.fromkeys(ids))


def _gaps(tokenizer: Any, *roles: str) -> list[str] | None:
    marks = [f"{_MARK}{number}" for number in range(len(roles))]
    text = render(tokenizer, [{"role": role, "content": mark} for role, mark in zip(roles, marks, strict=True)])
    if text is None or re.findall(rf"{_MARK}\d", text) != marks:
        return None
    return re.split(rf"{_MARK}\d", text)

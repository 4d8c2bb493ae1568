"""Chat templates: the fixed text that they put around messages, and the tokens that end an answer."""

import re
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

_MARK = "RaytuneFtMessage"
_DATE = r"(?:\d{1,2} \w+ \d{4}|\d{4}-\d\d-\d\d)"


@dataclass(frozen=True)
class ChatFrame:
    opening: str  # before the first question, where there is no system message
    around_system: tuple[str, str] | None  # in place of the opening; None where the template takes no such message
    around_answer: tuple[str, str]  # from one question to the next
    closing: str  # after the last question


def render(tokenizer: Any, messages: list[dict[str, Any]], **options: Any) -> str | None:
    """The prompt for the next answer; None where the template does not take such a conversation."""
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **{"add_generation_prompt": True} | options)
    except TemplateError:
        return None


def chat_frame(tokenizer: Any) -> ChatFrame | None:
    """None where the template does more than put the same text around every turn."""
    single, triple = _gaps(tokenizer, "user"), _gaps(tokenizer, "user", "assistant", "user", "assistant", "user")
    if not single or not triple or triple != [single[0], *triple[1:3], *triple[1:3], single[1]]:
        return None
    system = _gaps(tokenizer, "system", "user", "assistant", "user")
    if system[2:] != triple[3:] if system else _gaps(tokenizer, "system", "user"):  # it moves to the last question
        return None
    return ChatFrame(single[0], (system[0], system[1]) if system else None, (triple[1], triple[2]), single[1])


def around_question(tokenizer: Any, options: dict[str, Any]) -> list[str] | None:
    """The text before and after a lone question."""
    return _gaps(tokenizer, "user", **options)


def system_prompt_in(tokenizer: Any, text: str, options: dict[str, Any]) -> str | None:
    """Of a rendered prompt. None also for the template's own default, and where nothing marks its end."""
    gaps, lone = _gaps(tokenizer, "system", "user", **options), around_question(tokenizer, options)
    bos = f"(?:{re.escape(tokenizer.bos_token or '')})?"
    if not gaps or not gaps[1].strip() or not lone or re.match(bos + _on_any_day(lone[0]), text):
        return None
    found = re.match(f"{bos}{_on_any_day(gaps[0])}(.+?){re.escape(gaps[1])}", text, re.DOTALL)
    return found[1] if found else None


def _on_any_day(text: str) -> str:
    """A pattern for a template's own text, which may hold the date."""
    return _DATE.join(map(re.escape, re.split(_DATE, text)))


def answer_end_ids(tokenizer: Any, named: int | list[int] | None) -> list[int]:
    """EOS, those `named` by the generation config, and the added token with which the template ends an answer."""
    ids = [tokenizer.eos_token_id, *([named] if isinstance(named, int) else named or [])]
    if tokenizer.chat_template:
        # A last answer can end otherwise than earlier ones. Where nothing ends it, the next turn's opening does.
        last = _gaps(tokenizer, "user", "assistant", add_generation_prompt=False)
        gaps = last if last and last[2].strip() else _gaps(tokenizer, "user", "assistant", "user")
        after_answer = gaps[2].lstrip() if gaps else ""
        added = tokenizer.get_added_vocab()
        if marks := [token for token in added if token.strip() and after_answer.startswith(token)]:
            ids.append(added[max(marks, key=len)])
    return list(dict.fromkeys(ids))


def ids_after_answer(tokenizer: Any) -> list[int]:
    """What the template writes after the token that ends a conversation's last answer, such as ChatML's newline."""
    gaps = _gaps(tokenizer, "user", "assistant", add_generation_prompt=False) if tokenizer.chat_template else None
    ids, ends = tokenizer.encode(gaps[2], add_special_tokens=False) if gaps else [], answer_end_ids(tokenizer, None)
    return next((ids[at + 1 :] for at in reversed(range(len(ids))) if ids[at] in ends), [])


def _gaps(tokenizer: Any, *roles: str, **options: Any) -> list[str] | None:
    marks = [f"{_MARK}{number}" for number in range(len(roles))]
    messages = [{"role": role, "content": mark} for role, mark in zip(roles, marks, strict=True)]
    text = render(tokenizer, messages, **options)
    if text is None or re.findall(rf"{_MARK}\d", text) != marks:
        return None
    return re.split(rf"{_MARK}\d", text)


def automatic_start(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before any plain text: BOS, or nothing."""
    ids = tokenizer.encode("a")
    return ids[: ids.index(tokenizer.encode("a", add_special_tokens=False)[0])]

"""Recognises what a row holds: a document, an exchange, a preference pair or a prompt."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from raytune_ft.data.columns import BadRow, Fields, plain_name
from raytune_ft.data.messages import Message, as_messages, as_text, as_tools, text_or_messages, unpacked
from raytune_ft.data.questions import DIGITS, Counting, options_of, question_of, question_text

Kind = Literal["cpt", "sft", "mcq", "preference", "prompts"]


class Dropped(Exception):
    """A well-formed row that can't be trained on. The message is the reason under which it is counted."""


@dataclass(frozen=True)
class Prompt:
    content: str | list[Message]
    tools: list[dict[str, Any]] | None = None
    # What parts a question from its answer where no chat template does. A `prompt` column is left as it is.
    separator: str = ""
    verbatim: bool = False
    thinking: bool | None = None


@dataclass(frozen=True)
class Exchange:
    """Loss falls on the completion, or on the assistant's turns in it."""

    prompt: Prompt
    completion: str | list[Message]


@dataclass(frozen=True)
class Pair:
    prompt: Prompt
    chosen: str | list[Message]
    rejected: str | list[Message]


def kind_of(fields: Fields) -> Kind:
    asks = any(fields.has(field) for field in ("prompt", "question", "input"))
    if fields.has("chosen") and fields.has("rejected"):
        return "preference"
    is_trace = "completion" in fields.columns or "completion" in map(plain_name, fields.values)
    if fields.is_multiple_choice() and fields.has("answer") and not is_trace:
        return "mcq"
    if fields.has("messages") or (asks and (fields.has("completion") or fields.has("answer"))):
        return "sft"
    if fields.has("text"):
        return "cpt"
    if asks:
        return "prompts"
    raise fields.missing("text, messages, a prompt or a question")


def document_of(fields: Fields) -> str:
    if not fields.has("text"):
        raise fields.missing("a 'text' column")
    if "role" in fields.values and "text" not in fields.columns:
        raise BadRow('the row is a single message; a conversation is one row, as in {"messages": [...]}')
    text = as_text(fields.get("text"), "text")
    if not text.strip():
        raise Dropped("empty text")
    return text


def supervised_of(fields: Fields, template: str, counting: Callable[[], Counting]) -> Exchange | str:
    mapped = {field for field in fields.columns if fields.has(field)}
    if fields.values.get("label") is False and fields.has("completion"):
        raise Dropped("completion labelled false")
    if "text" in mapped:
        return document_of(fields)
    if fields.has("chosen") and fields.has("rejected") and not mapped & {"messages", "completion"}:
        pair = pair_of(fields)
        return Exchange(pair.prompt, pair.chosen)
    answer = next((field for field in _mapped_first(fields, "completion", "answer") if fields.has(field)), None)
    if fields.has("messages") and not mapped & {"prompt", "question", "completion", "answer"}:
        messages = _with_system(fields, as_messages(fields.get("messages"), "conversation"))
        if not (messages and messages[-1]["role"] != "assistant" and fields.has("completion")):
            return Exchange(Prompt([], as_tools(fields.get("tools"))), messages)
    if answer == "answer" and fields.is_multiple_choice():
        question = question_of(fields, counting)
        text = mcq_prompt(template, question.question, question.options)
        return Exchange(replace(_prompt(fields, text, " "), thinking=False), DIGITS[question.answer])
    if answer and (prompt := _explicit_prompt(fields, template)):
        return Exchange(prompt, _answer(fields, answer))
    if fields.has("text") and not any(fields.has(field) for field in ("prompt", "question", "completion")):
        return document_of(fields)
    raise fields.missing("text, messages, or a prompt and a completion")


def pair_of(fields: Fields) -> Pair:
    if not (fields.has("chosen") and fields.has("rejected")):
        raise fields.missing("'chosen' and 'rejected'")
    chosen, rejected = _answer(fields, "chosen"), _answer(fields, "rejected")
    if chosen == rejected:
        raise Dropped("chosen and rejected are the same")
    if isinstance(chosen, list) and isinstance(rejected, list) and chosen[0]["role"] != "assistant":
        if chosen[:-1] != rejected[:-1]:
            raise BadRow("chosen and rejected should differ in their last message only")
        prompt = Prompt(_with_system(fields, chosen[:-1]), as_tools(fields.get("tools")))
        chosen, rejected = chosen[-1:], rejected[-1:]
    elif explicit := _explicit_prompt(fields, None):
        prompt = explicit
    elif isinstance(chosen, str) and isinstance(rejected, str) and (cut := _end_of_shared_prompt(chosen, rejected)):
        prompt, chosen, rejected = Prompt(chosen[:cut], verbatim=True), chosen[cut:], rejected[cut:]
    else:
        raise fields.missing("a prompt, either in its own column or at the start of both answers")
    for answer in (chosen, rejected):
        if isinstance(answer, list) and [message["role"] for message in answer] != ["assistant"]:
            raise BadRow("chosen and rejected should each end in one message from the assistant")
    return Pair(prompt, chosen, rejected)


def _end_of_shared_prompt(chosen: str, rejected: str) -> int:
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (characters, not paths)
    if (turn := shared.rfind("\n\nAssistant:")) >= 0:
        return turn + len("\n\nAssistant:")
    return max(shared.rfind(" "), shared.rfind("\n") + 1, 0)


def prompt_of(fields: Fields, template: str) -> Prompt:
    prompt = _explicit_prompt(fields, template)
    if prompt is None and fields.has("chosen") and fields.has("rejected"):
        prompt = pair_of(fields).prompt
    if prompt is None and fields.has("text"):
        prompt = _prompt(fields, document_of(fields), "")
    if prompt is None:
        raise fields.missing("a prompt, a question or messages")
    if isinstance(prompt.content, list):
        messages = list(prompt.content)
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()  # the reference answer, which the policy must not see
        if not messages:
            raise Dropped("empty prompt")
        return replace(prompt, content=messages)
    return prompt


def mcq_prompt(template: str, question: str, options: list[str]) -> str:
    listed = "\n".join(f"{digit}. {option}" for digit, option in zip(DIGITS, options, strict=False))
    # One pass, so that braces in a question stay as they are.
    return re.sub(r"\{(question|options)\}", lambda field: question if field[1] == "question" else listed, template)


def _mapped_first(fields: Fields, *candidates: str) -> list[str]:
    return sorted(candidates, key=lambda field: field not in fields.columns)


def _explicit_prompt(fields: Fields, template: str | None) -> Prompt | None:
    if template and fields.is_multiple_choice():
        # Options keep the file's own letters here, since a trace may speak of them.
        text = mcq_prompt(template, question_text(fields), options_of(fields)[0])
        return replace(_prompt(fields, text, "\n"), thinking=True)
    candidates = _mapped_first(fields, "messages", "prompt", "question", "input")
    field = next((field for field in candidates if fields.has(field)), None)
    if field is None:
        return None
    if field == "messages":
        return _prompt(fields, as_messages(fields.get(field), "conversation"), "")
    content = text_or_messages(fields.get(field), field, "user")
    takes_input = field == "question" or (field == "prompt" and "input" in fields.columns)
    if takes_input and isinstance(content, str) and fields.has("input"):
        extra = fields.get("input")
        extra = "" if extra is None else as_text(extra, "input")
        content = "\n\n".join(part for part in (content, extra) if part.strip())
    return _prompt(fields, content, "" if field == "prompt" else "\n")


def _prompt(fields: Fields, content: str | list[Message], separator: str) -> Prompt:
    if not (content.strip() if isinstance(content, str) else content):
        raise Dropped("empty prompt")
    tools = as_tools(fields.get("tools"))
    asked = [{"role": "user", "content": content}] if isinstance(content, str) else content
    messages = _with_system(fields, _history(fields) + asked)
    return Prompt(messages if tools or len(messages) > len(asked) else content, tools, separator)


def _history(fields: Fields) -> list[Message]:
    history = unpacked(fields.get("history"), "history") or []
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        roles = ("user", "assistant")
        history = [{"role": role, "content": text} for pair in history for role, text in zip(roles, pair, strict=True)]
    return as_messages(history, "history")


def _with_system(fields: Fields, messages: list[Message]) -> list[Message]:
    system = as_text(fields.get("system") or "", "system prompt")
    if not system.strip() or (messages and messages[0]["role"] == "system"):
        return messages
    return [{"role": "system", "content": system}, *messages]


def _answer(fields: Fields, field: str) -> str | list[Message]:
    answer = text_or_messages(fields.get(field), field, "assistant")
    if not (answer.strip() if isinstance(answer, str) else answer):
        raise Dropped("empty completion")
    return answer

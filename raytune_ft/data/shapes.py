"""Recognises what a row holds: a document, an exchange, a preference pair or a prompt."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import regex

from raytune_ft.core.errors import InputError
from raytune_ft.data.columns import BadRow, Dropped, Fields, is_filled, plain_name
from raytune_ft.data.messages import (
    Message,
    as_json_text,
    as_messages,
    as_text,
    as_tools,
    is_turns,
    looks_like_turns,
    text_or_messages,
    turns_in,
    unpacked,
)
from raytune_ft.data.questions import (
    DIGITS,
    Counting,
    filled_template,
    input_text,
    question_of,
    question_text,
    trace_options,
)

Kind = Literal["cpt", "sft", "mcq", "preference", "feedback", "prompts"]

UNSPACED = (
    r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\u3001-\u303f\u30fc\uff01-\uff20"
)
_LAST_WORD_END = regex.compile(rf"(?r)(?= )|(?<=[\n{UNSPACED}])")


@dataclass(frozen=True)
class Prompt:
    content: str | list[Message]
    tools: list[dict[str, Any]] | None = None
    # What parts a question from its answer where no chat template does. A `prompt` column is left as it is.
    separator: str = ""
    verbatim: bool = False
    thinking: bool | None = None

    may_be_templated: ClassVar[bool] = True  # whether a text that looks like a chat template's output is taken as one


class FilledPrompt(Prompt):
    """From a source's template. Its cells stay text, whatever they look like."""

    may_be_templated = False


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
    asks = fields.first("prompt", "question", "input")
    answers = fields.first("completion", "answer") and fields.columns.get("text") is None
    if fields.has("chosen") and fields.has("rejected"):
        return "preference"
    is_trace = "completion" in fields.columns or "completion" in map(plain_name, fields.values)
    if fields.is_multiple_choice() and fields.has("answer") and not is_trace:
        return "mcq"
    if fields.has("messages") or (answers and (asks or fields.has("text"))):
        return "sft"
    if fields.has("text"):
        return "cpt"
    if asks:
        return "prompts"
    raise fields.missing("text, messages, a prompt or a question")


def document_of(fields: Fields) -> str:
    if fields.file.template:
        raise InputError("the source's `prompt` makes a question, but this stage trains on plain documents; remove it")
    if not fields.has("text"):
        raise fields.missing("a 'text' column")
    if "role" in fields.values and "text" not in fields.columns:
        raise BadRow('the row is a single message; a conversation is one row, as in {"messages": [...]}')
    text = as_text(fields.need("text"), "text")
    if not text.strip():
        raise Dropped("empty text")
    return text


def supervised_of(fields: Fields, template: str, counting: Callable[[], Counting]) -> Exchange | str:
    mapped = {field for field in fields.columns if fields.has(field)}
    fields.check_verdict()
    if "text" in mapped:
        return document_of(fields)
    if fields.has("chosen") and fields.has("rejected") and not mapped & {"messages", "completion"}:
        pair = pair_of(fields)
        return Exchange(pair.prompt, pair.chosen)
    answer = fields.first("completion", "answer")
    if answer == "answer" and not fields.lacks("completion") and "answer" not in mapped:
        answer = "completion"
    if fields.has("messages") and not mapped & {"prompt", "question", "completion", "answer"}:
        messages = as_messages(fields.need("messages"), "conversation")
        is_answered = any(message["role"] == "assistant" for message in messages)
        if not (messages and messages[-1]["role"] != "assistant" and (fields.has("completion") or not is_answered)):
            answer = None
        if answer is None:
            return Exchange(
                Prompt([], as_tools(fields.get("tools"))), _with_system(fields, _with_input(fields, messages))
            )
    if answer == "answer" and (fields.is_multiple_choice() or _lost_its_options(fields)):
        question = question_of(fields, counting)
        text = mcq_prompt(template, question.question, question.options)
        return Exchange(replace(_prompt(fields, text, " "), thinking=False), DIGITS[question.answer])
    if answer and (prompt := _explicit_prompt(fields, template) or _text_as_prompt(fields, "\n")):
        return Exchange(prompt, _answer(fields, answer))
    if fields.has("text") and not fields.first("prompt", "question", "completion", "answer"):
        return document_of(fields)
    raise fields.missing("text, messages, or a prompt and a completion")


def _lost_its_options(fields: Fields) -> bool:
    is_mark = len(str(fields.peek("answer"))) == 1
    return is_mark and not fields.lacks("options") and fields.of_file("options", Fields.is_multiple_choice) == 1


def pair_of(fields: Fields) -> Pair:
    if not (fields.has("chosen") and fields.has("rejected")):
        raise fields.missing("'chosen' and 'rejected'")
    if "verdict" in fields.columns:
        fields.check_verdict()
    chosen, rejected = _answer(fields, "chosen"), _answer(fields, "rejected")
    if chosen == rejected:
        raise Dropped("chosen and rejected are the same")
    if isinstance(chosen, list) and isinstance(rejected, list) and chosen[0]["role"] != "assistant":
        if chosen[:-1] != rejected[:-1]:
            raise BadRow("chosen and rejected should differ in their last message only")
        prompt = Prompt(_with_system(fields, _with_input(fields, chosen[:-1])), as_tools(fields.get("tools")))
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
    end = len(shared)
    while end and any(regex.match(r"\p{M}", answer, pos=end) for answer in (chosen, rejected)):
        end -= 1  # a mark stays with its letter
    return found.start() if (found := _LAST_WORD_END.search(shared[:end])) else 0


def prompt_of(fields: Fields, template: str, after_text: str = "") -> Prompt:
    """`after_text` is the separator where a `text` column is the prompt."""
    prompt = _explicit_prompt(fields, template)
    if prompt is None and fields.has("chosen") and fields.has("rejected"):
        prompt = pair_of(fields).prompt
    if (prompt := prompt or _text_as_prompt(fields, after_text)) is None:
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


def _explicit_prompt(fields: Fields, template: str | None) -> Prompt | None:
    if template and fields.is_multiple_choice():
        text = mcq_prompt(template, question_text(fields), trace_options(fields))
        return replace(_prompt(fields, text, "\n"), thinking=True)
    if fields.file.template:
        return _prompt(fields, filled_template(fields), "\n")
    field = fields.first("messages", "prompt", "question")
    if field is None:
        if not (fields.has("input") and fields.lacks("prompt", "question")):
            return None
        return _prompt(fields, _asked(fields, "input"), "\n")
    content = _asked(fields, field)
    is_gap = fields.file.is_table and fields.file.samples.get(fields.used[field])  # an empty cell is a table's null
    if not is_filled(content) and (is_gap or (field == "prompt" and "input" not in fields.columns)):
        raise Dropped("empty prompt")
    if not isinstance(content, str):
        content = _with_input(fields, content)
    elif not (field == "prompt" and _in_prompt(fields) and fields.of_file("input", _in_prompt) == 1):
        content = _and_input(fields, content)
    return _prompt(fields, content, "\n" if field == "question" else "")


def _text_as_prompt(fields: Fields, separator: str) -> Prompt | None:
    if not (fields.has("text") and fields.lacks("prompt", "question")):
        return None
    return _prompt(fields, document_of(fields), separator)


def _asked(fields: Fields, field: str) -> str | list[Message]:
    value = fields.need(field)
    if field == "messages":
        return as_messages(value, "conversation")
    if isinstance(fields.file.chosen[field], tuple):
        return input_text(fields)
    if isinstance(value, str):
        return (_holds_turns(fields, field) and turns_in(value, field)) or value
    if isinstance(value, dict) and not is_turns(value):
        return as_json_text(value, field)
    return text_or_messages(value, field, "user")


def _holds_turns(fields: Fields, field: str) -> bool:
    """Whether text in this column stands for messages: a table has no other way to hold them."""
    return field == "messages" or fields.file.is_table or fields.of_file(field, _asks_in_turns) > 0.5


def _asks_in_turns(fields: Fields) -> bool:
    return bool(turns_in(fields.peek(fields.first("prompt", "question") or "input"), "prompt"))


def _in_prompt(fields: Fields) -> bool:
    """A finished prompt often stands beside the context that it was made from."""
    return fields.has("input") and "input" not in fields.columns and input_text(fields) in str(fields.peek("prompt"))


def _and_input(fields: Fields, question: str) -> str:
    return "\n\n".join(part for part in (question, input_text(fields)) if part.strip())


def _with_input(fields: Fields, messages: list[Message]) -> list[Message]:
    """Where it belongs in a conversation is no given, so it joins the user's first message only if `columns:` asks."""
    if "input" not in fields.columns or not is_filled(fields.peek("input")):
        return messages
    first = next((message for message in messages if message["role"] == "user"), None)
    return [one | {"content": _and_input(fields, one["content"])} if one is first else one for one in messages]


def _prompt(fields: Fields, content: str | list[Message], separator: str) -> Prompt:
    if not (content.strip() if isinstance(content, str) else content):
        raise Dropped("empty prompt")
    tools = as_tools(fields.get("tools"))
    asked = [{"role": "user", "content": content}] if isinstance(content, str) else content
    messages = _with_system(fields, _history(fields) + asked)
    kind = FilledPrompt if fields.file.template else Prompt
    return kind(messages if tools or len(messages) > len(asked) else content, tools, separator)


def _history(fields: Fields) -> list[Message]:
    history = unpacked(fields.get("history"), "history") or []
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        roles = ("user", "assistant")
        history = [{"role": role, "content": text} for pair in history for role, text in zip(roles, pair, strict=True)]
    return as_messages(history, "history")


def _with_system(fields: Fields, messages: list[Message]) -> list[Message]:
    if not is_filled(system := fields.get("system")):
        return messages
    system = as_text(system, "system prompt")
    if not messages or messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    if system.strip() not in messages[0]["content"]:
        if fields.file.system:
            raise BadRow("the conversation has a system prompt, and the source's `system` is another")
        raise BadRow(
            f"the conversation has a system prompt, and '{fields.used['system']}' holds another; "
            "`columns: {system: null}` keeps the conversation's"
        )
    return messages


def _answer(fields: Fields, field: str) -> str | list[Message]:
    value = fields.need(field)
    if isinstance(value, str):
        answer = _answer_in_text(fields, field, value)
    elif is_turns(value) or (isinstance(value, list) and fields.of_file(field, _wraps_one_text) == 1):
        answer = text_or_messages(value, field, "assistant")
    else:
        answer = as_json_text(value, field)
    if not (answer.strip() if isinstance(answer, str) else answer):
        raise Dropped("empty completion")
    return answer


def _answer_in_text(fields: Fields, field: str, text: str) -> str | list[Message]:
    """An answer that reads like messages stays text, unless the file writes its conversations as text throughout."""
    if not looks_like_turns(text) or fields.file.template:
        return text
    asks = fields.first("messages", "prompt", "question")
    written = fields.peek(asks) if asks else None
    if asks and looks_like_turns(written) and _holds_turns(fields, asks):
        return turns_in(text, field) or text
    if field in ("chosen", "rejected") and fields.of_file(field, _is_pair_of_turns) > 0.5:
        return turns_in(text, field) or text
    return text


def _is_pair_of_turns(fields: Fields) -> bool:
    chosen, rejected = (turns_in(fields.peek(field), field) for field in ("chosen", "rejected"))
    return bool(chosen and rejected and (fields.file.is_table or chosen[:-1] == rejected[:-1] != []))


def _wraps_one_text(fields: Fields) -> bool:
    """Whether the row's answers are messages or `["text"]`, and not lists that should be written as JSON."""
    values = [fields.peek(field) for field in (fields.first("completion", "answer") or "chosen", "chosen", "rejected")]
    lists = [value for value in values if isinstance(value, list) and not is_turns(value)]
    return all(len(value) < 2 and all(isinstance(item, str) for item in value) for value in lists)

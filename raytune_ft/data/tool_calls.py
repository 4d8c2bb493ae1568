"""Reads the tool calls in a model's answer, and writes their results after it, both as its training rows have them."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from raytune_ft.core.errors import InputError
from raytune_ft.data.chat import Renderer
from raytune_ft.data.columns import BadRow
from raytune_ft.data.json_files import is_too_deep
from raytune_ft.data.messages import Message
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.shapes import Prompt
from raytune_ft.data.template import ASSISTANT, Tools, shared_length
from raytune_ft.data.tool_turns import USER
from raytune_ft.models.turns import answer_end_ids

_OPENING, _CLOSING = "<tool_call>", "</tool_call>"
_CALL_TAG = re.compile(r"<[^<>/]*(?:tool|call)[^<>]*>|\[TOOL\w*\]", re.IGNORECASE)
_VALUE = "Zq7value"
_FUNCTION = {"name": "Zq7call", "arguments": {"a": _VALUE}}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": ["a"]}
_TOOLS = [{"type": "function", "function": {"name": "Zq7call", "description": "a", "parameters": _PARAMETERS}}]


class CallFormat:
    """A template with a place for calls is read by a Transformers response template, and any other as tagged JSON."""

    def __init__(self, tokenizer: Any, rendering: Rendering) -> None:
        self._tokenizer, self.renderer = tokenizer, Renderer(tokenizer, rendering)
        ends = answer_end_ids(tokenizer, None)
        special = {at: token.content for at, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._unwritten = {*ends, *(at for at, token in special.items() if token not in (_OPENING, _CLOSING))}
        [sample] = self._pieces([_calling([_FUNCTION])], _TOOLS)
        tokens = self.renderer.tokens(sample, plain=False)
        start = tokens.trained.index(True)
        self._tag = next(iter(_CALL_TAG.findall(sample[1][0])), None)
        self._template = self._working_template(tokens.ids[:start], tokens.ids[start:])

    def parse(self, prompt_ids: list[int], ids: list[int], tools: Tools) -> Message | None:
        """The assistant's message, with `tool_calls` if it makes any. None for a call that can't be read."""
        message = self._parsed(self._template, prompt_ids, ids, tools)
        if message and "tool_calls" not in message and self._tag:
            said = self._tokenizer.decode(ids).rpartition("</think>")[2]
            return None if self._tag in said else message
        return message

    def result_ids(self, results: list[Message], tools: Tools) -> list[int]:
        """From the end of a turn with calls to the start of the next answer. No result can spell a control token."""
        calling = _calling([_FUNCTION | {"name": result["name"] or "unknown"} for result in results])
        for call, result in zip(calling["tool_calls"], results, strict=True):
            call |= {"id": result["tool_call_id"]} if "tool_call_id" in result else {}
        sequences = self._pieces([calling, *results, ASSISTANT], tools)
        turn, following = sequences[0][1][0], "".join(text for text, _ in sequences[-1][:-1])
        # Found by the last argument, since a template may write a turn otherwise once another follows it.
        ending, after = turn.rpartition(_VALUE)[2], following.split(_VALUE, turn.count(_VALUE))[-1]
        return self.renderer.continuation(turn, after[shared_length(ending, after) :])

    def _pieces(self, messages: list[Message], tools: Tools) -> Any:
        try:
            return self.renderer.pieces(Prompt([USER], tools), messages)[0]
        except BadRow as fault:
            raise InputError(f"tool calls can't be written for this model: {fault}") from fault

    def _working_template(self, prompt_ids: list[int], ids: list[int]) -> dict[str, Any] | None:
        """The first way that reads back a call as training writes it. None stands for tagged JSON."""
        for template in self._response_templates():
            message = self._parsed(template, prompt_ids, ids, _TOOLS) or {}
            if [call["function"] for call in message.get("tool_calls", ())] == [_FUNCTION]:
                return template
        raise InputError(
            "this chat template writes tool calls in a form that neither the tokenizer nor TRL can parse: "
            f"{self._tokenizer.decode(ids)!r}. Give the tokenizer a `response_template`, or set model.chat_template"
        )

    def _response_templates(self) -> Iterator[dict[str, Any] | None]:
        if not self.renderer.writes_calls(_TOOLS):
            yield None
            return
        from trl import chat_template_utils as known

        if own := getattr(self._tokenizer, "response_template", None):
            yield own
        with suppress(ValueError):
            yield known.add_response_schema(
                SimpleNamespace(chat_template=self._tokenizer.chat_template)
            ).response_template
        # TRL knows a chat template by its exact text, which a fine-tune or an export has often changed.
        yield from (each for each in vars(known).values() if isinstance(each, dict) and "start_anchor" in each)
        yield None

    def _parsed(self, template: Any, prompt_ids: list[int], ids: list[int], tools: Tools) -> Message | None:
        try:
            if template is None:
                message = _tagged_json(self._tokenizer.decode([at for at in ids if at not in self._unwritten]))
            else:
                message = self._tokenizer.parse_response(ids, template, prefix=prompt_ids, tools=tools)
            calls = [as_call(call) for call in message.pop("tool_calls", None) or ()]
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):  # the model may write anything
            return None
        content = (message.get("content") or "").removesuffix(self.renderer.eos)
        return message | {"role": "assistant", "content": content} | ({"tool_calls": calls} if calls else {})


def as_call(given: Any) -> dict[str, Any]:
    """Raises ValueError unless it names a function and its arguments. They are read as JSON, and never evaluated."""
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or not name:
        raise ValueError("a call needs a name")
    arguments = function.get("arguments") or {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict) or is_too_deep(arguments):
        raise ValueError("a call's arguments are an object")
    json.dumps([name, arguments], allow_nan=False, ensure_ascii=False).encode()  # no NaN, and no half of a character
    kept = {"id": str(given["id"])} if given.get("id") else {}
    return kept | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _tagged_json(text: str) -> Message:
    """A call inside a thought is only thought of."""
    start = len(thought[0]) if (thought := re.match(r"\s*<think>.*?</think>", text, re.DOTALL)) else 0
    said, rest = text[:start], text[start:]
    calls: list[Any] = []
    while _OPENING in rest:
        before, _, rest = rest.partition(_OPENING)
        call, end = json.JSONDecoder().raw_decode(rest := rest.lstrip())
        if not (rest := rest[end:].lstrip()).startswith(_CLOSING):
            raise ValueError("the call is not closed")
        said, calls, rest = said + before, [*calls, call], rest.removeprefix(_CLOSING)
    return {"content": (said + rest).strip() if calls else text, "tool_calls": calls}


def _calling(functions: list[dict[str, Any]]) -> Message:
    calls = [{"type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls}

"""Brings tool calls and their results to the form that a chat template can write.

Where it has no place for them they become text: in Python for training, and alike in Jinja for a served model.
"""

import json
from collections.abc import Callable
from functools import cached_property
from itertools import takewhile
from typing import Any

from raytune_ft.core.digests import digest_of
from raytune_ft.data.messages import Message

Call = dict[str, Any]

WRITES_TOOLS = "the chat template has no place for tools, so they are written as JSON in <tool_call> and <tools> tags"
ONE_CALL = "the chat template takes one tool call a turn, so parallel calls are trained one after another"
LOSES_TEXT = "the chat template has no place for text beside a tool call, so only the call is trained"
_ID_LENGTH = 9  # Mistral's rule, and the only one known
USER: Message = {"role": "user", "content": "Zq7user"}
_JINJA_TURNS = r"""
{%- set as_text = namespace(needed=false, messages=[], role='', content='') %}
{%- for m in messages %}
    {%- if m.role == 'tool' or m.tool_calls %}{%- set as_text.needed = true %}{%- endif %}
{%- endfor %}
{%- if as_text.needed %}
    {%- for m in messages %}
        {%- set as_text.role = m.role %}
        {%- set as_text.content = m.content or '' %}
        {%- if m.role == 'tool' %}
            {%- set as_text.role = 'user' %}
            {%- set as_text.content = '<tool_response>\n' ~ as_text.content ~ '\n</tool_response>' %}
        {%- endif %}
        {%- for call in (m.tool_calls if calls_as_text and m.tool_calls else []) %}
            {%- set given = call.function.arguments %}
            {%- set as_text.content = as_text.content ~ ('\n' if as_text.content else '')
                ~ '<tool_call>\n{"name": ' ~ (call.function.name | tojson)
                ~ ', "arguments": ' ~ (given if given is string else given | tojson) ~ '}\n</tool_call>' %}
        {%- endfor %}
        {%- if merges_turns and as_text.messages and as_text.messages[-1].role == as_text.role %}
            {%- set as_text.content = as_text.messages[-1].content ~ '\n' ~ as_text.content %}
            {%- set as_text.messages = as_text.messages[:-1] %}
        {%- endif %}
        {%- set as_text.messages = as_text.messages + [
            m if m.tool_calls and not calls_as_text else {'role': as_text.role, 'content': as_text.content}] %}
    {%- endfor %}
    {%- set messages = as_text.messages %}
{%- endif %}"""
_JINJA_SCHEMAS = r"""
{%- if tools %}
    {%- set listed = namespace(text='<tools>\n') %}
    {%- for tool in tools %}{%- set listed.text = listed.text ~ (tool | tojson) ~ '\n' %}{%- endfor %}
    {%- set opening = listed.text ~ '</tools>\n\n' ~ messages[0].content %}
    {%- set messages = [{'role': messages[0].role, 'content': opening}] + messages[1:] %}
{%- endif %}"""


class ToolRules:
    """What a template does with calls, found by trying it. `write` gives its output, or "" where it refuses."""

    def __init__(self, write: Callable[[list[Message]], str], notes: set[str]) -> None:
        self._write, self._notes = write, notes

    def fitted(self, messages: list[Message]) -> list[Message]:
        fitted: list[Message] = []
        at = 0
        while at < len(messages):
            if messages[at].get("tool_calls"):
                results = list(takewhile(lambda message: message["role"] == "tool", messages[at + 1 :]))
                fitted += self._round(messages[at], results, at)
                at += len(results)
            else:
                fitted.append(messages[at])
            at += 1
        if not (self.writes_calls and self.writes_results):
            self._notes.add(WRITES_TOOLS)
            fitted = [_result_as_text(message) for message in fitted]
        if not self.writes_calls:
            fitted = [_calls_as_text(message) for message in fitted]
        return [self._fitted_text(message) for message in (_alternating(fitted) if self.alternates else fitted)]

    def sample(self, **more: Any) -> list[Message]:
        """A question and a call, in the form that the template takes."""
        return [USER, self._calling(_call(1), **more)]

    def _round(self, message: Message, results: list[Message], place: int) -> list[Message]:
        """One turn of calls, with its results."""
        calls = message["tool_calls"]
        owners = _owners(calls, results)
        answered = list(zip(owners, results, strict=True))
        if not (self.writes_calls and self._writes_ids and self._takes_several):  # only its place says whose it is
            answered.sort(key=lambda pair: len(calls) if pair[0] is None else pair[0])
        if not self.writes_calls:
            return [message, *(result for _, result in answered)]
        calls = [self._fitted_call(call, [place, number]) for number, call in enumerate(calls)]
        answered = [(owner, result if owner is None else _linked(result, calls[owner])) for owner, result in answered]
        if len(calls) == 1 or self._takes_several:
            return [message | {"tool_calls": calls}, *(result for _, result in answered)]
        self._notes.add(ONE_CALL)
        wordless = {key: value for key, value in message.items() if key != "reasoning_content"} | {"content": ""}
        turns = []
        for number, call in enumerate(calls):
            turns.append((wordless if number else message) | {"tool_calls": [call]})
            turns += [result for owner, result in answered if owner == number]
        return turns + [result for owner, result in answered if owner is None]

    def _fitted_call(self, call: Call, place: list[int]) -> Call:
        given = str(call.get("id", ""))
        if not (len(given) == _ID_LENGTH and given.isalnum()) and self._needs_id(given):
            call = call | {"id": digest_of([place, call])[:_ID_LENGTH]}
        return _with_arguments_as_json(call) if self._wants_json else call

    def _needs_id(self, given: str) -> bool:
        return not (self._takes_any_id if given else self._takes_no_id)

    def _fitted_text(self, message: Message) -> Message:
        if not (message.get("tool_calls") and message["content"].strip()):
            return message
        if not self._writes_text:
            if message["content"].rpartition("</think>")[2].strip():
                self._notes.add(LOSES_TEXT)
        elif message.get("reasoning_content") and not self._takes_text_and_reasoning:
            # gpt-oss writes either of them as the analysis before the call.
            analysis = _joined(message["reasoning_content"], message["content"])
            return message | {"content": "", "reasoning_content": analysis}
        return message

    @cached_property
    def writes_calls(self) -> bool:
        return "Zq7call1" in self._write(self.sample())

    @cached_property
    def writes_reasoning(self) -> bool:
        return "Zq7thought" in self._write(self.sample(reasoning_content="Zq7thought"))

    @cached_property
    def _wants_json(self) -> bool:
        """Some templates join the arguments to other text, and fail on a mapping."""
        return "Zq7call1" not in self._write([USER, {"role": "assistant", "content": "", "tool_calls": [_call(1)]}])

    @cached_property
    def writes_results(self) -> bool:
        return "Zq7result1" in self._write([*self.sample(), _result(1)])

    @cached_property
    def _writes_ids(self) -> bool:
        return self._write([*self.sample(), _result(1)]).count(_call(1)["id"]) > 1

    @cached_property
    def _takes_several(self) -> bool:
        written = self._write([USER, self._calling(_call(1), _call(2))])
        return "Zq7call1" in written and "Zq7call2" in written

    @cached_property
    def _takes_any_id(self) -> bool:
        return self._takes_round(_call(1) | {"id": "call_1"})

    @cached_property
    def _takes_no_id(self) -> bool:
        return self._takes_round({key: value for key, value in _call(1).items() if key != "id"})

    @cached_property
    def _writes_text(self) -> bool:
        return "Zq7text" in self._write(self.sample(content="Zq7text"))

    @cached_property
    def _takes_text_and_reasoning(self) -> bool:
        both = self._write(self.sample(content="Zq7text", reasoning_content="Zq7thought"))
        return not self.writes_reasoning or ("Zq7text" in both and "Zq7thought" in both)

    @cached_property
    def alternates(self) -> bool:
        return not self._write([USER, USER])

    def _takes_round(self, call: Call) -> bool:
        results = [_linked({"role": "tool", "content": "Zq7result"}, call)] if self.writes_results else []
        return "Zq7call1" in self._write([USER, self._calling(call), *results])

    def _calling(self, *calls: Call, **more: Any) -> Message:
        given = [_with_arguments_as_json(call) if self._wants_json else call for call in calls]
        return {"role": "assistant", "content": "", "tool_calls": given, **more}


def tool_preamble(rules: ToolRules, *, keeps_tools: bool) -> str:
    """Jinja to put before the template. It leaves a conversation without tools as it is."""
    flags = f"{{%- set calls_as_text = {not rules.writes_calls} %}}{{%- set merges_turns = {rules.alternates} %}}"
    turns = "" if rules.writes_calls and rules.writes_results else flags.lower() + _JINJA_TURNS
    return turns + ("" if keeps_tools else _JINJA_SCHEMAS)


def with_tools_as_text(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    listed = "\n".join(["<tools>", *(json.dumps(tool, ensure_ascii=False) for tool in tools), "</tools>"])
    first, *rest = messages  # not a system message of its own, which some templates refuse
    return [first | {"content": f"{listed}\n\n{first['content']}"}, *rest]


def _owners(calls: list[Call], results: list[Message]) -> list[int | None]:
    """The place of the call that each result answers: by its id, else by its name, else in order."""
    owners: list[int | None] = [None] * len(results)
    tests: tuple[Callable[[Call, Message], bool], ...] = (
        lambda call, result: "id" in call and call["id"] == result.get("tool_call_id"),
        lambda call, result: call["function"]["name"] == result.get("name"),
        lambda call, result: len(results) >= len(calls),  # one result may answer several calls
    )
    for belongs in tests:
        for at, result in enumerate(results):
            if owners[at] is None:
                free = (number for number in range(len(calls)) if number not in owners)
                owners[at] = next((number for number in free if belongs(calls[number], result)), None)
    return owners


def _linked(result: Message, call: Call) -> Message:
    """Templates find a result's function by its `name` or its `tool_call_id`, and rows often have only one."""
    return {"name": call["function"]["name"]} | result | ({"tool_call_id": call["id"]} if "id" in call else {})


def _with_arguments_as_json(call: Call) -> Call:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _result_as_text(message: Message) -> Message:
    if message["role"] != "tool":
        return message
    return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}


def _calls_as_text(message: Message) -> Message:
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", [])]
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"content": _joined(message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls))}


def _alternating(messages: list[Message]) -> list[Message]:
    """Neighbours of one role become one turn, as several results or a remark and a call must."""
    merged = messages[:1]
    for message in messages[1:]:
        last = merged[-1]
        alike = (last["role"], last.get("weight") == 0) == (message["role"], message.get("weight") == 0)
        if alike and last["role"] in ("user", "assistant") and not last.get("tool_calls"):
            texts = {key: _joined(last.get(key), message.get(key)) for key in ("content", "reasoning_content")}
            merged[-1] = last | message | {key: text for key, text in texts.items() if text}
        else:
            merged.append(message)
    return merged


def _joined(*texts: str | None) -> str:
    return "\n".join(filter(None, texts))


def _call(number: int) -> Call:
    function = {"name": f"Zq7call{number}", "arguments": {"a": "b"}}
    return {"id": f"Zq7ident{number}", "type": "function", "function": function}


def _result(number: int) -> Message:
    return _linked({"role": "tool", "content": f"Zq7result{number}"}, _call(number))

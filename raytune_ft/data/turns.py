"""Finds the assistant's turns in the output of any chat template, with or without generation markers."""

import json
import os
import re
from functools import cached_property
from typing import Any

from raytune_ft.data.columns import BadRow
from raytune_ft.data.messages import Message

Tools = list[dict[str, Any]] | None

PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}"
    "{{ eos_token if m.role == 'assistant' and eos_token else '' }}{{ '\n\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)
PROBE = "Zq7probe"
_USER: Message = {"role": "user", "content": "Zq7user"}
_ASSISTANT: Message = {"role": "assistant", "content": PROBE}
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_OPEN_THOUGHT = re.compile(r"(<[\w:]*think\w*>|\[THINK\])\s*$")

DISAGREES = (
    "the chat template's generation prompt disagrees with the row about thinking, so the row is trained as the "
    "template writes it; check `template_options`"
)
LOSES_REASONING = "the chat template leaves out `reasoning_content`; put the reasoning in the content to train on it"
WRITES_TOOLS = "the chat template has no place for tools, so they are written as JSON in <tool_call> and <tools> tags"


class Template:
    """A chat template with its options. What is worth a warning is added to `notes`."""

    def __init__(self, tokenizer: Any, source: str | None, options: dict[str, Any], notes: set[str]) -> None:
        self._tokenizer, self._source, self._options, self._notes = tokenizer, source, options, notes

    def prompt(self, messages: list[Message], tools: Tools) -> str:
        return self._render(messages, tools, generation=True)

    def turn(self, history: list[Message], message: Message, tools: Tools) -> tuple[str, str]:
        """What the model is given before this turn, and what it should write, up to the token that ends the turn."""
        prompt, whole = self.prompt(history, tools), self._render([*history, message], tools)
        thought, closed, _ = message["content"].partition("</think>")
        inline = thought.strip().removeprefix("<think>").strip() if closed else ""
        reasoning = inline or message.get("reasoning_content", "").strip()
        opened = _OPEN_THOUGHT.search(prompt[-40:])
        if reasoning and reasoning not in whole[_shared_length(prompt, whole) :]:
            if inline and not message.get("tool_calls"):  # some templates strip it even from the last turn
                content = message["content"].removeprefix(opened[1]).lstrip() if opened else message["content"]
                return prompt, self._ended(content + self._closer, message)
            self._notes.add(LOSES_REASONING)
        if whole.startswith(prompt):
            return prompt, self._ended(whole[len(prompt) :], message)
        # The template writes what comes before a finished turn differently from a generation prompt.
        head = self._render([*history, _ASSISTANT], tools).partition(PROBE)[0]
        start = _shared_length(head if prompt.endswith(" ") else head.rstrip(" "), whole)
        if reasoning or opened:
            self._notes.add(DISAGREES)
            prompt = whole[:start]
        return prompt, self._ended(whole[start:], message)

    def wraps(self, text: str) -> bool:
        """Whether the text has been through the template already."""
        return text.lstrip().startswith(self._openings)

    @cached_property
    def _openings(self) -> tuple[str, ...]:
        head = self.prompt([_USER], None).partition(_USER["content"])[0].strip()
        bare = head.removeprefix(self._tokenizer.bos_token or "").strip()
        return tuple(filter(None, [head, bare, *(token for token in self._added_tokens if token in head)]))

    @cached_property
    def _added_tokens(self) -> list[str]:
        tokens = [token.content for token in self._tokenizer.added_tokens_decoder.values()]
        return sorted((token for token in tokens if token.strip()), key=len, reverse=True)

    def _ended(self, turn: str, message: Message) -> str:
        eos = self._tokenizer.eos_token or ""
        if not self._closer.strip():
            # No mark ends a turn here: the model stops by opening the next one, or else with EOS.
            following = self._before("tool" if message.get("tool_calls") and self._keeps_calls else "user")
            mark = next((token for token in self._added_tokens if following.lstrip().startswith(token)), None)
            return turn + following[len(self._closer) :].partition(mark)[0] + mark if mark else turn.rstrip() + eos
        first_tag = re.match(r"\s*<[^<>]+>", self._closer)
        if first_tag and not self._before("user").startswith(self._closer.rstrip()):
            turn = turn.removesuffix(self._closer[first_tag.end() :])  # the rest ends the conversation, not the turn
        return turn.rstrip()

    @cached_property
    def _closer(self) -> str:
        _, found, closer = self._render([_USER, _ASSISTANT], None).partition(PROBE)
        if not found:
            raise BadRow("the chat template doesn't write the assistant's content")
        return closer

    def _before(self, role: str) -> str:
        return self._before_user if role == "user" else self._between(role)

    @cached_property
    def _before_user(self) -> str:
        return self._between("user")

    def _between(self, role: str) -> str:
        text = self._apply([_USER, _ASSISTANT, {"role": role, "content": "Zq7next"}], None, False)
        return text.partition(PROBE)[2].partition("Zq7next")[0]

    def _render(self, messages: list[Message], tools: Tools, generation: bool = False) -> str:
        tools = tools or self._options.get("tools")
        if (
            any(message.get("tool_calls") or message["role"] == "tool" for message in messages)
            and not self._keeps_calls
        ):
            self._notes.add(WRITES_TOOLS)
            messages = [_with_calls_as_text(message) for message in messages]
        if any(_THOUGHT.match(message["content"]) for message in messages) and self._tags_reasoning:
            messages = [_with_reasoning_apart(message) for message in messages]
        if tools and not self._keeps_tools:
            self._notes.add(WRITES_TOOLS)
            messages, tools = _with_tools_as_text(messages, tools), None
        return self._apply(messages, tools, generation)

    def _apply(self, messages: list[Message], tools: Tools, generation: bool) -> str:
        try:
            options = self._options | {"tools": tools, "add_generation_prompt": generation}
            return self._tokenizer.apply_chat_template(messages, chat_template=self._source, tokenize=False, **options)
        except Exception as error:  # a template is a program, and can raise anything
            raise BadRow(f"the chat template refuses this conversation: {error}") from error

    @cached_property
    def _tags_reasoning(self) -> bool:
        """Such a template would put a second, empty thought before one that stands in the content."""
        written = self._apply([_USER, _ASSISTANT | {"reasoning_content": "Zq7thought"}], None, False)
        return "</think>" in written.partition("Zq7thought")[2]

    @cached_property
    def _keeps_calls(self) -> bool:
        call = {"id": "abcdef123", "type": "function", "function": {"name": PROBE, "arguments": {"a": 1}}}
        return self._writes_probe([_USER, {"role": "assistant", "content": "", "tool_calls": [call]}], None)

    @cached_property
    def _keeps_tools(self) -> bool:
        parameters = {"type": "object", "properties": {"a": {"type": "integer", "description": "a"}}, "required": []}
        tool = {"type": "function", "function": {"name": PROBE, "description": "a", "parameters": parameters}}
        return self._writes_probe([_USER], [tool])

    def _writes_probe(self, messages: list[Message], tools: Tools) -> bool:
        try:
            return PROBE in self._apply(messages, tools, False)
        except BadRow:
            return False


def _shared_length(one: str, other: str) -> int:
    """The length of the common start, less any tag that it would cut in two."""
    shared = one if other.startswith(one) else os.path.commonprefix([one, other])  # noqa: RUF071 (not paths)
    half_tag = shared != one and re.search(r"[<\[][^\s<>\[\]]*$", shared[-40:])
    return len(shared) - (len(half_tag[0]) if half_tag else 0)


def _with_reasoning_apart(message: Message) -> Message:
    thought = _THOUGHT.match(message["content"])
    if not thought or message["role"] != "assistant" or message.get("reasoning_content"):
        return message
    return message | {"reasoning_content": thought[1].strip(), "content": message["content"][thought.end() :]}


def _with_calls_as_text(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", [])]
    parts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"content": "\n".join(filter(None, parts))}


def _with_tools_as_text(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    listed = "\n".join(["<tools>", *(json.dumps(tool, ensure_ascii=False) for tool in tools), "</tools>"])
    first, *rest = messages  # not a system message of its own, which some templates refuse
    return [first | {"content": f"{listed}\n\n{first['content']}"}, *rest]

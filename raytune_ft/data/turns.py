"""Finds the assistant's turns in the output of any chat template, with or without generation markers."""

import os
import re
from functools import cached_property, partial
from typing import Any

from raytune_ft.data.columns import BadRow
from raytune_ft.data.messages import Message
from raytune_ft.data.rendering_settings import Reasoning
from raytune_ft.data.tool_preamble import tool_preamble
from raytune_ft.data.tool_turns import WRITES_TOOLS, ToolRules, with_tools_as_text

Tools = list[dict[str, Any]] | None

PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}"
    "{{ eos_token if m.role == 'assistant' and eos_token else '' }}{{ '\n\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)
PROBE = "Zq7probe"
_USER: Message = {"role": "user", "content": "Zq7user"}
_ASSISTANT: Message = {"role": "assistant", "content": PROBE}
_SYSTEM: Message = {"role": "system", "content": "Zq7system"}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": []}
_TOOL = {"type": "function", "function": {"name": PROBE, "description": "a", "parameters": _PARAMETERS}}
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_OPEN_THOUGHT = re.compile(r"(<[\w:]*think\w*>|\[THINK\])\s*$")
_CLOSED_THOUGHT = re.compile(r"(</[\w:]*think\w*>|\[/THINK\]|thought\s*<[^<>]+>)\s*$")
_THINKING_ON = ("enable_thinking: true", "thinking_mode: thinking", "thinking: true")

NO_REASONING = (
    "the chat template has no place for this turn's reasoning_content. In the stage, write `reasoning: inline` to "
    "train it in <think> tags before the answer, or `reasoning: drop` to leave it out"
)
THINKING_OFF = (
    "this turn has reasoning, but the chat template prompts the model to answer without any. In the stage, write "
    "`template_options: {%s}` to train it, or `reasoning: drop` to leave it out"
)


class Template:
    """A chat template with its options. What is worth a warning is added to `notes`."""

    def __init__(
        self, tokenizer: Any, source: str | None, options: dict[str, Any], reasoning: Reasoning, notes: set[str]
    ) -> None:
        self._tokenizer, self._source, self._options = tokenizer, source, options
        self._reasoning, self._notes = reasoning, notes
        # A tokenizer may have a second template, which is taken where there are tools.
        self._rules = ToolRules(self._tried, notes)
        self._rules_with_tools = ToolRules(partial(self._tried, tools=[_TOOL]), notes)

    def fitted(self, messages: list[Message], tools: Tools) -> list[Message]:
        """The conversation in a form that the template writes whole. `prompt` and `turn` take it so."""
        messages = [self._fitted_role(message, place) for place, message in enumerate(messages)]
        if any(message.get("tool_calls") or message["role"] == "tool" for message in messages):
            messages = self._tool_rules(tools).fitted(messages)
        return [self._fitted_reasoning(message, tools) for message in messages]

    def prompt(self, messages: list[Message], tools: Tools) -> str:
        return self._render(messages, tools, generation=True)

    def turn(self, history: list[Message], message: Message, tools: Tools) -> tuple[str, str]:
        """What the model is given before this turn, and what it should write, up to the token that ends the turn."""
        prompt, whole = self.prompt(history, tools), self._render([*history, message], tools)
        content, written = message["content"], whole[_shared_length(prompt, whole) :]
        thought, closed, _ = content.partition("</think>")
        inline = thought.strip().removeprefix("<think>").strip() if closed else ""
        apart = message.get("reasoning_content", "").strip()
        if (inline or apart) and _CLOSED_THOUGHT.search(prompt[-40:]):
            return self.turn(history, self._without_reasoning(message), tools)
        if apart and apart != inline and written.count(apart) <= content.count(apart) and self._reasoning != "drop":
            raise BadRow(NO_REASONING)
        if inline and inline not in written:
            return prompt, self._ended(self._with_stripped_thought(prompt, history, message, tools), message)
        turn = (
            whole[len(prompt) :] if whole.startswith(prompt) else self._written_after(prompt, history, message, tools)
        )
        return prompt, self._ended(turn, message)

    def _with_stripped_thought(self, prompt: str, history: list[Message], message: Message, tools: Tools) -> str:
        """The turn, where the template strips a <think> block even from the last one."""
        content, opened = message["content"], _OPEN_THOUGHT.search(prompt[-40:])
        content = content.lstrip().removeprefix(opened[1]).lstrip() if opened else content
        if not message.get("tool_calls"):
            return content + self._closer
        answer = content.partition("</think>")[2].lstrip()
        calls = self._written_after(prompt, history, message | {"content": answer}, tools)
        if self._reasoning == "drop":
            return calls
        return content.removesuffix(answer) + (calls.partition("</think>")[2].lstrip() if opened else calls)

    def _written_after(self, prompt: str, history: list[Message], message: Message, tools: Tools) -> str:
        """The turn, where the template writes what comes before a finished turn differently from a prompt."""
        whole = self._render([*history, message], tools)
        # Earlier turns may be rewritten, as gpt-oss drops their analysis: then compare only what follows them.
        marked = [*history[:-1], history[-1] | {"content": history[-1]["content"] + "Zq7last"}]
        _, found, header = self.prompt(marked, tools).rpartition("Zq7last")
        after = self._render([*marked, message], tools).rpartition("Zq7last")[2]
        if found and after.startswith(header) and whole.endswith(after[len(header) :]):
            return after[len(header) :]
        head = self._render([*history, _ASSISTANT], tools).rpartition(PROBE)[0]
        turn = whole[_shared_length(head if prompt.endswith(" ") else head.rstrip(" "), whole) :]
        if not (opened := _OPEN_THOUGHT.search(prompt[-40:])):
            return turn
        closing = f"{opened[1][0]}/{opened[1][1:]}"
        if closing in turn:
            return turn.lstrip().removeprefix(opened[1]).lstrip()
        # The prompt opens a thought and the turn has none, so the model learns to close it at once.
        return (head[head.rindex(closing) :] if head.rstrip().endswith(closing) else f"\n{closing}\n\n") + turn

    def _without_reasoning(self, message: Message) -> Message:
        if self._reasoning != "drop":
            raise BadRow(THINKING_OFF % next(filter(self._is_read, _THINKING_ON), _THINKING_ON[0]))
        others = {key: value for key, value in message.items() if key != "reasoning_content"}
        return others | {"content": message["content"].rpartition("</think>")[2].lstrip()}

    def _is_read(self, option: str) -> bool:
        return self.reads(option.partition(":")[0])

    def _fitted_role(self, message: Message, place: int) -> Message:
        if message["role"] == "developer" and not self._writes_developer:
            message = message | {"role": "system"}
        instructs = message["role"] == "system" and message["content"].strip()
        if instructs and (self._drops_later_system if place else self._drops_system):
            which = "after the first message" if place else "at all"
            raise BadRow(f"the chat template writes no system message {which}; put its text in a user's turn")
        return message

    def _fitted_reasoning(self, message: Message, tools: Tools) -> Message:
        reasoning = message.get("reasoning_content", "").strip()
        if not reasoning or message["role"] != "assistant" or self._reasoning == "drop":
            return message
        if self._tool_rules(tools).writes_reasoning if message.get("tool_calls") else self._writes_reasoning:
            return message
        # A template that knows <think> tags, as DeepSeek-R1's does, expects the reasoning in the content.
        if (self._reasoning != "inline" and "</think>" not in self._text) or "</think>" in message["content"]:
            return message
        others = {key: value for key, value in message.items() if key != "reasoning_content"}
        return others | {"content": f"<think>\n{reasoning}\n</think>\n\n{message['content']}"}

    def wraps(self, text: str, *, is_prompt: bool) -> bool:
        """Whether the text has been through the template already: it opens a turn, and gets as far as an answer."""
        text = text.strip()
        if not (text.startswith(self._openings) or self._without_bos(text).startswith(self._openings)):
            return False
        header, space, closer = self._around_answer
        if not is_prompt:
            return header in text
        # After a prompt's last header comes nothing, or the start of an answer. A question about markers goes on.
        rest = text.rpartition(header)[2] if header else ""
        goes_on = (rest.startswith(" ") and not space) or bool(closer and closer in rest)
        return text.endswith(closer or ()) or (header in text and not goes_on)

    def tool_preamble(self) -> str:
        """What makes the template itself write tools as `fitted` does. Empty where it has a place for all of them."""
        rules = self._tool_rules([_TOOL])
        return tool_preamble(
            schemas=not self._keeps_tools,
            calls=not rules.writes_calls,
            results=not rules.writes_results,
            alternates=rules.alternates,
        )

    def reads(self, variable: str) -> bool:
        return bool(re.search(rf"\{{[{{%](?:(?![}}%]\}}).)*?(?<![\w.]){re.escape(variable)}\b", self._text, re.DOTALL))

    @cached_property
    def thinks(self) -> bool:
        return self._writes_reasoning or bool(_OPEN_THOUGHT.search(self._tried([_USER], generation=True)[-40:]))

    @cached_property
    def ends_in_text(self) -> bool:
        """Whether turns end in ordinary characters, at which generation can't stop."""
        return bool(self._closer.strip()) and not any(token in self._closer for token in self._added_tokens)

    @cached_property
    def end_of_turn(self) -> str:
        return next((token for token in self._added_tokens if self._closer.lstrip().startswith(token)), "")

    @cached_property
    def sample(self) -> str:
        """An ordinary conversation, as the template writes it."""
        return self._tried([_USER, _ASSISTANT, _USER])

    @cached_property
    def sample_call(self) -> str:
        """A turn with reasoning and a call, as the template writes it."""
        written = self._tried(self._rules.sample(reasoning_content="Zq7thought")) if self._rules.writes_calls else ""
        return written.partition(_USER["content"])[2]

    @cached_property
    def _text(self) -> str:
        source = self._source or self._tokenizer.chat_template
        return "\n".join(source.values()) if isinstance(source, dict) else source

    @cached_property
    def _around_answer(self) -> tuple[str, bool, str]:
        """What stands between a question and its answer, whether a space follows it, and what ends the answer."""
        before, _, after = self.sample.partition(_USER["content"])[2].partition(PROBE)
        before_writing = self._tried([_USER], generation=True).partition(_USER["content"])[2]
        closer = after[: _shared_length(after, self._tried([_USER, _ASSISTANT]).partition(PROBE)[2])]
        return before[: _shared_length(before, before_writing)].strip(), before.endswith(" "), closer.strip()

    @cached_property
    def _openings(self) -> tuple[str, ...]:
        """The first line of a conversation, less the BOS: before a question, a system prompt or a later question."""
        first = [self._tried([one, *more]).partition(one["content"]) for one, *more in ([_USER], [_SYSTEM, _USER])]
        later = self.sample.partition(PROBE)[2].removeprefix(self._tried([_USER, _ASSISTANT]).partition(PROBE)[2])
        heads = [head for head, found, _ in (*first, later.partition(_USER["content"])) if found]
        # DeepSeek's system prompt follows the BOS, with no header.
        return tuple(filter(None, ((self._without_bos(head) or head.strip()).partition("\n")[0] for head in heads)))

    def _without_bos(self, text: str) -> str:
        text, bos = text.strip(), self._tokenizer.bos_token or ""
        # SmolLM2 names <|im_start|> as its BOS, which is part of each header.
        return text if self._bos_opens_headers else text.removeprefix(bos).lstrip()

    @cached_property
    def _bos_opens_headers(self) -> bool:
        return f"{self._tokenizer.bos_token}assistant" in self.sample

    @cached_property
    def _added_tokens(self) -> list[str]:
        tokens = [token.content for token in self._tokenizer.added_tokens_decoder.values()]
        return sorted((token for token in tokens if token.strip()), key=len, reverse=True)

    def _ended(self, turn: str, message: Message) -> str:
        eos = self._tokenizer.eos_token or ""
        if not self._closer.strip():
            # No mark ends a turn here: the model stops by opening the next one, or else with EOS.
            following = self._before("tool" if message.get("tool_calls") else "user")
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
        if any(_THOUGHT.match(message["content"]) for message in messages) and self._tags_reasoning:
            messages = [_with_reasoning_apart(message) for message in messages]
        if tools and not self._keeps_tools:
            self._notes.add(WRITES_TOOLS)
            messages, tools = with_tools_as_text(messages, tools), None
        return self._apply(messages, tools, generation)

    def _apply(self, messages: list[Message], tools: Tools, generation: bool) -> str:
        try:
            options = self._options | {"tools": tools, "add_generation_prompt": generation}
            return self._tokenizer.apply_chat_template(messages, chat_template=self._source, tokenize=False, **options)
        except Exception as error:  # a template is a program, and can raise anything
            raise BadRow(f"the chat template refuses this conversation: {error}") from error

    def _tried(self, messages: list[Message], tools: Tools = None, generation: bool = False) -> str:
        """Empty where the template refuses."""
        try:
            return self._apply(messages, tools, generation)
        except BadRow:
            return ""

    def _tool_rules(self, tools: Tools) -> ToolRules:
        return self._rules_with_tools if (tools or self._options.get("tools")) and self._keeps_tools else self._rules

    @cached_property
    def _after_reasoning(self) -> str:
        return self._tried([_USER, _ASSISTANT | {"reasoning_content": "Zq7thought"}]).partition("Zq7thought")[2]

    @property
    def _writes_reasoning(self) -> bool:
        return bool(self._after_reasoning)

    @property
    def _tags_reasoning(self) -> bool:
        """Such a template would put a second, empty thought before one that stands in the content."""
        return "</think>" in self._after_reasoning

    @cached_property
    def _keeps_tools(self) -> bool:
        return PROBE in self._tried([_USER], [_TOOL])

    @cached_property
    def _writes_developer(self) -> bool:
        return "Zq7system" in self._tried([_SYSTEM | {"role": "developer"}, _USER])

    @cached_property
    def _drops_system(self) -> bool:
        return self._drops([_SYSTEM, _USER])

    @cached_property
    def _drops_later_system(self) -> bool:
        return self._drops([_USER, _ASSISTANT, _SYSTEM, _USER])

    def _drops(self, messages: list[Message]) -> bool:
        """Without a word, that is: a template that refuses gives its own reason."""
        written = self._tried(messages, generation=True)
        return bool(written) and "Zq7system" not in written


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

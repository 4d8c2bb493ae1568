"""A chat template, and what it does with each kind of message, found by trying it."""

import os
import re
from functools import cached_property, partial
from typing import Any

from raytune_ft.data.columns import BadRow
from raytune_ft.data.messages import Message
from raytune_ft.data.tool_turns import USER, ToolRules, tool_preamble

Tools = list[dict[str, Any]] | None

PROBE = "Zq7probe"
ASSISTANT: Message = {"role": "assistant", "content": PROBE}
_SYSTEM: Message = {"role": "system", "content": "Zq7system"}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": []}
_TOOL = {"type": "function", "function": {"name": PROBE, "description": "a", "parameters": _PARAMETERS}}
OPEN_THOUGHT = re.compile(r"(<[\w:]*think\w*>|\[THINK\])\s*$")


class Template:
    """`source` is None for the tokenizer's own. What is worth a warning is added to `notes`."""

    def __init__(self, tokenizer: Any, source: str | None, options: dict[str, Any], notes: set[str]) -> None:
        self.tokenizer, self._source, self.options = tokenizer, source, options
        # A tokenizer may have a second template, which is taken where there are tools.
        self._rules = ToolRules(self._tried, notes)
        self._rules_with_tools = ToolRules(partial(self._tried, tools=[_TOOL]), notes)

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
        """What makes the template itself write tools as training does. Empty where it has a place for all of them."""
        return tool_preamble(self.tool_rules([_TOOL]), keeps_tools=self.keeps_tools)

    def reads(self, variable: str) -> bool:
        return bool(re.search(rf"\{{[{{%](?:(?![}}%]\}}).)*?(?<![\w.]){re.escape(variable)}\b", self.text, re.DOTALL))

    @cached_property
    def thinks(self) -> bool:
        return self.writes_reasoning or bool(OPEN_THOUGHT.search(self._tried([USER], generation=True)[-40:]))

    @cached_property
    def ends_in_text(self) -> bool:
        """Whether turns end in ordinary characters, at which generation can't stop."""
        return bool(self.closer.strip()) and not any(token in self.closer for token in self.added_tokens)

    @cached_property
    def end_of_turn(self) -> str:
        return next((token for token in self.added_tokens if self.closer.lstrip().startswith(token)), "")

    @cached_property
    def sample(self) -> str:
        """An ordinary conversation, as the template writes it."""
        return self._tried([USER, ASSISTANT, USER])

    @cached_property
    def sample_call(self) -> str:
        """A turn with reasoning and a call, as the template writes it."""
        written = self._tried(self._rules.sample(reasoning_content="Zq7thought")) if self._rules.writes_calls else ""
        return written.partition(USER["content"])[2]

    @cached_property
    def text(self) -> str:
        source = self._source or self.tokenizer.chat_template
        return "\n".join(source.values()) if isinstance(source, dict) else source

    @cached_property
    def _around_answer(self) -> tuple[str, bool, str]:
        """What stands between a question and its answer, whether a space follows it, and what ends the answer."""
        before, _, after = self.sample.partition(USER["content"])[2].partition(PROBE)
        before_writing = self._tried([USER], generation=True).partition(USER["content"])[2]
        closer = after[: shared_length(after, self._tried([USER, ASSISTANT]).partition(PROBE)[2])]
        return before[: shared_length(before, before_writing)].strip(), before.endswith(" "), closer.strip()

    @cached_property
    def _openings(self) -> tuple[str, ...]:
        """The first line of a conversation, less the BOS: before a question, a system prompt or a later question."""
        first = [self._tried([one, *more]).partition(one["content"]) for one, *more in ([USER], [_SYSTEM, USER])]
        later = self.sample.partition(PROBE)[2].removeprefix(self._tried([USER, ASSISTANT]).partition(PROBE)[2])
        heads = [head for head, found, _ in (*first, later.partition(USER["content"])) if found]
        # DeepSeek's system prompt follows the BOS, with no header.
        return tuple(filter(None, ((self._without_bos(head) or head.strip()).partition("\n")[0] for head in heads)))

    def _without_bos(self, text: str) -> str:
        text, bos = text.strip(), self.tokenizer.bos_token or ""
        # SmolLM2 names <|im_start|> as its BOS, which is part of each header.
        return text if self._bos_opens_headers else text.removeprefix(bos).lstrip()

    @cached_property
    def _bos_opens_headers(self) -> bool:
        return f"{self.tokenizer.bos_token}assistant" in self.sample

    @cached_property
    def added_tokens(self) -> list[str]:
        tokens = [token.content for token in self.tokenizer.added_tokens_decoder.values()]
        return sorted((token for token in tokens if token.strip()), key=len, reverse=True)

    @cached_property
    def closer(self) -> str:
        _, found, closer = self.apply([USER, ASSISTANT], None, False).partition(PROBE)
        if not found:
            raise BadRow("the chat template doesn't write the assistant's content")
        return closer

    def before(self, role: str) -> str:
        return self._before_user if role == "user" else self._between(role)

    @cached_property
    def _before_user(self) -> str:
        return self._between("user")

    def _between(self, role: str) -> str:
        text = self.apply([USER, ASSISTANT, {"role": role, "content": "Zq7next"}], None, False)
        return text.partition(PROBE)[2].partition("Zq7next")[0]

    def apply(self, messages: list[Message], tools: Tools, generation: bool) -> str:
        try:
            options = self.options | {"tools": tools, "add_generation_prompt": generation}
            return self.tokenizer.apply_chat_template(messages, chat_template=self._source, tokenize=False, **options)
        except Exception as error:  # a template is a program, and can raise anything
            raise BadRow(f"the chat template refuses this conversation: {error}") from error

    def _tried(self, messages: list[Message], tools: Tools = None, generation: bool = False) -> str:
        """Empty where the template refuses."""
        try:
            return self.apply(messages, tools, generation)
        except BadRow:
            return ""

    def tool_rules(self, tools: Tools) -> ToolRules:
        return self._rules_with_tools if (tools or self.options.get("tools")) and self.keeps_tools else self._rules

    @cached_property
    def _after_reasoning(self) -> str:
        return self._tried([USER, ASSISTANT | {"reasoning_content": "Zq7thought"}]).partition("Zq7thought")[2]

    @property
    def writes_reasoning(self) -> bool:
        return bool(self._after_reasoning)

    @property
    def tags_reasoning(self) -> bool:
        """Such a template would put a second, empty thought before one that stands in the content."""
        return "</think>" in self._after_reasoning

    @cached_property
    def keeps_tools(self) -> bool:
        return PROBE in self._tried([USER], [_TOOL])

    @cached_property
    def writes_developer(self) -> bool:
        return "Zq7system" in self._tried([_SYSTEM | {"role": "developer"}, USER])

    @cached_property
    def drops_system(self) -> bool:
        return self._drops([_SYSTEM, USER])

    @cached_property
    def drops_later_system(self) -> bool:
        return self._drops([USER, ASSISTANT, _SYSTEM, USER])

    def _drops(self, messages: list[Message]) -> bool:
        """Without a word, that is: a template that refuses gives its own reason."""
        written = self._tried(messages, generation=True)
        return bool(written) and "Zq7system" not in written


def shared_length(one: str, other: str) -> int:
    """The length of the common start, less any tag that it would cut in two."""
    shared = one if other.startswith(one) else os.path.commonprefix([one, other])  # noqa: RUF071 (not paths)
    half_tag = shared != one and re.search(r"[<\[][^\s<>\[\]]*$", shared[-40:])
    return len(shared) - (len(half_tag[0]) if half_tag else 0)

"""Finds the assistant's turns in the output of any chat template, with or without generation markers."""

import re

from raytune_ft.data.columns import BadRow
from raytune_ft.data.messages import Message
from raytune_ft.data.rendering_settings import Reasoning
from raytune_ft.data.template import ASSISTANT, OPEN_THOUGHT, PROBE, Template, Tools, shared_length
from raytune_ft.data.tool_turns import WRITES_TOOLS, with_tools_as_text

PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}"
    "{{ eos_token if m.role == 'assistant' and eos_token else '' }}{{ '\n\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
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


class Turns:
    """A conversation as prompts and the turns that follow them. What is worth a warning is added to `notes`."""

    def __init__(self, template: Template, reasoning: Reasoning, notes: set[str]) -> None:
        self.template, self._reasoning, self._notes = template, reasoning, notes

    def fitted(self, messages: list[Message], tools: Tools) -> list[Message]:
        """The conversation in a form that the template writes in full. `prompt` and `turn` take it so."""
        messages = [self._fitted_role(message, place) for place, message in enumerate(messages)]
        if any(message.get("tool_calls") or message["role"] == "tool" for message in messages):
            messages = self.template.tool_rules(tools).fitted(messages)
        return [self._fitted_reasoning(message, tools) for message in messages]

    def prompt(self, messages: list[Message], tools: Tools) -> str:
        return self._render(messages, tools, generation=True)

    def turn(self, history: list[Message], message: Message, tools: Tools) -> tuple[str, str]:
        """What the model is given before this turn, and what it should write, up to the token that ends the turn."""
        prompt, full = self.prompt(history, tools), self._render([*history, message], tools)
        content, written = message["content"], full[shared_length(prompt, full) :]
        thought, closed, _ = content.partition("</think>")
        inline = thought.strip().removeprefix("<think>").strip() if closed else ""
        apart = message.get("reasoning_content", "").strip()
        if (inline or apart) and _CLOSED_THOUGHT.search(prompt[-40:]):
            return self.turn(history, self._without_reasoning(message), tools)
        if apart and apart != inline and written.count(apart) <= content.count(apart) and self._reasoning != "drop":
            raise BadRow(NO_REASONING)
        if inline and inline not in written:
            return prompt, self._ended(self._with_stripped_thought(prompt, history, message, tools), message)
        turn = full[len(prompt) :] if full.startswith(prompt) else self._written_after(prompt, history, message, tools)
        return prompt, self._ended(turn, message)

    def _with_stripped_thought(self, prompt: str, history: list[Message], message: Message, tools: Tools) -> str:
        """The turn, where the template strips a <think> block even from the last one."""
        content, opened = message["content"], OPEN_THOUGHT.search(prompt[-40:])
        content = content.lstrip().removeprefix(opened[1]).lstrip() if opened else content
        if not message.get("tool_calls"):
            return content + self.template.closer
        answer = content.partition("</think>")[2].lstrip()
        calls = self._written_after(prompt, history, message | {"content": answer}, tools)
        if self._reasoning == "drop":
            return calls
        return content.removesuffix(answer) + (calls.partition("</think>")[2].lstrip() if opened else calls)

    def _written_after(self, prompt: str, history: list[Message], message: Message, tools: Tools) -> str:
        """The turn, where the template writes what comes before a finished turn differently from a prompt."""
        full = self._render([*history, message], tools)
        # Earlier turns may be rewritten, as gpt-oss drops their analysis: then compare only what follows them.
        marked = [*history[:-1], history[-1] | {"content": history[-1]["content"] + "Zq7last"}]
        _, found, header = self.prompt(marked, tools).rpartition("Zq7last")
        after = self._render([*marked, message], tools).rpartition("Zq7last")[2]
        if found and after.startswith(header) and full.endswith(after[len(header) :]):
            return after[len(header) :]
        head = self._render([*history, ASSISTANT], tools).rpartition(PROBE)[0]
        turn = full[shared_length(head if prompt.endswith(" ") else head.rstrip(" "), full) :]
        if not (opened := OPEN_THOUGHT.search(prompt[-40:])):
            return turn
        closing = f"{opened[1][0]}/{opened[1][1:]}"
        if closing in turn:
            return turn.lstrip().removeprefix(opened[1]).lstrip()
        # The prompt opens a thought and the turn has none, so the model learns to close it at once.
        return (head[head.rindex(closing) :] if head.rstrip().endswith(closing) else f"\n{closing}\n\n") + turn

    def _without_reasoning(self, message: Message) -> Message:
        if self._reasoning != "drop":
            read = (option for option in _THINKING_ON if self.template.reads(option.partition(":")[0]))
            raise BadRow(THINKING_OFF % next(read, _THINKING_ON[0]))
        others = {key: value for key, value in message.items() if key != "reasoning_content"}
        return others | {"content": message["content"].rpartition("</think>")[2].lstrip()}

    def _fitted_role(self, message: Message, place: int) -> Message:
        if message["role"] == "developer" and not self.template.writes_developer:
            message = message | {"role": "system"}
        instructs = message["role"] == "system" and message["content"].strip()
        if instructs and (self.template.drops_later_system if place else self.template.drops_system):
            which = "after the first message" if place else "at all"
            raise BadRow(f"the chat template writes no system message {which}; put its text in a user's turn")
        return message

    def _fitted_reasoning(self, message: Message, tools: Tools) -> Message:
        reasoning = message.get("reasoning_content", "").strip()
        if not reasoning or message["role"] != "assistant" or self._reasoning == "drop":
            return message
        if (
            self.template.tool_rules(tools).writes_reasoning
            if message.get("tool_calls")
            else self.template.writes_reasoning
        ):
            return message
        # A template that knows <think> tags, as DeepSeek-R1's does, expects the reasoning in the content.
        if (self._reasoning != "inline" and "</think>" not in self.template.text) or "</think>" in message["content"]:
            return message
        others = {key: value for key, value in message.items() if key != "reasoning_content"}
        return others | {"content": f"<think>\n{reasoning}\n</think>\n\n{message['content']}"}

    def _ended(self, turn: str, message: Message) -> str:
        eos = self.template.tokenizer.eos_token or ""
        if not self.template.closer.strip():
            # No mark ends a turn here: the model stops by opening the next one, or else with EOS.
            following = self.template.before("tool" if message.get("tool_calls") else "user")
            mark = next((token for token in self.template.added_tokens if following.lstrip().startswith(token)), None)
            return (
                turn + following[len(self.template.closer) :].partition(mark)[0] + mark if mark else turn.rstrip() + eos
            )
        first_tag = re.match(r"\s*<[^<>]+>", self.template.closer)
        if first_tag and not self.template.before("user").startswith(self.template.closer.rstrip()):
            turn = turn.removesuffix(
                self.template.closer[first_tag.end() :]
            )  # the rest ends the conversation, not the turn
        return turn.rstrip()

    def _render(self, messages: list[Message], tools: Tools, generation: bool = False) -> str:
        tools = tools or self.template.options.get("tools")
        if any(_THOUGHT.match(message["content"]) for message in messages) and self.template.tags_reasoning:
            messages = [_with_reasoning_apart(message) for message in messages]
        if tools and not self.template.keeps_tools:
            self._notes.add(WRITES_TOOLS)
            messages, tools = with_tools_as_text(messages, tools), None
        return self.template.apply(messages, tools, generation)


def _with_reasoning_apart(message: Message) -> Message:
    thought = _THOUGHT.match(message["content"])
    if not thought or message["role"] != "assistant" or message.get("reasoning_content"):
        return message
    return message | {"reasoning_content": thought[1].strip(), "content": message["content"][thought.end() :]}

"""Text and conversations as token ids, with the tokens under the loss marked."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from raytune_ft.core.errors import InputError
from raytune_ft.data.columns import BadRow
from raytune_ft.data.messages import Message, as_tools, text_or_messages
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.shapes import Prompt
from raytune_ft.data.turns import PLAIN_TEMPLATE, Template

# Text in the order that the model sees it, and whether the loss falls on it.
Pieces = list[tuple[str, bool]]

NO_TEMPLATE = "with no chat template in use, conversations are written as 'User: …' and 'Assistant: …'"
DOUBLED_BOS = "doubled BOS at the start, from the data or the chat template; one was removed"
SPLIT = "the chat template rewrites earlier turns, so those are trained as sequences of their own"
OPENING_TURN = "the conversation opens with the assistant, and that turn is not trained"
_CONTEXT_CHARACTERS = 64


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    trained: list[bool]
    label: str = ""


class Renderer:
    """What is worth a warning about the latest rows gathers in `notes`."""

    def __init__(self, tokenizer: Any, rendering: Rendering) -> None:
        self.tokenizer, self.rendering = tokenizer, rendering
        self.notes: set[str] = set()
        self.eos: str = tokenizer.eos_token or ""
        self._own_template = bool(tokenizer.chat_template) and rendering.chat is not False
        self._templates: dict[bool | None, Template] = {}

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        if (messages := self._as_messages(prompt)) is None:
            return self.tokens([(self._plain(prompt), False)], plain=True).ids
        text = self._template(prompt).prompt(messages, prompt.tools)
        return self.tokens([(text, False)], plain=not self._own_template).ids

    def document(self, text: str) -> Tokens:
        return self.tokens([(self._with_eos(text), True)], plain=True)

    def sequences(self, prompt: Prompt, completion: str | list[Message]) -> list[Tokens]:
        pieces, plain = self.pieces(prompt, completion)
        return [self.tokens(one, plain) for one in pieces]

    def pieces(self, prompt: Prompt, completion: str | list[Message]) -> tuple[list[Pieces], bool]:
        """Each turn follows the very prompt that generation would give it. Also says if no template supplied a BOS."""
        history = self._as_messages(prompt, force=isinstance(completion, list))
        if history is None:
            assert isinstance(completion, str)
            return [[(self._plain(prompt), False), (self._with_eos(completion), True)]], True
        if isinstance(completion, str):
            completion = [{"role": "assistant", "content": completion.removesuffix(self.eos)}]
        sequences: list[Pieces] = []
        written = ""
        for message in completion:
            if self._is_trained(message, history):
                given, turn = self._template(prompt).turn(history, message, prompt.tools)
                if not (sequences and given.startswith(written)):
                    sequences.append([])
                    written = ""
                sequences[-1] += [(given[len(written) :], False), (turn, True)]
                written = given + turn
            history = [*history, message]
        if len(sequences) > 1:
            self.notes.add(SPLIT)
        return sequences, not self._own_template

    def _is_trained(self, message: Message, history: list[Message]) -> bool:
        says_something = message["content"].strip() or message.get("tool_calls") or message.get("reasoning_content")
        if message["role"] != "assistant" or message.get("weight") == 0 or not says_something:
            return False
        if not history:
            self.notes.add(OPENING_TURN)
        return bool(history)

    def tokens(self, pieces: Pieces, plain: bool) -> Tokens:
        """No token straddles two pieces, so a prompt has the same ids in training as in generation."""
        (before, first_trained), *rest = pieces
        ids = self.encode([before])[0]
        bos = self.tokenizer.bos_token_id
        while ids[:2] == [bos, bos]:
            self.notes.add(DOUBLED_BOS)
            ids = ids[1:]
        if plain and self.adds_bos and ids[:1] != [bos]:
            ids = [bos, *ids]
        trained = [first_trained] * len(ids)
        for text, is_trained in rest:
            more = self.continuation(before, text)
            ids += more
            trained += [is_trained] * len(more)
            before = before[-_CONTEXT_CHARACTERS:] + text
        return Tokens(ids, trained)

    def continuation(self, before: str, text: str) -> list[int]:
        """The ids of text that follows other text. On its own, SentencePiece would put a space before it."""
        for context in (before[-_CONTEXT_CHARACTERS:], "\n", "0"):
            alone, joined = self.encode([context, context + text])
            if joined[: len(alone)] == alone:
                return joined[len(alone) :]
        return self.encode([text])[0]

    def encode(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]

    def cut_start(self, ids: list[int], length: int) -> list[int]:
        """The last `length` ids. A BOS stays, as models that were trained with one depend on it."""
        if len(ids) <= length:
            return ids
        kept = ids[:1] if self.adds_bos and ids[0] == self.tokenizer.bos_token_id and length > 1 else []
        return kept + ids[len(ids) - length + len(kept) :]

    @cached_property
    def adds_bos(self) -> bool:
        if self.tokenizer.bos_token_id is None:
            return False
        if self.tokenizer("a")["input_ids"][0] == self.tokenizer.bos_token_id:
            return True
        return bool(self._own_template and "bos_token" in str(self.tokenizer.chat_template))

    def _as_messages(self, prompt: Prompt, force: bool = False) -> list[Message] | None:
        if isinstance(prompt.content, list):
            return prompt.content
        wanted = (self._own_template or self.rendering.chat is True) and not prompt.verbatim
        if force or (wanted and not (self._own_template and self._template(prompt).wraps(prompt.content))):
            return [{"role": "user", "content": prompt.content}]
        return None

    def _template(self, prompt: Prompt) -> Template:
        if not self._own_template:
            self.notes.add(NO_TEMPLATE)
        if prompt.thinking not in self._templates:
            default = {} if prompt.thinking is None else {"enable_thinking": prompt.thinking}
            source = None if self._own_template else PLAIN_TEMPLATE
            options = default | self.rendering.template_options
            self._templates[prompt.thinking] = Template(self.tokenizer, source, options, self.notes)
        return self._templates[prompt.thinking]

    def _plain(self, prompt: Prompt) -> str:
        assert isinstance(prompt.content, str)
        templated = self._own_template and self._template(prompt).wraps(prompt.content)
        return prompt.content + ("" if templated or prompt.content[-1:].isspace() else prompt.separator)

    def _with_eos(self, text: str) -> str:
        return text if text.rstrip().endswith(self.eos) else text + self.eos


def render_prompt(tokenizer: Any, prompt: str | list[Message], rendering: Rendering, tools: Any = None) -> list[int]:
    """The ids after which the model starts to write, the same as in training. Nothing is cut."""
    try:
        content = prompt if isinstance(prompt, str) else text_or_messages(list(prompt), "prompt", "user")
        if tools and isinstance(content, str):
            content = [{"role": "user", "content": content}]
        return Renderer(tokenizer, rendering).prompt_ids(Prompt(content, as_tools(tools)))
    except BadRow as fault:
        raise InputError(f"the prompt can't be rendered: {fault}") from fault

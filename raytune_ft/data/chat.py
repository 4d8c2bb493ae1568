"""Text and conversations as token ids, with the tokens under the loss marked."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

from raytune_ft.core.errors import InputError, did_you_mean
from raytune_ft.data.columns import BadRow
from raytune_ft.data.control_tokens import MARK, ControlTokens
from raytune_ft.data.messages import Message, as_tools, text_or_messages
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.shapes import Prompt
from raytune_ft.data.template import Template, Tools
from raytune_ft.data.turns import PLAIN_TEMPLATE, Turns

# Text in the order that the model sees it, and whether the loss falls on it.
Pieces = list[tuple[str, bool]]

NO_TEMPLATE = "with no chat template in use, conversations are written as 'User: …' and 'Assistant: …'"
DOUBLED_BOS = "doubled BOS at the start, from the data or the chat template; one was removed"
SPLIT = "the chat template rewrites earlier turns, so those are trained as sequences of their own"
OPENING_TURN = "the conversation opens with the assistant, and that turn is not trained"
ADDED_EOS = "missing EOS: the chat template ends a turn in plain text, so an EOS is trained after the last one"
UNLISTED_TOOLS = "the conversation calls tools that its prompt doesn't list; give the stage or the rows `tools`"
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
        self._by_thinking: dict[bool | None, Turns] = {}
        self._context_ids = lru_cache(maxsize=64)(lambda context: self.encode([context])[0])

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        if (messages := self._as_messages(prompt)) is None:
            return self.tokens([(self._plain(prompt, "")[0], False)], plain=True).ids
        text = self._turns(prompt).prompt(*self._conversation(prompt, messages))
        return self.tokens([(text, False)], plain=not self._own_template).ids

    def document(self, text: str) -> Tokens:
        return self.tokens([(self._with_eos(self.marked(text)), True)], plain=True)

    def marked(self, document: str) -> str:
        """The document for `encode`, with the control tokens marked that it only speaks of."""
        control = self.control
        if not control.found_in(document) or self._is_formatted(document, is_prompt=False):
            return document
        return control.in_plain_text(document, bos=self._own_bos(document))

    def sequences(self, prompt: Prompt, completion: str | list[Message]) -> list[Tokens]:
        pieces, plain = self.pieces(prompt, completion)
        return [self.tokens(one, plain) for one in pieces]

    def pieces(self, prompt: Prompt, completion: str | list[Message]) -> tuple[list[Pieces], bool]:
        """Each turn follows the very prompt that generation would give it. Also says if no template supplied a BOS."""
        history = self._as_messages(prompt, force=isinstance(completion, list))
        if history is None:
            assert isinstance(completion, str)
            given, turn = self._plain(prompt, completion)
            return [[(given, False), (self._with_eos(turn), True)]], True
        if isinstance(completion, str):
            completion = [{"role": "assistant", "content": completion}]
        turns = self._turns(prompt)
        messages, tools = self._conversation(prompt, [*(message | {"weight": 0} for message in history), *completion])
        is_listed = tools or self.rendering.template_options.get("tools")
        if not is_listed and any(message.get("tool_calls") for message in completion):
            self.notes.add(UNLISTED_TOOLS)
        sequences: list[Pieces] = []
        written = ""
        for place, message in enumerate(messages):
            if self._is_trained(message, place):
                given, turn = turns.turn(messages[:place], message, tools)
                if not (sequences and given.startswith(written)):
                    sequences.append([])
                    written = ""
                sequences[-1] += [(given[len(written) :], False), (turn, True)]
                written = given + turn
        if sequences and self.eos and turns.template.ends_in_text:
            self.notes.add(ADDED_EOS)
            sequences = [[*before, (turn + self.eos, True)] for *before, (turn, _) in sequences]
        if len(sequences) > 1:
            self.notes.add(SPLIT)
        return sequences, not self._own_template

    def _conversation(self, prompt: Prompt, messages: list[Message]) -> tuple[list[Message], Tools]:
        turns, tools = self._turns(prompt), self.control.in_values(prompt.tools)
        marked = [self.control.in_message(self._without_end(message, turns.template)) for message in messages]
        return turns.fitted(marked, tools), tools

    def _without_end(self, message: Message, template: Template) -> Message:
        """An answer may bring its own EOS or end of turn, which the template would write a second time."""
        content = message["content"]
        if message["role"] != "assistant" or not self.control.found_in(content):
            return message
        for end in filter(None, (self.eos, template.end_of_turn)):
            if content.rstrip().endswith(end):
                content = content.rstrip().removesuffix(end)
        return message | {"content": content}

    def _is_trained(self, message: Message, place: int) -> bool:
        says_something = message["content"].strip() or message.get("tool_calls") or message.get("reasoning_content")
        if message["role"] != "assistant" or message.get("weight") == 0 or not says_something:
            return False
        if not place:
            self.notes.add(OPENING_TURN)
        return bool(place)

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
        for context in (self.control.from_last_token(before[-_CONTEXT_CHARACTERS:]), "\n", "0"):
            alone, [joined] = self._context_ids(context), self.encode([context + text])
            if joined[: len(alone)] == alone:
                return joined[len(alone) :]
        return self.encode([text])[0]

    def encode(self, texts: list[str]) -> list[list[int]]:
        """A marked control token is tokenised in two parts, neither of which is the token."""
        split = [text.split(MARK) for text in texts]
        encoded = self._encode([parts[0] for parts in split])
        for ids, parts in zip(encoded, split, strict=True):
            for before, part in pairwise(parts):
                ids += self.continuation(before[-1:], part)
        return encoded

    def _encode(self, texts: list[str]) -> list[list[int]]:
        """The Rust tokenizer is quicker when asked directly, and for no offsets. The wrapper alone resets its state."""
        tokenizer, backend = self.tokenizer, getattr(self.tokenizer, "backend_tokenizer", None)
        splits = tokenizer.split_special_tokens or getattr(backend, "encode_special_tokens", False)
        if backend is None or backend.truncation or backend.padding or splits:
            return tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]
        return [one.ids for one in backend.encode_batch_fast(texts, add_special_tokens=False)]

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

    @cached_property
    def control(self) -> ControlTokens:
        # Even with `chat: false`, the tokenizer's template says how a templated row looks.
        template = (
            Template(self.tokenizer, None, self.rendering.template_options, self.notes)
            if self.tokenizer.chat_template
            else None
        )
        return ControlTokens(self.tokenizer, template, self.rendering.keep_tokens, self.notes)

    def tool_preamble(self) -> str:
        return self._turns(Prompt("")).template.tool_preamble()

    def writes_calls(self, tools: Tools) -> bool:
        """Whether the template has its own way to write a tool call."""
        return self._turns(Prompt("")).template.tool_rules(tools).writes_calls

    def check_settings(self) -> None:
        """Refuses the rendering settings that could have no effect with this tokenizer."""
        added = [token.content for token in self.tokenizer.added_tokens_decoder.values()]
        if unknown := [token for token in self.rendering.keep_tokens if token not in added]:
            raise InputError(
                f"keep_tokens: the tokenizer has no control token {unknown[0]!r}; {did_you_mean(unknown[0], added)}"
            )
        template = self._turns(Prompt("")).template
        for name, value in self.rendering.template_options.items():
            # A model that has no thinking mode answers as its rows do, so one job can serve both kinds of model.
            holds_anyway = name == "enable_thinking" and (value or not template.thinks)
            if not (template.reads(name) or name == "tools" or holds_anyway):
                cause = "the chat template never reads it" if self._own_template else "no chat template is in use"
                raise InputError(f"template_options.{name} would have no effect, as {cause}; correct it or remove it")

    def _as_messages(self, prompt: Prompt, force: bool = False) -> list[Message] | None:
        if isinstance(prompt.content, list):
            return prompt.content
        wanted = (self._own_template or self.rendering.chat is True) and not prompt.verbatim
        is_templated = prompt.may_be_templated and wanted and self.control.is_templated(prompt.content, is_prompt=True)
        if force or (wanted and not is_templated):
            return [{"role": "user", "content": prompt.content}]
        return None

    def _turns(self, prompt: Prompt) -> Turns:
        if not self._own_template:
            self.notes.add(NO_TEMPLATE)
        if prompt.thinking not in self._by_thinking:
            default = {} if prompt.thinking is None else {"enable_thinking": prompt.thinking}
            source = None if self._own_template else PLAIN_TEMPLATE
            template = Template(self.tokenizer, source, default | self.rendering.template_options, self.notes)
            self._by_thinking[prompt.thinking] = Turns(template, self.rendering.reasoning, self.notes)
        return self._by_thinking[prompt.thinking]

    def _plain(self, prompt: Prompt, completion: str) -> tuple[str, str]:
        """A prompt that no template wraps, and its completion."""
        text = prompt.content
        assert isinstance(text, str)
        # The common opening of a pair can end anywhere, even before the answer's header.
        whole = text + completion if prompt.verbatim else text
        if prompt.may_be_templated and self._is_formatted(whole, is_prompt=not prompt.verbatim):
            return text, completion
        separator = "" if text[-1:].isspace() else prompt.separator
        given = self.control.in_plain_text(text, bos=self._own_bos(text), is_complete=False)
        return given + separator, self.control.in_plain_text(completion)

    def _is_formatted(self, text: str, *, is_prompt: bool) -> bool:
        return self.control.is_templated(text, is_prompt=is_prompt) or self.control.is_formatted(text)

    def _own_bos(self, text: str) -> str:
        """The BOS, unless it is the subject of the first sentence: some tokenizers give that name to <|im_start|>."""
        bos = self.tokenizer.bos_token or ""
        return "" if text.startswith(f"{bos} ") and not self.adds_bos else bos

    def _with_eos(self, text: str) -> str:
        return text if text.rstrip().endswith(self.eos) else text + self.eos


def render_prompt(tokenizer: Any, prompt: str | list[Message], rendering: Rendering, tools: Any = None) -> list[int]:
    """The ids after which the model starts to write, the same as in training. Nothing is cut."""
    try:
        content = prompt if isinstance(prompt, str) else text_or_messages(list(prompt), "prompt", "user")
        if tools and isinstance(content, str):
            content = [{"role": "user", "content": content}]
        return _renderer(tokenizer, str(tokenizer.chat_template), rendering).prompt_ids(
            Prompt(content, as_tools(tools))
        )
    except BadRow as fault:
        raise InputError(f"the prompt can't be rendered: {fault}") from fault


def is_templated(tokenizer: Any, prompt: str, rendering: Rendering) -> bool:
    """Whether a prompt has been through a chat template already, so that nothing may be put around it."""
    return _renderer(tokenizer, str(tokenizer.chat_template), rendering).control.is_templated(prompt, is_prompt=True)


@lru_cache(maxsize=4)
def _renderer(tokenizer: Any, chat_template: str, rendering: Rendering) -> Renderer:
    """Kept, since a renderer learns its template by trying it. A tokenizer's template can be replaced."""
    return Renderer(tokenizer, rendering)

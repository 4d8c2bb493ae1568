"""Keeps a control token that stands in a row's own text, such as <|im_end|>, from being read as the real token.

Such a token gets a mark in its middle, which travels through the chat template. Text is tokenised in parts, split at
the marks. Transformers' `sanitize_control_tokens` can't serve: it gives no text in which to find the turns, and it
would spell out the <think> and <tool_call> that an answer means.
"""

import re
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any

from raytune_ft.data.messages import Message
from raytune_ft.data.template import Template

# Letters and digits, which a template's `tojson`, `string` and `trim` leave as they are.
MARK = "Zq7x4plain"
AS_TEXT = (
    "text that spells a control token is kept as plain characters; list under `keep_tokens` any that is meant as the "
    "token"
)
_ANSWER_MARKER = re.compile(r"think|thought|tool.?call|python_tag", re.IGNORECASE)
_END_OF_TEXT = re.compile(r"end.?of.?text", re.IGNORECASE)
_FIRST_WORD = re.compile(r".+?[^\W\d_]+(?=.)|.", re.DOTALL)
_ASKERS, _ANSWERERS = "system|user|developer|human", "assistant|model|chatbot"


class ControlTokens:
    """The special tokens, and the other added tokens that the chat template writes. A find is added to `notes`."""

    def __init__(self, tokenizer: Any, template: Template | None, keep: Collection[str], notes: set[str]) -> None:
        self._tokenizer, self._template, self._keep, self._notes = tokenizer, template, frozenset(keep), notes
        added = [token for token in tokenizer.added_tokens_decoder.values() if len(token.content.strip()) > 1]
        source = str(tokenizer.chat_template or "")
        self._special = {token.content for token in added if token.special}
        # DeepSeek's <｜User｜> is not special. An added word or run of spaces is no marker.
        self._names = self._special | {
            token.content for token in added if token.content[0] in "<[" and token.content in source
        }
        self._pattern = re.compile(_any_of(self._names))

    def as_text(self, text: str, real: Collection[str] = ()) -> str:
        def marked(found: re.Match[str]) -> str:
            if (token := found[0]) in real or token in self._keep:
                return token
            self._notes.add(AS_TEXT)
            # Tokenizers part letters from punctuation anyway, so a split there changes no other token.
            return _FIRST_WORD.sub(rf"\g<0>{MARK}", token, count=1)

        return self._pattern.sub(marked, text)

    def in_values(self, value: Any) -> Any:
        """`as_text` for every string in a JSON value."""
        if isinstance(value, dict):
            return {self.in_values(key): self.in_values(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.in_values(item) for item in value]
        return self.as_text(value) if isinstance(value, str) else value

    def in_message(self, message: Message) -> Message:
        marked = self.in_values({key: value for key, value in message.items() if key != "content"})
        return marked | {"content": self.in_content(message["content"], message["role"])}

    def in_content(self, text: str, role: str) -> str:
        """A system prompt speaks of the markers that an answer should use. A tool's result means none of them."""
        if not self.found_in(text):
            return text
        real = set() if role == "tool" else self._markers
        return self.as_text(text, real - self._special if role == "user" else real)

    def in_plain_text(self, text: str, *, bos: str = "", is_complete: bool = True) -> str:
        """For text that no template wraps. It may start with `bos`, and if it is complete, end with an EOS."""
        if not self.found_in(text):
            return text
        start = 0
        while bos and text.startswith(bos, start):
            start += len(bos)
        ends = [self._tokenizer.eos_token, *filter(_END_OF_TEXT.search, self._special)] if is_complete else []
        body = text[start:].rstrip()
        end = start + min((len(body.removesuffix(one)) for one in ends if one), default=len(body))
        return text[:start] + self.as_text(text[start:end], self._markers) + text[end:]

    def is_templated(self, text: str, *, is_prompt: bool) -> bool:
        """Whether the text is a conversation that has been through a chat template, this model's or another's."""
        if self._template and self._template.wraps(text, is_prompt=is_prompt):
            return True
        if not (self._pattern.match(text := text.strip()) and self._opening.match(text)):
            return False
        *before, rest = self._answer_header.split(text)
        if not is_prompt:
            return bool(before)
        eos = self._tokenizer.eos_token
        goes_on = rest.startswith(" ") or bool(eos and eos in rest)  # as a question about the markers would
        return text.endswith(eos or ()) or (bool(before) and not goes_on)

    def is_formatted(self, text: str) -> bool:
        """Whether the text is in another format of the tokenizer's own, as a fill-in-the-middle example is."""
        if not (first := self._pattern.match(text.removeprefix(self._tokenizer.bos_token or "").lstrip())):
            return False
        return first[0] in self._formats and len(self._formats.intersection(self._pattern.findall(text))) > 1

    def from_last_token(self, text: str) -> str:
        """A tokenizer parts text at control tokens first, so nothing before the last one bears on what follows."""
        last = max((found.start() for found in self._parting.finditer(text)), default=0)
        return text[last:]

    @cached_property
    def _parting(self) -> re.Pattern[str]:
        added = [] if self._tokenizer.split_special_tokens else self._tokenizer.added_tokens_decoder.values()
        anywhere = {token.content for token in added if not (token.single_word or token.normalized)}
        return re.compile(_any_of(anywhere & self._names))

    def found_in(self, text: str) -> bool:
        return bool(self._pattern.search(text))

    @cached_property
    def _framing(self) -> set[str]:
        """The tokens around ordinary turns."""
        return set(self._pattern.findall(self._template.sample if self._template else ""))

    @cached_property
    def _markers(self) -> set[str]:
        """The tokens with which an answer sets off its reasoning or a call."""
        named = {name for name in self._names if _ANSWER_MARKER.search(name)}
        inside = self._pattern.findall(self._template.sample_call if self._template else "")[:-1]
        return named | (((self._names - self._special) | set(inside)) - self._framing)

    @cached_property
    def _formats(self) -> set[str]:
        named = {getattr(self._tokenizer, f"{role}_token") for role in ("bos", "eos", "pad", "unk")}
        return self._special - self._framing - named

    @cached_property
    def _opening(self) -> re.Pattern[str]:
        return re.compile(rf"(?:(?:{self._pattern.pattern})\s*)*?{self._header(_ASKERS)}")

    @cached_property
    def _answer_header(self) -> re.Pattern[str]:
        return re.compile(self._header(_ANSWERERS))

    def _header(self, roles: str) -> str:
        """A role's own token, as <|user|> is, or any token before the role's name."""
        own = _any_of(name for name in self._names if re.search(roles, name, re.IGNORECASE))
        return rf"(?:{own}|(?:{self._pattern.pattern})(?:{roles})\b)"


def _any_of(tokens: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"

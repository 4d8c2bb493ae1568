"""Tokenises only the two ends of a text that is far too long to fit, since a tokenizer needs 200 bytes a character."""

from collections.abc import Iterable
from typing import Any

from raytune_ft.data.chat import Pieces, Renderer, Tokens
from raytune_ft.data.rendering_settings import Rendering

_SLICE = 50_000  # characters
_SPARE_TOKENS = 1000  # so that no token near the seam is among those that could be kept


class BoundedRenderer(Renderer):
    """Each end that it keeps has over `limit` tokens. So the row is dropped, or cut, just as the whole would be."""

    def __init__(self, tokenizer: Any, rendering: Rendering, limit: int) -> None:
        super().__init__(tokenizer, rendering)
        self._enough = limit + _SPARE_TOKENS
        self.tokens_left_out = 0  # an estimate, for the latest sequence that lost any

    def tokens(self, pieces: Pieces, plain: bool) -> Tokens:
        kept = [(self._ends(text), trained) for text, trained in pieces]
        tokens = super().tokens(kept, plain)
        if (characters := _length(kept)) < _length(pieces):
            self.tokens_left_out = len(tokens.ids) * _length(pieces) // characters - len(tokens.ids)
        return tokens

    def _ends(self, text: str) -> str:
        if len(text) < 4 * max(_SLICE, self._enough):
            return text
        starts = range(0, len(text) // 2, _SLICE)
        head = self._characters_needed(text[start : start + _SLICE] for start in starts)
        tail = self._characters_needed(text[-start - _SLICE : len(text) - start] for start in starts)
        return text[:head] + text[-tail:] if 2 * max(head, tail) < len(text) else text

    def _characters_needed(self, slices: Iterable[str]) -> int:
        characters = tokens = 0
        for text in slices:
            characters, tokens = characters + len(text), tokens + len(self.encode([text])[0])
            if tokens > 1.01 * self._enough:  # a word that two slices share is counted in both
                break
        return characters


def _length(pieces: Pieces) -> int:
    return sum(len(text) for text, _ in pieces)

"""Sampled tokens as the text that rewards and environments read."""

from collections.abc import Collection, Sequence
from typing import Any


def answer_text(tokenizer: Any, ids: Sequence[int], stop_ids: Collection[int]) -> str:
    """The token that ends a turn need not be marked as special, and is no part of the answer."""
    return tokenizer.decode([token for token in ids if token not in stop_ids], skip_special_tokens=True)

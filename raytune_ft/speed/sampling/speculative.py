"""Speculative decoding's n-gram drafter: proposes a row's next tokens from earlier answers and its own text.

Rows are strings here, one character a token, because slicing, hashing and searching them is quick. Every guess
is of a kind, and each kind's record of hits is kept whether or not its guesses were used. So the drafter knows
its odds without spending a forward pass on them, and stays silent where they are poor.
"""

from collections.abc import Iterable, Iterator, Sequence

_ANSWER_CONTEXTS = (16, 10, 6, 3, 2, 1)
_OWN_CONTEXTS = (12, 6, 3, 2)
_RECENT = 8
_MAX_CONTEXTS = 200_000
_MEMORY = 0.995

Kind = tuple[int, int, int]
"""The length of the context, and its recent hits and tries. Tries are -1 for a match in the row's own text."""


def as_text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))


class Drafter:
    def __init__(self) -> None:
        self._followers: dict[str, tuple[str, int, int]] = {}
        """For a context in earlier answers: the token to expect, a bit for each recent try, and their number."""
        self._records: dict[Kind, tuple[float, float]] = {}

    def draft(self, text: str, limit: int, least_odds: float) -> list[tuple[int, float]]:
        """Up to `limit` tokens, each with the chance that all so far are right, while that is `least_odds` or more."""
        tokens: list[tuple[int, float]] = []
        odds = 1.0
        while len(tokens) < limit:
            rate, token = max(((self._rate(kind), token) for kind, token in self._guesses(text)), default=(0.0, ""))
            odds *= rate
            if odds < least_odds:
                break
            tokens.append((ord(token), odds))
            text += token
        return tokens

    def learn(self, rows: Sequence[tuple[str, int]]) -> None:
        """Takes each row's text and how many tokens at its end are new."""
        steps = [(text[:end], text[end]) for text, new in rows for end in range(len(text) - new, len(text))]
        steps = list(dict.fromkeys(steps))
        # All are scored before any is learnt: a row can't draft from what its neighbour makes in the same pass.
        for before, token in steps:
            for kind, guess in self._guesses(before):
                hits, tries = self._records.get(kind, (0.0, 0.0))
                self._records[kind] = hits * _MEMORY + (guess == token), tries * _MEMORY + 1
        if len(self._followers) > _MAX_CONTEXTS:
            self._followers.clear()
        for before, token in steps:
            for length in _ANSWER_CONTEXTS:
                if length <= len(before):
                    self._follow(before[-length:], token)

    def _follow(self, context: str, token: str) -> None:
        if context not in self._followers:
            self._followers[context] = token, 0, 0
            return
        expected, outcomes, tries = self._followers[context]
        outcomes = (outcomes << 1 | (token == expected)) % 2**_RECENT
        # One miss doesn't unseat a token that was right the time before.
        self._followers[context] = expected if outcomes & 0b11 else token, outcomes, min(tries + 1, _RECENT)

    def _guesses(self, text: str) -> Iterator[tuple[Kind, str]]:
        for length in _ANSWER_CONTEXTS:
            if length <= len(text) and (follower := self._followers.get(text[-length:])):
                token, outcomes, tries = follower
                yield (length, outcomes.bit_count(), tries), token
        for length in _OWN_CONTEXTS:
            if (start := text.rfind(text[-length:], 0, -1)) >= 0:
                yield (length, 0, -1), text[start + length]
                break

    def _rate(self, kind: Kind) -> float:
        _, own_hits, own_tries = kind
        hits, tries = self._records.get(kind, (0.0, 0.0))
        prior = own_hits / (own_tries + 3)
        return (hits + 2 * prior) / (tries + 2)

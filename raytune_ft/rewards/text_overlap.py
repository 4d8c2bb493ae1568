"""How much of a reference an answer has, from 0 to 1: token F1, ROUGE and chrF."""

from collections import Counter
from types import SimpleNamespace
from typing import Literal

from pydantic import Field

from raytune_ft.core.answers import after_thinking
from raytune_ft.rewards.base import Group
from raytune_ft.rewards.conclusions import marked, normal_words
from raytune_ft.rewards.reference import ReferenceReward

# The scripts that put no spaces between words, for a character class of the `regex` package.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_ARTICLES = ("a", "an", "the")


class _Overlap(ReferenceReward):
    def score(self, group: Group) -> list[float]:
        """Against the reference that suits each answer best."""
        references = self.references(group.row)
        answers = [after_thinking(answer).strip() for answer in group.completions]
        return [max(self.overlap(answer, reference) for reference in references) for answer in answers]

    def overlap(self, answer: str, reference: str) -> float:
        raise NotImplementedError


class TokenF1(_Overlap):
    def overlap(self, answer: str, reference: str) -> float:
        given, expected = _bag_of_words(answer), _bag_of_words(reference)
        return 2 * (given & expected).total() / (given.total() + expected.total())


class Rouge(_Overlap):
    kind: Literal["rouge1", "rouge2", "rougeL", "rougeLsum"] = "rougeL"

    def overlap(self, answer: str, reference: str) -> float:
        from rouge_score.rouge_scorer import RougeScorer

        # The library's own tokenizer gives the same for ASCII, and drops every other letter.
        tokenizer = SimpleNamespace(tokenize=lambda text: _tokens(text.lower(), r"\p{L}\p{M}\p{N}"))
        return float(RougeScorer([self.kind], tokenizer=tokenizer).score(reference, answer)[self.kind].fmeasure)


class Chrf(_Overlap):
    word_order: int = Field(0, ge=0, le=2)  # 2 is chrF++

    def overlap(self, answer: str, reference: str) -> float:
        from sacrebleu.metrics import CHRF

        return CHRF(word_order=self.word_order).sentence_score(answer, [reference]).score / 100


def _bag_of_words(text: str) -> Counter[str]:
    """Never empty, since a text may be all articles or punctuation."""
    words = _tokens(normal_words(" ".join(marked(text)) or text), r"\S")
    return Counter([word for word in words if word not in _ARTICLES] or words or [text])


def _tokens(text: str, letters: str) -> list[str]:
    """Runs of those letters. In a script without spaces, each character is a token."""
    import regex

    return regex.findall(rf"(?V1)[{UNSPACED}]\p{{M}}*|[[{letters}]--[{UNSPACED}]]+", text)

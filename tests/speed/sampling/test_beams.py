import itertools
import math
from collections import Counter

import pytest
import torch

from raytune_ft.core.errors import InputError
from raytune_ft.speed.sampling.generator import Generator
from tests.speed.sampling.models import lively

PROMPT, STOPS, LENGTH = [1, 3, 4], [2, 5], 4


@pytest.fixture(scope="module")
def model():
    return lively(vocab_size=6)


@pytest.fixture(scope="module")
def every_answer(model):
    """Each possible answer's probability, by exhaustive search."""
    rows = torch.tensor([[*PROMPT, *answer] for answer in itertools.product(range(6), repeat=LENGTH)])
    with torch.no_grad():
        log_probs = model(rows).logits[:, 2:-1].log_softmax(-1).gather(2, rows[:, 3:, None])[..., 0].cumsum(1)
    answers = Counter()
    for row, sums in zip(rows[:, 3:].tolist(), log_probs.tolist(), strict=True):
        end = next((at for at, token in enumerate(row) if token in STOPS), LENGTH - 1)
        answers[tuple(row[: end + 1])] = math.exp(sums[end])
    assert answers.total() == pytest.approx(1)
    return answers


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("k", [1, 5, 1000])
def test_top_answers_are_those_of_exhaustive_search(model, every_answer, fast, k):
    found = Generator(model, STOPS, 0, fast=fast).top_answers(PROMPT, LENGTH, k)
    expected = dict(every_answer.most_common(k))
    assert {tuple(ids): math.exp(score) for ids, score in found} == pytest.approx(expected, rel=1e-3)
    assert [score for _, score in found] == sorted((score for _, score in found), reverse=True)


def test_spellings_of_one_text_are_one_answer(model, every_answer):
    def text(ids):
        return tuple(token for token in ids if token not in STOPS)

    texts = Counter()
    for ids, probability in every_answer.items():
        texts[text(ids)] += probability
    found = Generator(model, STOPS, 0).top_answers(PROMPT, LENGTH, 5, key=text)
    assert {text(ids): math.exp(score) for ids, score in found} == pytest.approx(dict(texts.most_common(5)), rel=1e-3)


def test_no_answers_is_refused(model):
    with pytest.raises(InputError, match="1 or more, not 0"):
        Generator(model, STOPS, 0).top_answers(PROMPT, LENGTH, 0)

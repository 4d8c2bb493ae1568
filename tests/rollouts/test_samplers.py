import pytest

from raytune_ft.rollouts.samplers import ModelSampler
from tests.speed.sampling.models import lively
from tests.tiny import tiny_tokenizer

A, B = [10, 11, 12], [20, 21]


@pytest.fixture(scope="module")
def sampler():
    model, tokenizer = lively(vocab_size=448), tiny_tokenizer()
    return lambda **settings: ModelSampler(model, tokenizer, 6, **settings)


def test_copies_of_a_prompt_differ_and_depend_on_no_other_row(sampler):
    first, other, second = sampler(temperature=1.0).complete([A, B, A])
    apart = sampler(temperature=1.0, fast=False)
    assert first != second
    assert [apart.complete([prompt])[0] for prompt in (B, A, A)] == [other, first, second]
    assert apart.complete([A, A], seeds=[1, 0]) == [second, first]
    assert sampler(temperature=1.0, seed=1).complete([A]) != [first]


def test_a_request_gives_what_a_call_does_and_says_when_it_was_cut_off(sampler):
    stepwise = sampler()
    request = stepwise.submit(A, temperature=1.0)
    while stepwise.busy:
        stepwise.step()
    [expected] = sampler(temperature=1.0).complete([A])
    assert stepwise.completion(request) == expected
    assert expected.cut_off and len(expected.ids) == 6


def test_top_answers_have_distinct_texts_and_falling_probabilities(sampler):
    for answers in sampler().top_answers([A, B], 4):
        probabilities = [probability for _, probability in answers]
        assert len({completion.text for completion, _ in answers}) == 4
        assert probabilities == sorted(probabilities, reverse=True) and 0 < sum(probabilities) < 1


@pytest.mark.parametrize("family", ["llama", "gpt2"])  # the second has no position beyond its context
@pytest.mark.parametrize("fast", [True, False])
def test_each_answer_ends_with_the_context(family, fast):
    sampler = ModelSampler(lively(family, vocab_size=448, max_position_embeddings=10), tiny_tokenizer(), 6, fast=fast)
    answers = sampler.complete([[7] * length for length in (2, 8, 10, 12)])
    assert [(len(answer.ids), answer.cut_off) for answer in answers] == [(6, True), (2, True), (0, True), (0, True)]
    request = sampler.submit([7] * 10)
    assert sampler.busy and sampler.step() == [request] and request.cut_off

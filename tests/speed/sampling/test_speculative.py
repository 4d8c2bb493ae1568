import itertools
import random
from collections import Counter
from dataclasses import replace

import torch

from raytune_ft.speed.sampling.generator import Generator
from raytune_ft.speed.sampling.speculative import Drafter, as_text
from tests.speed.sampling.models import lively, related_prompts


def test_it_drafts_the_fixed_part_of_an_answer_and_stops_at_the_uncertain_one():
    drafter, rng = Drafter(), random.Random(0)
    for _ in range(60):
        answer = f"thrust={rng.randrange(10)};brake={rng.randrange(10)}"
        drafter.learn([(f"{rng.random()}>{answer}", len(answer))])
    assert as_text(token for token, _ in drafter.draft("0.5>", 20, 0.5)) == "thrust="
    assert as_text(token for token, _ in drafter.draft("0.5>thrust=4", 20, 0.5)) == ";brake="
    assert as_text(token for token, _ in drafter.draft("0.5>", 3, 0.5)) == "thr"


def test_it_drafts_from_the_prompt_once_copying_has_paid():
    drafter, tokens = Drafter(), iter(range(1000, 10_000))
    assert drafter.draft("abcdefgh>abc", 4, 0.5) == []
    for _ in range(10):
        text = as_text(itertools.islice(tokens, 20))
        drafter.learn([(f"{text}>{text}", 20)])
    assert as_text(token for token, _ in drafter.draft("abcdefgh>abc", 4, 0.5)) == "defg"


def test_known_answers_take_few_passes():
    generator, prompts = Generator(lively(), [], 0), related_prompts()
    for _ in range(4):
        before = generator.tree.passes
        generator.generate(prompts, 30)
    assert generator.tree.passes - before <= 5


def test_unpredictable_answers_waste_next_to_nothing():
    generator, prompts = Generator(lively(), [], 0), [[token] for token in range(10, 18)]
    for seed in range(3):
        generator.generate(prompts, 50, range(8 * seed, 8 * seed + 8), temperature=5.0)
    assert generator.tree.tokens <= 1.02 * 3 * 8 * 50


def test_whole_answers_keep_their_exact_probabilities_under_drafting():
    model, prompt, temperature, samples = lively(vocab_size=4), [1, 3, 2], 0.8, 3200
    answers = list(itertools.product(range(4), repeat=3))
    rows = torch.tensor([[*prompt, *answer] for answer in answers])
    with torch.no_grad():
        log_probs = (model(rows).logits[:, 2:-1] / temperature).log_softmax(-1)
    expected = samples * log_probs.gather(2, rows[:, 3:, None]).sum((1, 2)).exp()

    generator = Generator(model, [], 0)
    generator.tree.costs = replace(generator.tree.costs, pass_overhead=1000)
    counts = Counter(map(tuple, generator.generate([prompt] * samples, 3, temperature=temperature)))
    assert generator.tree.tokens > generator.tree.passes * 3  # it did draft
    observed = torch.tensor([float(counts[answer]) for answer in answers])

    rare = expected < 5
    observed, expected = (torch.cat([x[~rare], x[rare].sum()[None]]) for x in (observed, expected))
    chi_square = ((observed - expected) ** 2 / expected).sum()
    assert len(expected) > 10
    assert torch.special.gammaincc(torch.tensor((len(expected) - 1) / 2), chi_square / 2) > 0.01

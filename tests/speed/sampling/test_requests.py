"""Step-by-step use, and each request's own random draws."""

import pytest
import torch

from raytune_ft.core.errors import RunError
from raytune_ft.speed.sampling import decoding
from raytune_ft.speed.sampling import generator as generator_module
from raytune_ft.speed.sampling.generator import Generator
from raytune_ft.speed.sampling.options import Options
from tests.speed.sampling.models import EOS, lively, reference, related_prompts

both_paths = pytest.mark.parametrize("fast", [True, False])


def finish(generator):
    while generator.busy:
        generator.step()


@both_paths
def test_an_answer_is_the_same_whoever_else_runs_and_whenever_it_joins(fast):
    model, prompts = lively(), related_prompts()
    options = [Options(20), Options(24, 1.0), Options(5, 0.7, top_p=0.8), Options(20, 1.5, top_k=4)] * 2
    rows = list(zip(prompts, options, range(-1, 5), strict=False))
    alone, expected = Generator(model, EOS, 0, fast=not fast), []
    for row in rows:
        expected.append(alone.submit(*row))
        finish(alone)
    generator, requests = Generator(model, EOS, 0, fast=fast), []
    for row in reversed(rows):
        requests.insert(0, generator.submit(*row))
        assert requests[0] in generator.step()
    finish(generator)
    assert [request.ids for request in requests] == [request.ids for request in expected]
    assert requests[0].ids == reference(model, prompts[:1], 20)[0]
    assert [request.cut_off for request in requests] == [request.ids[-1] not in EOS for request in requests]
    assert {request.cut_off for request in requests} == {True, False}


@both_paths
def test_tokens_stream_and_a_cancelled_request_gets_no_more(fast):
    model, prompts = lively(), related_prompts()[:3]
    generator = Generator(model, [], 0, fast=fast)
    kept, running, waiting = (generator.submit(prompt, Options(40)) for prompt in prompts)
    generator.cancel(waiting)
    generator.step()
    so_far = list(running.ids)
    generator.cancel(running)
    assert 0 < len(kept.ids) < 40
    finish(generator)
    assert (running.ids, waiting.ids, running.done, running.cut_off) == (so_far, [], True, False)
    assert [kept.ids] == reference(model, prompts[:1], 40, eos=[99])


def test_a_finished_row_is_refilled_while_a_long_one_runs(monkeypatch):
    monkeypatch.setattr(generator_module, "_BATCH_ROWS", 2)
    generator = Generator(lively(), [], 0)
    long = generator.submit([7], Options(12, 5.0))
    short = [generator.submit([token], Options(1)) for token in range(10, 14)]
    assert [set(generator.step()) for _ in short] == [{long, request} for request in short]


def test_the_cache_limit_counts_a_shared_prompt_once(monkeypatch):
    monkeypatch.setattr(generator_module, "_cache_tokens", lambda _: 60)
    generator = Generator(lively(), [], 0)
    group = [generator.submit([7] * 40, Options(4, 5.0), seed) for seed in range(4)]
    other = generator.submit([8] * 100, Options(2))
    assert set(generator.step()) == set(group)
    finish(generator)
    assert len(other.ids) == 2  # alone, though it is over the limit


def test_answers_that_outgrow_the_cache_take_turns_and_stay_the_same(monkeypatch):
    model, prompts, options = lively(), [[token] for token in range(10, 16)], Options(30, 5.0)
    expected = Generator(model, [], 0).generate(prompts, 30, temperature=5.0)
    monkeypatch.setattr(generator_module, "_cache_tokens", lambda _: 60)
    monkeypatch.setattr(decoding, "_HORIZON", 4)
    generator = Generator(model, [], 0)
    requests = [generator.submit(prompt, options, seed) for seed, prompt in enumerate(prompts)]
    assert len(generator.step()) == 6
    while generator.busy:
        generator.step()
        assert len(generator.tree.cache) <= 60 + 16  # and one step's tokens
    assert [request.ids for request in requests] == expected


def test_a_conversation_that_waits_keeps_its_cache_while_others_take_turns():
    model = lively()
    generator = Generator(model, [], 0)
    slow, *others = (generator.submit([token] * 20, Options(3)) for token in range(10, 22))
    for _ in range(3):
        finish(generator)
        others = [generator.submit([*other.prompt, *other.ids, 9], Options(3)) for other in others]
    finish(generator)
    before = generator.tree.tokens
    turn = generator.submit([*slow.prompt, *slow.ids, 30, 31], Options(1))
    finish(generator)
    assert generator.tree.tokens - before == 1 + 2  # the last token that it wrote, and the two new ones
    assert [turn.ids] == reference(model, [turn.prompt], 1)


def test_running_requests_outlive_the_cache():
    model, prompts = lively(), related_prompts()
    generator = Generator(model, EOS, 0)
    requests = [generator.submit(prompt, Options(8)) for prompt in prompts]
    generator.step()
    generator.weights_changed()
    finish(generator)
    assert [request.ids for request in requests] == reference(model, prompts, 8)


@both_paths
def test_a_failed_step_drops_its_requests_and_the_next_ones_are_served(fast):
    model = lively()
    generator = Generator(model, EOS, 0, fast=fast)
    model.model.embed_tokens.weight.data[7] = torch.nan
    generator.submit([7], Options(4, 1.0))
    with pytest.raises(RunError, match="NaN"):
        generator.step()
    assert not generator.busy
    assert generator.generate([[10, 11]], 4) == reference(model, [[10, 11]], 4)


def test_a_batch_reports_each_row_as_it_ends():
    generator, ended = Generator(lively(), range(1, 12), 0), []
    torch.manual_seed(0)
    answers = generator.generate_batch(
        related_prompts(), Options(40, 1.0), lambda row, ids: ended.append((row, ids, generator.busy))
    )
    assert sorted((row, ids) for row, ids, _ in ended) == list(enumerate(answers))
    assert ended[0][2] and not ended[-1][2]

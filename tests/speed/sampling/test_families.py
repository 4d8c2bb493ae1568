"""Today's model families, in their publishers' classes."""

import pytest
import torch

from raytune_ft.speed.sampling.generator import Generator
from raytune_ft.speed.sampling.options import Options
from tests.families import FAMILIES, family_model
from tests.speed.families import count_tokens
from tests.speed.sampling.models import EOS, reference, related_prompts

HYBRIDS = {"qwen3_5", "lfm2", "granite4"}


@pytest.mark.parametrize("name", FAMILIES)
def test_answers_are_those_of_generate_and_a_groups_prompt_is_run_once(name):
    model, prompts = family_model(name).eval(), related_prompts()[-3:] * 4
    for weight_name, weight in model.named_parameters():
        if weight_name.endswith("sinks"):
            weight.data.normal_(1, 2)
    torch.manual_seed(0)
    expected = reference(model, prompts, 8, temperature=0.3)
    generator = Generator(model, EOS, 0)
    assert generator.enabled == (name not in HYBRIDS), generator.reason
    assert generator.enabled or generator.shares_prompts
    passes = count_tokens(model)
    torch.manual_seed(0)
    assert generator.generate_batch(prompts, Options(8, 0.3)) == expected
    assert passes[0][0] <= 3 * max(map(len, prompts))  # three of the twelve prompts are distinct


def test_where_the_cache_cannot_be_copied_every_row_is_run(monkeypatch, caplog):
    model, prompts = family_model("lfm2").eval(), related_prompts()
    monkeypatch.setattr("transformers.cache_utils.LinearAttentionCacheLayerMixin.reorder_cache", lambda *_: None)
    assert Generator(model, EOS, 0).generate(prompts, 4) == reference(model, prompts, 4)
    assert "Running each copy" in caplog.text

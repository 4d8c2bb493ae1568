import pytest
import torch

from raytune_ft.speed.sampling import half_weights
from raytune_ft.speed.sampling.generator import Generator
from tests.speed.sampling.models import EOS, lively, reference, related_prompts, with_lora

pytestmark = pytest.mark.skipif(not half_weights.can_copy(lively()), reason="needs FBGEMM")


@pytest.mark.parametrize("size", [1e-6, 1.0, 1e6])
def test_a_copy_holds_every_weight_exactly_or_is_not_made(size):
    torch.manual_seed(0)
    matrix = torch.randn(40, 32) * torch.logspace(0, -6, 32) * size
    stored = matrix.bfloat16().float()
    copy = half_weights.HalfWeights().of("layer", stored)
    assert torch.equal(copy.scaled_product(torch.eye(32)) / copy.scale, stored.T)
    assert half_weights.HalfWeights().of("layer", matrix) is None


def test_long_answers_bring_copies_that_follow_the_weights():
    model, prompts = with_lora(lively("qwen2").bfloat16().float()).eval(), related_prompts()
    generator = Generator(model, [], 0)

    def copies():
        return [copy for _, copy in generator.tree._halves._copies.values() if copy]

    generator.generate(prompts, 8)
    assert generator.tree._halves is None
    generator.generate(prompts, 60, temperature=5.0)
    assert len(copies()) == 2 * 4 + 1
    generator.eos_token_ids = EOS
    generator.weights_changed()
    assert generator.generate(prompts, 12) == reference(model, prompts, 12)
    model.merge_adapter()
    model.unload()
    assert generator.generate(prompts, 12) == reference(model, prompts, 12)

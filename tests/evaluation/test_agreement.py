import math

import pytest
import torch

from raytune_ft.evaluation.agreement import TopK, agreement, effect_in

REFERENCE = torch.tensor([[0.5, 0.25, 0.25, 0.0], [0.4, 0.39, 0.11, 0.1]]).log()
OTHER = torch.tensor([[0.25, 0.5, 0.125, 0.125], [0.39, 0.4, 0.11, 0.1]]).log()
SECOND_KL = 0.01 * math.log(0.4 / 0.39)


def test_kl_is_the_mean_over_positions_and_a_near_tie_agrees():
    found = agreement(REFERENCE, OTHER)
    assert found.kl == pytest.approx((0.5 * math.log(2) + SECOND_KL) / 2, rel=1e-5)
    assert found.top1 == 0.5


def test_tokens_that_a_server_leaves_out_count_as_one():
    found = TopK.of([{token: row[token].item() for token in (1, 0)} for row in OTHER]).agreement(REFERENCE)
    assert found.kl == pytest.approx((0.25 * math.log(2) + SECOND_KL) / 2, rel=1e-4)
    assert found.top1 == 0.5


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_a_model_that_goes_part_of_the_way_from_the_base_keeps_that_share(share):
    base, change = torch.randn(2, 50, 20, generator=torch.Generator().manual_seed(0))
    other, trained, start = ((base + 0.01 * part * change).log_softmax(-1) for part in (share, 1, 0))
    effect = effect_in(other, trained, start)
    assert (effect.share, effect.stray) == pytest.approx((share, (1 - share) ** 2), abs=0.01)
    assert effect_in(other, start, start) is None

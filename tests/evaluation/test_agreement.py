import math

import pytest
import torch

from raytune_ft.evaluation.agreement import Answered, agreement, served_agreement

REFERENCE = torch.tensor([[0.5, 0.25, 0.25, 0.0], [0.4, 0.39, 0.11, 0.1]]).log()
OTHER = torch.tensor([[0.25, 0.5, 0.125, 0.125], [0.39, 0.4, 0.11, 0.1]]).log()
SECOND_KL = 0.01 * math.log(0.4 / 0.39)


def test_kl_is_the_mean_over_positions_and_a_near_tie_agrees():
    found = agreement(REFERENCE, OTHER)
    assert found.kl == pytest.approx((0.5 * math.log(2) + SECOND_KL) / 2, rel=1e-5)
    assert found.top1 == 0.5


def test_tokens_that_a_server_leaves_out_count_as_one():
    class TwoLikeliest:
        def likeliest(self, ids, count):
            return {token: OTHER[len(ids) - 1, token].item() for token in (1, 0)}

    found = served_agreement(REFERENCE, TwoLikeliest(), [Answered([3], [0, 0])])
    assert found.kl == pytest.approx((0.25 * math.log(2) + SECOND_KL) / 2, rel=1e-4)
    assert found.top1 == 0.5

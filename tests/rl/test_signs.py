"""The metrics and warnings that say whether GRPO is learning."""

import math

import pytest
import torch

from raytune_ft.rl.diagnostics import RewardDiagnostics
from raytune_ft.rl.scoring import signal_metrics
from raytune_ft.training.stage import SelectionMetric

NONE = math.nan
# Three groups of two answers, scored by rewards a and b. In the last, a + 2b is equal.
SCORES = [[[1, 0], [0, 0]], [[0, 2], [4, 5]], [[2, 0], [0, 1]]]


def metrics(scores, scale="none", each_alone=False):
    return signal_metrics(torch.tensor(scores).float(), torch.tensor([1.0, 2.0]), ["a", "b"], scale, each_alone)


@pytest.mark.parametrize(
    ("scale", "each_alone", "share_of_a", "silent"),
    [
        ("none", False, (1 + 4) / (1 + 4 + 6), 1 / 3),
        ("batch", False, (1 + 4) / (1 + 4 + 6), 1 / 3),
        ("group", False, (1 + 0.4) / 2, 1 / 3),  # each group's parts over its own spread, 1 and 10
        ("group", True, 3 / (3 + 2 * 2), 0),  # a reward that differs at all counts by its weight
    ],
)
def test_a_rewards_share_of_the_advantage(scale, each_alone, share_of_a, silent):
    assert metrics(SCORES, scale, each_alone) == pytest.approx(
        {
            "rewards/a/advantage_share": share_of_a,
            "rewards/b/advantage_share": 1 - share_of_a,
            "no_signal_share": silent,
        },
        rel=1e-3,
    )


def test_a_reward_that_does_not_apply_counts_as_in_trl():
    found = metrics([[[1, NONE], [0, 1], [NONE, NONE]]], "group")
    assert found["rewards/a/advantage_share"] == pytest.approx(1 / 3)
    assert metrics([[[1, 1], [NONE, NONE]]], "group") == {"no_signal_share": 1}


def warned(steps, evaluations=(), rounds=100):
    diagnostics, evaluations = RewardDiagnostics(rounds), dict(evaluations)
    for step, logs in enumerate([{}, *steps]):
        diagnostics.see_step(step, logs)
        if step in evaluations:
            diagnostics.see_evaluation(step, SelectionMetric("score", evaluations[step]))
    return diagnostics.warnings


def test_only_a_run_of_fruitless_rounds_is_warned_of():
    silent, live = {"no_signal_share": 1.0}, {"no_signal_share": 0.75}
    assert warned([silent] * 4 + [live] + [silent] * 4) == []
    [warning] = warned([live] + [silent, {}] * 9)
    assert warning.startswith("in steps 2 to 10, all the answers to each prompt got the same reward")
    [warning] = warned([{"completions/clipped_ratio": 1.0}] * 2, rounds=2)
    assert warning.startswith("in steps 1 to 2, every answer was cut off")


def test_reward_that_rises_while_the_score_falls_is_warned_of():
    rising = [{"reward": float(step)} for step in range(1, 9)]
    [warning] = warned(rising, {0: 0.2, 4: 0.8, 8: 0.5})
    assert warning.startswith(
        "from step 4 to 8 the reward rose (3.5 to 7.5) while the held-out score fell (0.8 to 0.5)"
    )
    assert len(warned(rising, {0: 0.8, 8: 0.5})) == 1
    assert warned(rising, {0: 0.2, 4: 0.8, 8: 0.79}) == []
    assert warned(rising[::-1], {0: 0.8, 8: 0.5}) == []

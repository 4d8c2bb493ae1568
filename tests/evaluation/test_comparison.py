import random
from itertools import combinations
from statistics import fmean

import pytest

from raytune_ft.evaluation.comparison import compare_scores, mean_interval, pass_at
from raytune_ft.report.words import task_score, verdict_sentence


def paired(mended, broken, same):
    return compare_scores([0] * mended + [1] * (broken + same), [1] * mended + [0] * broken + [1] * same)


@pytest.mark.parametrize("k", [1, 2, 5])
def test_pass_at_k_is_the_mean_over_every_choice_of_k_samples(k):
    rows = [[1, 0, 0, 0, 0], [1, 1, 0.5, 0, 2], [0] * 5]
    assert pass_at(k, rows) == pytest.approx(fmean(max(some) >= 1 for row in rows for some in combinations(row, k)))


def test_a_missing_sample_is_no_failure():
    assert pass_at(1, [[1, None], [0, 1]]) == 0.75
    assert pass_at(2, [[1, None]]) is None


def test_a_share_has_wilsons_interval():
    assert mean_interval([1] * 81 + [0] * 182 + [None]) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert mean_interval([1] * 10) == pytest.approx((10 / (10 + 1.96**2), 1), abs=1e-4)


def test_the_bootstrap_is_paired():
    """Rows differ far more than the models do, which an unpaired interval would take for doubt."""
    rng = random.Random(0)
    a = [rng.uniform(0, 100) for _ in range(400)]
    found = compare_scores(a, [score + 0.2 + (-1) ** at for at, score in enumerate(a)])
    assert found.gain == pytest.approx(0.2) and found.verdict == "better"
    assert found.interval == pytest.approx((0.2 - 1.96 / 20, 0.2 + 1.96 / 20), abs=0.01)


@pytest.mark.parametrize(
    ("counts", "verdict", "words"),
    [
        ((3, 0, 0), "unclear", "too few to tell"),  # its bootstrap interval is [1, 1]
        ((5, 0, 95), "unclear", "too few to tell"),  # five heads in a row have p = 1/16
        ((12, 9, 500), "unclear", "too few to tell"),
        ((0, 0, 5), "unclear", "too few to tell"),
        ((0, 0, 50), "same", "The same on all 50 rows."),
        ((25, 3, 72), "better", "Better: +22.0 points"),
        ((0, 8, 92), "worse", "Worse: -8.0 points"),
    ],
)
def test_a_verdict_needs_enough_rows(counts, verdict, words):
    found = paired(*counts)
    assert found.verdict == verdict and words in verdict_sentence(found)


def test_rows_without_both_scores_are_counted_and_left_out():
    found = compare_scores([None, 0, 1, 1], [1, 1, None, None])
    assert (found.a, found.b, found.gain, found.rows, found.missing) == (2 / 3, 1, 1, 1, (1, 2))
    assert compare_scores([None], [1]).interval is None


def test_only_a_perfect_score_reads_as_one():
    assert [task_score(share, True) for share in (0, 0.004, 0.714, 0.996, 1)] == ["0%", "0.4%", "71%", "99.6%", "100%"]

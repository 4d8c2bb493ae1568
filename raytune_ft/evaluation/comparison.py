"""Task scores with their uncertainty: one model's mean reward, pass@k, and two models compared on the same rows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import TYPE_CHECKING

from raytune_ft.evaluation.metrics import interval
from raytune_ft.stage.records import RewardComparison, Verdict

if TYPE_CHECKING:
    from raytune_ft.evaluation.answers import ScoredAnswer

Scores = Sequence[float | None]  # one reward's, row by row
_RESAMPLES = 4000
_BATCHES = 40  # all at once would take gigabytes for a large file
_Z = 1.959964
_ENOUGH_TO_CALL_ALIKE = 30  # rows; if none of them differs, fewer than a tenth of all such rows would


def is_pass_fail(scores: Iterable[float | None]) -> bool:
    return all(score in (0, 1, None) for score in scores)


def mean_of(scores: Scores) -> float | None:
    """A missing score is left out, and never counts as 0."""
    known = [score for score in scores if score is not None]
    return fmean(known) if known else None


def mean_interval(scores: Scores) -> tuple[float, float] | None:
    """The mean's 95% interval: Wilson's for scores of 0 and 1, which is right near 0% and 100% too, else Student's."""
    known = [score for score in scores if score is not None]
    if known and is_pass_fail(known):
        count, share = len(known), fmean(known)
        middle = (count * share + _Z**2 / 2) / (count + _Z**2)
        reach = _Z * math.sqrt(count * share * (1 - share) + _Z**2 / 4) / (count + _Z**2)
        return max(0.0, middle - reach), min(1.0, middle + reach)
    found = interval([(score, 1) for score in known])
    return None if found["low"] is None or found["high"] is None else (found["low"], found["high"])


def pass_at(k: int, samples: Iterable[Scores]) -> float | None:
    """The unbiased estimator of Chen et al. 2021, arXiv 2107.03374, over the rows that have k scored samples.

    A sample passes with a score of at least 1.
    """
    chances = []
    for scores in samples:
        passed = [score >= 1 for score in scores if score is not None]
        if len(passed) >= k:
            chances.append(1 - math.comb(len(passed) - sum(passed), k) / math.comb(len(passed), k))
    return mean_of(chances)


def compare_answers(a: Sequence[ScoredAnswer], b: Sequence[ScoredAnswer]) -> dict[str, RewardComparison]:
    """By each reward that scored both."""
    names = [name for name in b[0].rewards if name in a[0].rewards]
    return {
        name: compare_scores([each.rewards[name] for each in a], [each.rewards[name] for each in b]) for name in names
    }


def compare_scores(a: Scores, b: Scores) -> RewardComparison:
    """The gain and its interval are over the rows that have both scores."""
    changes = [new - old for old, new in zip(a, b, strict=True) if old is not None and new is not None]
    span, verdict = _judged(changes)
    return RewardComparison(
        a=mean_of(a),
        b=mean_of(b),
        gain=mean_of(changes),
        interval=span,
        verdict=verdict,
        rows=len(changes),
        mended=sum(change > 0 for change in changes),
        broken=sum(change < 0 for change in changes),
        missing=(list(a).count(None), list(b).count(None)),
        pass_fail=is_pass_fail([*a, *b]),
    )


def _judged(changes: list[float]) -> tuple[tuple[float, float] | None, Verdict]:
    """A paired percentile bootstrap, seeded so that the same answers give the same interval.

    On a few rows that interval is too narrow: three gains of 1 give [1, 1]. So a verdict also has to pass a
    permutation test, in which each row's two scores swap places at random.
    """
    import numpy as np

    if not changes:
        return None, "unclear"
    count, random = len(changes), np.random.default_rng(0)
    values, times = np.unique(changes, return_counts=True)
    batches = [(_RESAMPLES // _BATCHES, len(values))] * _BATCHES
    resampled = np.concatenate([random.multinomial(count, times / count, size) @ values / count for size, _ in batches])
    low, high = map(float, np.quantile(resampled, [0.025, 0.975]))
    if not any(changes):
        return (low, high), "same" if count >= _ENOUGH_TO_CALL_ALIKE else "unclear"
    swapped = np.concatenate([(2 * random.binomial(times, 0.5, shape) - times) @ values for shape in batches])
    by_chance = np.mean(np.abs(swapped) >= abs(times @ values) * (1 - 1e-9))
    if by_chance >= 0.05 or low <= 0 <= high:
        return (low, high), "unclear"
    return (low, high), "better" if low > 0 else "worse"

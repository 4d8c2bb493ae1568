from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raytune_ft.speed.sampling import blocks
from raytune_ft.speed.sampling.blocks import Run, plan
from raytune_ft.speed.sampling.cache import ROOT, PrefixCache

ROWS = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), min_size=1, max_size=8)
PRICES = st.sampled_from([blocks._CPU, blocks._GPU, replace(blocks._CPU, read=10**6, gather=1, attention_call=20)])
quick = settings(max_examples=80, deadline=None, derandomize=True, database=None)


def prefixes(rows):
    return {tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)}


@quick
@given(ROWS, ROWS)
def test_the_cache_holds_each_retained_prefix_once(first, second):
    cache = PrefixCache()
    paths = [cache.extend(ROOT, row) for row in first]
    assert len(cache) == len(prefixes(first))
    cache.computed[:] = True
    cache.retain(paths[::2])
    for row in second:
        path = cache.extend(ROOT, row)
        assert cache.tokens[path].tolist() == row
        assert cache.computed[path].tolist() == [tuple(row[: i + 1]) in prefixes(first[::2]) for i in range(len(row))]
    assert len(cache) == len(prefixes(first[::2] + second))


@quick
@given(ROWS, st.integers(1, 4), PRICES)
def test_each_query_sees_its_ancestors_once_and_nothing_else(rows, new, prices):
    cache = PrefixCache()
    runs = [Run(cache.extend(ROOT, row), np.arange(len(row))[-new:]) for row in rows]
    expected = [list(enumerate(run.path[: end + 1][::-1].tolist())) for run in runs for end in run.positions]
    seen = {}
    for call in plan(runs, prices):
        for (block, line), query in np.ndenumerate(call.queries):
            distances = call.distances[block, line]
            slots = np.arange(len(distances)) if call.slots is None else call.slots[block]
            seen[query] = sorted((d, s) for d, s in zip(distances.tolist(), slots.tolist(), strict=True) if d >= 0)
    assert [seen[query] for query in range(len(expected))] == expected


@pytest.mark.parametrize("prices", [blocks._CPU, blocks._GPU])
def test_masks_grow_with_the_rows_and_not_with_their_square(prices):
    def cells(rows):
        cache = PrefixCache()
        runs = [Run(cache.extend(ROOT, [0] * 100 + [row + 1] * 200), np.arange(296, 300)) for row in range(rows)]
        return sum(call.distances.size for call in plan(runs, prices))

    assert cells(240) <= 11 * cells(24)

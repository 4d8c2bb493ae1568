from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from raytune_ft.speed.sampling import blocks
from raytune_ft.speed.sampling.attention import _Call
from raytune_ft.speed.sampling.blocks import Run, plan
from raytune_ft.speed.sampling.cache import ROOT, PrefixCache

ROWS = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), min_size=1, max_size=8)
PRICES = st.sampled_from([blocks._CPU, blocks._GPU, replace(blocks._CPU, attention_call=0)])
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
@given(ROWS, st.integers(1, 4), PRICES, st.sampled_from([None, 3]))
def test_each_query_sees_its_ancestors_once_and_nothing_else(rows, new, prices, window):
    cache = PrefixCache()
    runs = [Run(cache.extend(ROOT, row), np.arange(len(row))[-new:]) for row in rows]
    expected = [run.path[: end + 1][-(window or 99) :].tolist() for run in runs for end in run.positions]
    positions, seen = torch.from_numpy(np.concatenate([run.positions for run in runs])), {}
    for call in plan(runs, prices):
        mask = _Call(*map(torch.from_numpy, call), positions)._mask(window, 1, torch.float32)[:, 0].numpy()
        assert (mask == 0).any(2).all()
        for (block, line), token in np.ndenumerate(call.queries[0]):
            seen[token] = call.slots[block][mask[block, line] == 0].tolist()
    assert [seen[token] for token in range(len(expected))] == expected


@pytest.mark.parametrize("prices", [blocks._CPU, blocks._GPU])
@pytest.mark.parametrize(("group", "shared", "most_read"), [(1, 0, 1.03), (64, 30, 1.03), (8, 3950, 0.2)])
def test_64_rows_of_4000_tokens_attend_to_little_but_their_own_keys(prices, group, shared, most_read):
    runs = []
    for row in range(64):
        path = np.arange(4000) + row * 4000
        path[:shared] -= row % group * 4000
        runs.append(Run(path, np.array([3999])))
    calls = plan(runs, prices)
    assert sum(call.slots.size * call.queries.shape[2] for call in calls) <= 1.6 * 64 * 4000
    assert sum(call.slots.size for call in calls) <= most_read * 64 * 4000

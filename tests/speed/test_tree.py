import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytune_ft.speed.tree import attention_blocks, build_tree

# Few tokens, so that rows often start alike; 256 and 257 end in the same byte as 0 and 1.
ROWS = st.lists(st.lists(st.sampled_from([0, 1, 256, 257]), max_size=9), min_size=1, max_size=8)


def tree_of(rows, left_pad=False):
    width = max(map(len, rows)) + 1
    input_ids, real = np.zeros((len(rows), width), dtype=np.int64), np.zeros((len(rows), width), dtype=bool)
    for index, row in enumerate(rows):
        span = slice(width - len(row), width) if left_pad else slice(len(row))
        input_ids[index, span], real[index, span] = row, True
    return build_tree(input_ids, real)


def paths(tree):
    return [row[row >= 0].tolist() for row in tree.nodes]


def test_a_small_tree():
    tree = tree_of([[5, 7], [5, 6, 8], [5, 6]])
    assert tree.tokens.tolist() == [5, 6, 8, 7]
    assert tree.depth.tolist() == [0, 1, 2, 1]
    assert tree.last.tolist() == [3, 2, 2, 3]
    assert tree.leaves.tolist() == [2, 3]
    assert paths(tree) == [[0, 3], [0, 1, 2], [0, 1]]


@given(ROWS, st.booleans())
def test_each_distinct_prefix_is_one_node(rows, left_pad):
    tree = tree_of(rows, left_pad)
    pairs = set()
    for row, path in zip(rows, paths(tree), strict=True):
        assert tree.tokens[path].tolist() == row
        assert tree.depth[path].tolist() == list(range(len(row)))
        pairs |= {(tuple(row[: depth + 1]), node) for depth, node in enumerate(path)}
    assert len(tree) == len(pairs) == len({prefix for prefix, _ in pairs})


@given(ROWS, st.integers(1, 8), st.none() | st.integers(1, 6), st.integers(0, 8))
def test_each_node_attends_to_its_own_row_and_nothing_else(rows, block_size, window, causal_from):
    tree = tree_of(rows)
    expected = {node: path[: depth + 1][-(window or 99) :] for path in paths(tree) for depth, node in enumerate(path)}
    seen = []
    for block in attention_blocks(tree, block_size, window, causal_from):
        visible = np.tri(len(block.keys), dtype=bool) if block.visible is None else block.visible
        outputs = list(zip(block.queries.tolist(), visible, strict=True))[block.start - block.stop :]
        seen += [(node, block.keys[row].tolist()) for node, row in outputs]
    assert seen == sorted(expected.items())


@pytest.mark.parametrize(("prompt", "rows"), [(256, 8), (256, 80), (4064, 8), (4064, 80)])
def test_work_and_masks_grow_with_the_distinct_tokens(prompt, rows):
    tree = tree_of([[1] * prompt + [2 + row] * 32 for row in range(rows)])
    blocks = attention_blocks(tree, 192)
    assert len(tree) == prompt + rows * 32
    assert sum(len(block.queries) for block in blocks) == len(tree)
    assert max(len(block.keys) for block in blocks) <= prompt + 32 + 192
    assert sum(block.visible.size for block in blocks if block.visible is not None) <= rows * 32 * (prompt + 32 + 192)


@pytest.mark.parametrize(("causal_from", "most_per_token"), [(0, 0), (1024, 300)])
@pytest.mark.parametrize("rows", [4, 64])
def test_masks_of_rows_that_share_nothing_grow_with_the_rows_not_their_square(rows, causal_from, most_per_token):
    tree = tree_of([[row] * (100 + 50 * (row % 5)) for row in range(rows)])
    blocks = attention_blocks(tree, 128, None, causal_from)
    assert max(len(block.keys) for block in blocks) <= 300
    assert sum(block.visible.size for block in blocks if block.visible is not None) <= most_per_token * len(tree)

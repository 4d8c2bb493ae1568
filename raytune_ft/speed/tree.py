"""A batch as a prefix tree: rows that start alike share those tokens."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Tree:
    """Nodes are numbered depth first, so node `a` is `b` or one of its ancestors if `a <= b <= last[a]`."""

    tokens: Ints  # [nodes]
    depth: Ints  # [nodes], the position within a row
    last: Ints  # [nodes], the highest-numbered descendant
    nodes: Ints  # [batch, time], the node of each position; -1 at padding
    leaves: Ints  # ascending; the nodes after one leaf and up to the next form a chain

    def __len__(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True)
class Block:
    """One call of attention, which gives the outputs of nodes `start` to `stop`."""

    start: int
    stop: int
    keys: Ints
    visible: NDArray[np.bool_] | None  # [stop - start, keys]; None if the keys are one row, to be run causally

    @property
    def queries(self) -> Ints:
        return self.keys if self.visible is None else np.arange(self.start, self.stop)


def build_tree(input_ids: Ints, real: NDArray[np.bool_], starts: NDArray[np.bool_] | None = None) -> Tree:
    """`starts` marks where each row begins, if several are packed into one line of the batch."""
    if starts is None:
        starts = real & (real.cumsum(axis=1) == 1)
    cuts = np.flatnonzero(starts[real])[1:]
    rows, places = np.split(input_ids[real], cuts), np.split(np.flatnonzero(real), cuts)
    capacity = int(real.sum())
    tokens, depth, last = (np.empty(capacity, dtype=np.int64) for _ in range(3))
    nodes = np.full(input_ids.shape, -1, dtype=np.int64)
    leaves: list[int] = []
    size = 0
    before = path = np.empty(0, dtype=np.int64)
    # Once rows are sorted, none shares more with an earlier row than with the one just before it.
    for index in sorted(range(len(rows)), key=lambda index: rows[index].tobytes()):
        row = rows[index]
        shared = _common_length(before, row)
        new = np.arange(size, size + len(row) - shared)
        path = np.concatenate([path[:shared], new])
        if len(new):
            if shared and shared == len(before):
                leaves.pop()
            tokens[new], depth[new], last[path] = row[shared:], np.arange(shared, len(row)), new[-1]
            leaves.append(new[-1])
            size += len(new)
        nodes.flat[places[index]] = path
        before = row
    return Tree(tokens[:size], depth[:size], last[:size], nodes, np.array(leaves, dtype=np.int64))


def attention_blocks(tree: Tree, block_size: int, window: int | None = None, causal_from: int = 0) -> list[Block]:
    """Covers the nodes in order. No block sees more than one row's keys and its own, so work is linear in the nodes.

    Rows shorter than `causal_from` go in masked blocks even where they could be run causally.
    """
    blocks: list[Block] = []
    covered = start = 0
    for leaf in tree.leaves.tolist():
        stop, length = leaf + 1, int(tree.depth[leaf]) + 1
        # A causal kernel skips half of the square, which pays for repeating a prefix of up to half the row.
        if 2 * (stop - start) >= max(length, block_size):
            blocks += _masked_blocks(tree, covered, start, block_size, window)
            if causal_from <= length <= (window or length):
                blocks.append(Block(start, stop, np.flatnonzero(tree.last[:stop] >= leaf), None))
            else:
                blocks += _masked_blocks(tree, start, stop, block_size, window)
            covered = stop
        start = stop
    return blocks + _masked_blocks(tree, covered, len(tree), block_size, window)


def _masked_blocks(tree: Tree, first: int, end: int, block_size: int, window: int | None) -> list[Block]:
    if first == end:
        return []
    blocks = []
    for queries in np.array_split(np.arange(first, end), -(-(end - first) // block_size)):
        start, stop = int(queries[0]), int(queries[-1]) + 1
        keys = np.flatnonzero(tree.last[:stop] >= start)
        visible = (keys <= queries[:, None]) & (queries[:, None] <= tree.last[keys])
        if window is not None:
            visible &= tree.depth[queries, None] - tree.depth[keys] < window
            seen = visible.any(axis=0)
            keys, visible = keys[seen], visible[:, seen]
        blocks.append(Block(start, stop, keys, visible))
    return blocks


def _common_length(one: Ints, other: Ints) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length

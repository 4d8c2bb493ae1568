"""Plans a forward pass: which keys each token's attention reads, and the shapes that all is padded to.

A row attends to its own keys alone. Neighbouring rows form a block where reading their common prefix once saves more
than their masked tails waste. Blocks of about one size are padded and run as one attention call.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from raytune_ft.speed.sampling.cache import Path

_READ = 10  # fetching a key and its value from the cache, in query-key products
_CALL_KEYS = 2**16
_CALL_PRODUCTS = 2**23


@dataclass(frozen=True)
class Costs:
    """Of one kind of device. They steer speed and memory, never the result."""

    pass_overhead: int
    """What a forward pass costs however small it is (reading the weights, launching kernels), in tokens."""
    tile: int
    """Matrix kernels take as long for a part of this many tokens as for all."""
    pass_tokens: int
    """The most tokens in one forward pass."""
    attention_call: int
    """One more attention call in each layer, in query-key products."""
    scratch_floats: int
    """The room for one step's logits, and again for the noise that is drawn ahead."""
    static: bool
    """Whether padding is cheap enough to give pass after pass the same shapes."""

    def padded(self, size: int, least: int = 1) -> int:
        """With static shapes, the next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on, from `least` up."""
        if not self.static:
            return size
        step = 1 << max(0, size.bit_length() - 2)
        return max(least, -(-size // step) * step)

    def padded_tokens(self, count: int) -> int:
        # On a CPU, a part of a tile is even slower than a full one, but very few tokens get a kernel of their own.
        return self.padded(count + -count % self.tile) if self.static or count > self.tile // 2 else count


_CPU = Costs(pass_overhead=16, tile=8, pass_tokens=512, attention_call=4_000, scratch_floats=2**26, static=False)
_GPU = Costs(pass_overhead=256, tile=16, pass_tokens=2048, attention_call=2**20, scratch_floats=2**27, static=True)


def costs_of(device: torch.device) -> Costs:
    return _CPU if device.type == "cpu" else _GPU


@dataclass
class Run:
    """The positions of one row that this pass computes. The path ends at the last of them."""

    path: Path
    positions: np.ndarray


@dataclass
class _Block:
    """Its keys are the prefix that all its runs share, and then each run's tail."""

    runs: list[Run]
    first_token: int
    queries: int
    shared: int
    path_lengths: int

    @property
    def keys(self) -> int:
        return self.path_lengths - (len(self.runs) - 1) * self.shared

    @property
    def cost(self) -> int:
        return self.keys * (_READ + self.queries)


class Call(NamedTuple):
    """Blocks padded to one size."""

    slots: np.ndarray
    """[blocks, keys]: where each key lies in the cache."""
    queries: np.ndarray
    """[3, blocks, queries]: each query's token (-1 for padding), its block's shared keys, and where its tail starts."""


def plan(runs: Sequence[Run], costs: Costs) -> list[Call]:
    return [_pad(group, costs) for group in _group_by_size(_merge_neighbours(runs), costs)]


def _merge_neighbours(runs: Sequence[Run]) -> list[_Block]:
    blocks: list[_Block] = []
    token = 0
    for run in runs:
        block = _Block([run], token, len(run.positions), len(run.path), len(run.path))
        token += block.queries
        if blocks and (both := _joined(blocks[-1], run)).cost <= blocks[-1].cost + block.cost:
            blocks[-1] = both
        else:
            blocks.append(block)
    return blocks


def _joined(block: _Block, run: Run) -> _Block:
    length = min(block.shared, len(run.path))
    shared = int(np.count_nonzero(block.runs[0].path[:length] == run.path[:length]))  # paths never meet again
    queries = block.queries + len(run.positions)
    return _Block([*block.runs, run], block.first_token, queries, shared, block.path_lengths + len(run.path))


def _group_by_size(blocks: list[_Block], costs: Costs) -> list[list[_Block]]:
    groups: list[list[_Block]] = []
    queries = keys = 0
    for block in sorted(blocks, key=lambda block: (block.queries, block.keys), reverse=True):
        count, widest = len(groups[-1]) if groups else 0, max(keys, block.keys)
        together = (count + 1) * widest * (_READ + queries)
        apart = count * keys * (_READ + queries) + block.cost
        fits = (count + 1) * costs.padded(widest) <= _CALL_KEYS and together <= _CALL_PRODUCTS
        if count and fits and together <= apart + costs.attention_call:
            groups[-1].append(block)
            keys = widest
        else:
            groups.append([block])
            queries, keys = block.queries, block.keys
    return groups


def _pad(blocks: list[_Block], costs: Costs) -> Call:
    count, height = costs.padded(len(blocks)), costs.padded(max(block.queries for block in blocks))
    # Fused attention kernels copy a mask whose width is not a multiple of 16.
    width = costs.padded(-(-max(block.keys for block in blocks) // 16) * 16, least=128)
    # Padding reads a key that exists, because attention multiplies even a masked value by its weight.
    slots = np.full((count, width), blocks[0].runs[0].path[0])
    queries = np.zeros((3, count, height), dtype=np.int64)
    queries[0] = -1
    for index, block in enumerate(blocks):
        slots[index, : block.shared] = block.runs[0].path[: block.shared]
        queries[0, index, : block.queries] = np.arange(block.first_token, block.first_token + block.queries)
        queries[1, index] = block.shared
        top, start = 0, block.shared
        for run in block.runs:
            tail = run.path[block.shared :]
            slots[index, start : start + len(tail)] = tail
            queries[2, index, top : top + len(run.positions)] = start
            top, start = top + len(run.positions), start + len(tail)
    return Call(slots, queries)

"""Block-sparse attention: plans a pass as blocks of queries and keys, so that no mask spans unrelated rows.

Neighbouring rows share a block where reading their common keys once saves more than the masked products waste.
Blocks of about one size are padded and run as one call.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from raytune_ft.speed.sampling.cache import Path

_UNSEEN = np.iinfo(np.int32).max
_ALIGN = 16  # fused attention kernels copy a mask whose width is not a multiple of this
_CALL_KEYS = 2**16
_CALL_PRODUCTS = 2**23


@dataclass(frozen=True)
class Costs:
    """Of one kind of device. They steer speed and memory, never the result."""

    pass_overhead: int
    """What a forward pass costs however small it is (reading the weights, launching kernels), in tokens."""
    pass_tokens: int
    """The most tokens in one forward pass."""
    read: int
    """Reading a key and its value where they lie, in query-key products."""
    gather: int
    """Copying them into a block first, and then reading them."""
    attention_call: int
    """One more attention call in each layer, in query-key products."""
    scratch_floats: int
    """The room for one round's logits, and again for the noise that is drawn ahead."""


_CPU = Costs(pass_overhead=24, pass_tokens=512, read=3, gather=10, attention_call=4_000, scratch_floats=2**26)
_GPU = Costs(pass_overhead=256, pass_tokens=2048, read=32, gather=96, attention_call=2**20, scratch_floats=2**27)


def costs_of(device: torch.device) -> Costs:
    return _CPU if device.type == "cpu" else _GPU


@dataclass
class Run:
    """The positions of one row that this pass computes. The path ends at the last of them."""

    path: Path
    positions: np.ndarray


@dataclass
class Block:
    runs: list[Run] = field(default_factory=list)
    first_query: int = 0
    queries: int = 0
    keys: int = 0
    columns: list[np.ndarray] = field(default_factory=list)
    """For each run, where its path stands among the block's keys."""


@dataclass
class Call:
    """Blocks padded to one size."""

    queries: np.ndarray
    """[blocks, queries]: the index of each query among the pass's tokens, and -1 for padding."""
    slots: np.ndarray | None
    """[blocks, keys], or None where the keys are the start of the store, as it lies."""
    distances: np.ndarray
    """[blocks, queries, keys]: how far back each key is from each query. Negative where the query can't see it."""


def plan(runs: Sequence[Run], costs: Costs) -> list[Call]:
    blocks = _merge_neighbours(runs, costs)
    queries = sum(block.queries for block in blocks)
    span = max(int(run.path.max()) for run in runs) + 1
    if span * (costs.read + queries) <= sum(block.keys * (costs.gather + block.queries) for block in blocks):
        return [_pad([Block(list(runs), 0, queries, span, [run.path for run in runs])], in_place=True)]
    return [_pad(group, in_place=False) for group in _group_by_size(blocks, costs)]


def _merge_neighbours(runs: Sequence[Run], costs: Costs) -> list[Block]:
    blocks = [Block()]
    for run in runs:
        block, queries, length = blocks[-1], len(run.positions), len(run.path)
        shared = _common_length(block.runs[-1].path, run.path) if block.runs else 0
        together = (block.keys + length - shared) * (costs.gather + block.queries + queries)
        if together > block.keys * (costs.gather + block.queries) + length * (costs.gather + queries):
            block, shared = Block(first_query=block.first_query + block.queries), 0
            blocks.append(block)
        own = np.arange(block.keys, block.keys + length - shared)
        block.columns.append(np.concatenate([block.columns[-1][:shared], own]) if shared else own)
        block.runs.append(run)
        block.queries += queries
        block.keys += len(own)
    return blocks


def _common_length(first: Path, second: Path) -> int:
    # Paths in a tree never meet again once they part.
    length = min(len(first), len(second))
    return int(np.count_nonzero(first[:length] == second[:length]))


def _group_by_size(blocks: list[Block], costs: Costs) -> list[list[Block]]:
    groups: list[list[Block]] = []
    queries = keys = 0
    for block in sorted(blocks, key=lambda block: (block.queries, block.keys), reverse=True):
        count, widest = len(groups[-1]) if groups else 0, max(keys, block.keys)
        together = (count + 1) * widest * (costs.gather + queries)
        apart = count * keys * (costs.gather + queries) + block.keys * (costs.gather + block.queries)
        fits = (count + 1) * widest <= _CALL_KEYS and together <= _CALL_PRODUCTS
        if count and fits and together <= apart + costs.attention_call:
            groups[-1].append(block)
            keys = widest
        else:
            groups.append([block])
            queries, keys = block.queries, block.keys
    return groups


def _pad(blocks: list[Block], in_place: bool) -> Call:
    height = max(block.queries for block in blocks)
    width = -(-max(block.keys for block in blocks) // _ALIGN) * _ALIGN
    queries = np.full((len(blocks), height), -1)
    slots = np.zeros((len(blocks), width), dtype=np.int64)
    distances = np.zeros((len(blocks), height, width), dtype=np.int32)
    for index, block in enumerate(blocks):
        queries[index, : block.queries] = np.arange(block.first_query, block.first_query + block.queries)
        top = 0
        for run, columns in zip(block.runs, block.columns, strict=True):
            slots[index, columns] = run.path
            key_positions = np.full(width, _UNSEEN, dtype=np.int32)
            key_positions[columns] = np.arange(len(columns))
            distances[index, top : top + len(run.positions)] = run.positions[:, None] - key_positions
            top += len(run.positions)
    return Call(queries, None if in_place else slots, distances)

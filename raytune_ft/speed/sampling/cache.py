"""The KV cache, as a prefix tree: keys and values are kept once for each distinct prefix.

A prefix is a node of a tree, and a node is a slot in each layer's store. A row is its path: the slots of its
tokens, so that a slot's place in the path is its position.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

Path = np.ndarray
ROOT: Path = np.empty(0, dtype=np.int64)
_GRAIN = 256


class PrefixCache:
    def __init__(self) -> None:
        self.tokens = np.empty(0, dtype=np.int64)
        self.computed = np.empty(0, dtype=bool)
        self._used = np.empty(0, dtype=bool)
        self._parents = np.empty(0, dtype=np.int64)
        self._children: dict[tuple[int, int], int] = {}
        self._free: list[int] = []
        self._stores: dict[int, torch.Tensor] = {}

    def __len__(self) -> int:
        return len(self._children)

    def find(self, tokens: Sequence[int]) -> Path:
        """The path of as much of the start of `tokens` as is here."""
        slots = [-1]
        for token in tokens:
            if (slot := self._children.get((slots[-1], token))) is None:
                break
            slots.append(slot)
        return np.array(slots[1:], dtype=np.int64)

    def extend(self, path: Path, tokens: Sequence[int]) -> Path:
        """`path` followed by `tokens`. A new node is not `computed` until a forward pass has filled its slot."""
        slots = [int(path[-1]) if len(path) else -1]
        for token in tokens:
            slot = self._children.get((slots[-1], token))
            slots.append(self._add(slots[-1], token) if slot is None else slot)
        return np.concatenate([path, np.array(slots[1:], dtype=np.int64)])

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def spare(self) -> int:
        """The slot after the last node's, to which padding is written."""
        return len(self.tokens)

    def reserve(self, nodes: int) -> None:
        """Makes room for that many in all, so that the stores keep their shape until then."""
        while len(self.tokens) < nodes:
            self._grow()

    def marks(self, paths: Iterable[Path], earlier: np.ndarray | None = None) -> np.ndarray:
        """For each slot, whether it is on one of `paths` or was marked `earlier`."""
        marks = np.zeros_like(self._used)
        if earlier is not None:
            marks[: len(earlier)] = earlier
        for path in paths:
            marks[path] = True
        return marks

    def retain(self, paths: Iterable[Path]) -> None:
        """Frees every node that is on none of `paths`."""
        kept = self.marks(paths)
        dropped = np.flatnonzero(self._used & ~kept)
        if len(dropped):
            for edge in zip(self._parents[dropped].tolist(), self.tokens[dropped].tolist(), strict=True):
                del self._children[edge]
            self._used = kept
            self._list_free()

    def store(self, layer: int, slots: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        """Writes a row of `states` at each of `slots`, and returns the layer's whole store."""
        store = self._stores.get(layer)
        if store is None or store.shape[0] <= self.spare:
            grown = states.new_empty(self.spare + 1, states.shape[1])  # on a CPU, only what is written takes memory
            if store is not None:
                grown[: len(store)] = store
            store = self._stores[layer] = grown
        return store.index_copy_(0, slots, states)

    def _add(self, parent: int, token: int) -> int:
        if not self._free:
            self._grow()
        slot = self._children[parent, token] = self._free.pop()
        self._parents[slot], self.tokens[slot], self._used[slot], self.computed[slot] = parent, token, True, False
        return slot

    def _grow(self) -> None:
        more = (0, (len(self.tokens) // 2 // _GRAIN + 1) * _GRAIN)
        self.tokens, self._parents = np.pad(self.tokens, more), np.pad(self._parents, more)
        self.computed, self._used = np.pad(self.computed, more), np.pad(self._used, more)
        self._list_free()

    def _list_free(self) -> None:
        # The lowest slot goes first, so that reserved memory stays untouched until it is needed.
        self._free = np.flatnonzero(~self._used)[::-1].tolist()

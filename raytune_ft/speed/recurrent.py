"""Prefix sharing in hybrid models: their recurrent and convolutional layers get the tree back as whole rows.

Only the convolution and the scan run on rows. The layer's projections work token by token, and stay on the nodes.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raytune_ft.speed.attention import FOLD, Fold
from raytune_ft.speed.tree import Tree


def recurrent_modules(backbone: nn.Module) -> list[nn.Module]:
    """Mamba's mixers, gated delta nets and short convolutions: each has a causal convolution."""
    return [
        module
        for module in backbone.modules()
        if hasattr(module, "layer_idx")
        and not hasattr(module, "is_causal")
        and any(isinstance(child, nn.Conv1d) for child in module.children())
    ]


def route_recurrent(module: nn.Module) -> list[Any]:
    rows = _WholeRows()
    handles = [
        module.register_forward_pre_hook(rows.enter, with_kwargs=True),
        module.register_forward_hook(rows.leave, always_call=True),
    ]
    for child in module.children():
        if isinstance(getattr(child, "base_layer", child), nn.Linear):
            handles += [child.register_forward_pre_hook(rows.narrow), child.register_forward_hook(rows.widen)]
    return handles


class _WholeRows:
    def __init__(self) -> None:
        self.indices: tuple[Tensor, Tensor] | None = None  # while the module runs on a tree

    def enter(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        fold: Fold | None = kwargs.get(FOLD)
        if fold is None:
            return None
        hidden = kwargs["hidden_states"]
        if (key := ("rows", hidden.device)) not in fold.layouts:
            fold.layouts[key] = tuple(torch.from_numpy(index).to(hidden.device) for index in _rows_of(fold.tree))
        self.indices = fold.layouts[key]
        # Rows are padded on the right, which no earlier token sees, so they need no mask.
        rest = {name: value for name, value in kwargs.items() if name not in (FOLD, "position_ids")}
        return args, rest | {"hidden_states": self.widen(module, args, hidden), "attention_mask": None}

    def leave(self, module: nn.Module, args: Any, output: Tensor | None) -> Tensor | None:
        nodes = None if output is None else self.narrow(module, (output,))[0]
        self.indices = None
        return nodes

    def narrow(self, module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """[rows, time, width] to [1, nodes, width]."""
        if self.indices is None:
            return args
        return args[0].flatten(0, 1).index_select(0, self.indices[1])[None], *args[1:]

    def widen(self, module: nn.Module, args: Any, nodes: Tensor) -> Tensor:
        if self.indices is None:
            return nodes
        rows = self.indices[0]
        return nodes.squeeze(0).index_select(0, rows.flatten()).unflatten(0, rows.shape)


def _rows_of(tree: Tree) -> tuple[np.ndarray, np.ndarray]:
    """The nodes on the way to each leaf, as [leaves, time], and each node's first place among them."""
    rows = np.repeat(tree.leaves[:, None], tree.depth.max() + 1, axis=1)
    for row, leaf in zip(rows, tree.leaves, strict=True):
        row[: tree.depth[leaf] + 1] = np.flatnonzero(tree.last[: leaf + 1] >= leaf)
    return rows, np.unique(rows, return_index=True)[1]

"""The forward pass: runs the model on the nodes of the prefix cache that rows need, each node once."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from raytune_ft.speed.checks import causal_lm
from raytune_ft.speed.sampling.attention import TreeAttention
from raytune_ft.speed.sampling.blocks import Run, costs_of, plan
from raytune_ft.speed.sampling.cache import Path, PrefixCache
from raytune_ft.speed.sampling.folding import Folder
from raytune_ft.speed.sampling.switches import replaced


class TreeModel:
    def __init__(self, model: Any) -> None:
        self.model = causal_lm(model)
        self.device: torch.device = self.model.device
        self.vocabulary: int = self.model.config.get_text_config().vocab_size
        self.costs = costs_of(self.device)
        self.cache = PrefixCache()
        self.folder = Folder(self.model)
        self.passes = self.tokens = 0
        configs = (vars(module).get("config") for module in self.model.modules())
        self._configs = list({id(c): c for c in configs if hasattr(c, "_attn_implementation")}.values())

    def forget(self) -> None:
        """Drops all that was computed from the weights."""
        self.cache = PrefixCache()
        self.folder.forget()

    def logits(self, paths: Sequence[Path], counts: Sequence[int]) -> Iterator[tuple[list[int], torch.Tensor]]:
        """The logits after the last `count` nodes of each path, as (slots, [slots, vocabulary]) pass by pass."""
        wanted = np.zeros_like(self.cache.computed)
        for path, count in zip(paths, counts, strict=True):
            wanted[path[-count:]] = True
        pending = wanted | ~self.cache.computed
        runs = []
        for path in paths:
            positions = np.flatnonzero(pending[path])
            pending[path[positions]] = False
            runs.append(Run(path, positions))
        self.folder.expect(sum(len(run.positions) for run in runs))
        for some in _cut_into_passes(runs, self.costs.pass_tokens):
            slots = np.concatenate([run.path[run.positions] for run in some])
            keep = np.flatnonzero(wanted[slots])
            logits = self._forward(some, slots, keep)
            if len(keep):
                yield slots[keep].tolist(), logits

    def _forward(self, runs: list[Run], slots: np.ndarray, keep: np.ndarray) -> torch.Tensor:
        attention = TreeAttention(self.cache, slots, plan(runs, self.costs), self.device)
        ids = torch.from_numpy(self.cache.tokens[slots]).to(self.device)[None]
        positions = torch.from_numpy(np.concatenate([run.positions for run in runs])).to(self.device)[None]
        with attention.installed(self._configs), replaced(self.folder.forwards):
            output = self.model(
                input_ids=ids,
                position_ids=positions,
                attention_mask=torch.ones_like(ids),
                use_cache=False,
                logits_to_keep=torch.from_numpy(keep).to(self.device),
            )
        self.cache.computed[slots] = True
        self.passes += 1
        self.tokens += len(slots)
        return output.logits[0].float()


def _cut_into_passes(runs: list[Run], limit: int) -> Iterator[list[Run]]:
    """Passes of about equal size, in the order given, so that no node comes before its ancestors."""
    total = sum(len(run.positions) for run in runs)
    room = size = -(-total // -(-total // limit))
    batch = []
    for run in runs:
        left = run.positions
        while len(left):
            now, left = left[:room], left[room:]
            batch.append(Run(run.path[: now[-1] + 1], now))
            room -= len(now)
            if not room:
                yield batch
                batch, room = [], size
    if batch:
        yield batch

"""The forward pass: runs the model on the nodes of the prefix cache that rows need, each node once."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from raytune_ft.speed.checks import causal_lm
from raytune_ft.speed.sampling import attention, half_weights, llama
from raytune_ft.speed.sampling.blocks import Run, costs_of, plan
from raytune_ft.speed.sampling.cache import Path, PrefixCache
from raytune_ft.speed.sampling.choice import to_device
from raytune_ft.speed.sampling.graphs import Graphs, Shapes
from raytune_ft.speed.sampling.switches import replaced

# cuDNN is left out: it builds a plan for every new shape.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class TreeModel:
    def __init__(self, model: Any, own_layers: bool = False) -> None:
        self.model, self.own_layers = causal_lm(model), own_layers
        self.device: torch.device = self.model.device
        self.vocabulary: int = self.model.config.get_text_config().vocab_size
        self.costs = costs_of(self.device)
        self.passes = self.tokens = 0
        configs = (vars(module).get("config") for module in self.model.modules())
        self._configs = list({id(c): c for c in configs if hasattr(c, "_attn_implementation")}.values())
        self._halves: half_weights.HalfWeights | None = None
        self.forget()

    def forget(self) -> None:
        """Drops all that was computed from the weights."""
        self.cache = PrefixCache()
        self._graphs = Graphs()
        self._decoder: llama.Decoder | None = None
        self._small_passes = 0

    def logits(self, paths: Sequence[Path], counts: Sequence[int]) -> Iterator[tuple[list[int], Tensor]]:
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
        for some in _cut_into_passes(runs, self.costs.pass_tokens):
            slots = np.concatenate([run.path[run.positions] for run in some])
            keep = np.flatnonzero(wanted[slots])
            logits = self._forward(some, slots, keep)
            if len(keep):
                yield slots[keep].tolist(), logits

    def run(self, inputs: Tensor, shapes: Shapes) -> Tensor:
        """All of a pass's work on the device. Its operators depend on `shapes` alone, so it can be captured."""
        parts = inputs.split([math.prod(shape) for shape in shapes])
        tokens, keep, *calls = (part.view(shape) for part, shape in zip(parts, shapes, strict=True))
        ids, positions, slots, places = tokens.unbind()
        pairs = list(zip(calls[::2], calls[1::2], strict=True))
        attend = attention.CachedAttention(self.cache, slots, positions, places, pairs)
        if self._decoder:
            return self._decoder(ids, positions, keep, attend)
        output = self.model(
            input_ids=ids[None],
            position_ids=positions[None],
            attention_mask=torch.ones_like(ids)[None],
            use_cache=False,
            logits_to_keep=keep,
            cached_attention=attend,
        )
        return output.logits[0]

    def _forward(self, runs: list[Run], slots: np.ndarray, keep: np.ndarray) -> Tensor:
        self._prepare_decoder(len(slots))
        arrays = self._inputs(runs, slots, keep)
        inputs = to_device(np.concatenate([array.ravel() for array in arrays]), self.device)
        shapes = tuple(array.shape for array in arrays)
        with (
            sdpa_kernel(_KERNELS),
            replaced((c, "_attn_implementation_internal", attention.NAME) for c in self._configs),
        ):
            # A model's own layers may wait for the device, as a router of experts does, which a graph can't.
            graphed = self._decoder and len(keep) == len(slots) and self._graphs.serves(self.device)
            logits = (
                self._graphs.run(self.run, inputs, shapes, self.cache.spare) if graphed else self.run(inputs, shapes)
            )
        self.cache.computed[slots] = True
        self.passes += 1
        self.tokens += len(slots)
        return logits[: len(keep)].to(torch.float32).contiguous()

    def _prepare_decoder(self, tokens: int) -> None:
        if not (self.own_layers or self.cache.computed.any()) and llama.serves(self.model):
            self._decoder = llama.Decoder(self.model, self._halves)
        self._small_passes += tokens <= half_weights.FEW_TOKENS
        due = self._decoder and not self._halves and self._small_passes == half_weights.PAYS_AFTER_PASSES
        # The copies round otherwise, and a resumed run would start without them.
        if due and half_weights.can_copy(self.model) and not torch.are_deterministic_algorithms_enabled():
            self._halves = half_weights.HalfWeights()
            self._decoder = llama.Decoder(self.model, self._halves)

    def _inputs(self, runs: list[Run], slots: np.ndarray, keep: np.ndarray) -> list[np.ndarray]:
        """What `run` takes apart again. It goes to the device in one copy."""
        calls, count = plan(runs, self.costs), len(slots)
        tokens = np.zeros((4, self.costs.padded_tokens(count)), dtype=np.int64)
        tokens[2] = self.cache.spare
        positions = np.concatenate([run.positions for run in runs])
        places = np.argsort(np.concatenate([call.queries[0].ravel() for call in calls]))[-count:]
        tokens[:, :count] = self.cache.tokens[slots], positions, slots, places
        kept = np.zeros(self.costs.padded_tokens(len(keep)), dtype=np.int64)
        kept[: len(keep)] = keep
        return [tokens, kept, *(array for call in calls for array in call)]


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

"""CUDA graphs of decoding passes, one for each set of shapes. They are off unless RAYTUNE_FT_CUDA_GRAPHS is 1."""

import os
from collections.abc import Callable

import torch
from torch import Tensor

Shapes = tuple[tuple[int, ...], ...]


class Graphs:
    """For one set of weights."""

    def __init__(self) -> None:
        self._cache_size = 0
        self._seen: set[Shapes] = set()
        self._graphs: dict[Shapes, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}

    @staticmethod
    def serves(device: torch.device) -> bool:
        return device.type == "cuda" and os.environ.get("RAYTUNE_FT_CUDA_GRAPHS") == "1"

    def run(
        self, forward: Callable[[Tensor, Shapes], Tensor], inputs: Tensor, shapes: Shapes, cache_size: int
    ) -> Tensor:
        """`forward(inputs, shapes)`. Shapes are captured when they come again, by which time their kernels are warm."""
        if cache_size != self._cache_size:  # the cache has moved, and a graph holds its addresses
            self._cache_size, self._seen, self._graphs = cache_size, set(), {}
        if shapes not in self._seen:
            self._seen.add(shapes)
            return forward(inputs, shapes)
        if shapes not in self._graphs:
            graph = torch.cuda.CUDAGraph()
            pool = next((earlier.pool() for earlier, _, _ in self._graphs.values()), None)
            with torch.cuda.device(inputs.device), torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                self._graphs[shapes] = graph, inputs, forward(inputs, shapes)
        graph, captured_inputs, output = self._graphs[shapes]
        captured_inputs.copy_(inputs)
        graph.replay()
        return output.clone()  # the graphs share their memory

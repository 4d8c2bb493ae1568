"""Rounding error: how much of training's change to the weights is left in 16 bits."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from raytune_ft.core.errors import InputError
from raytune_ft.models.identity import adapter_base
from raytune_ft.models.loading import empty_model
from raytune_ft.models.merging import lora_changes
from raytune_ft.models.weights import Weights
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.stage.origin import read_origin, start_of

LEAST_KEPT = 0.9
DTYPES = ("bfloat16", "float16", "float32")  # each has more digits than the last
_MOST_NOISE = 0.1
_ROWS = 128  # of a matrix, evenly spaced: enough for a share


@dataclass(frozen=True)
class Kept:
    share: float  # of the change, which the rounded weights make too
    noise: float  # the squared rounding error over the squared change

    @property
    def is_lost(self) -> bool:
        return self.share < LEAST_KEPT

    @property
    def is_ample(self) -> bool:
        """Asked of a dtype where the choice is ours."""
        return not self.is_lost and self.noise <= _MOST_NOISE


def base_of(model: ModelSpec) -> ModelSpec | None:
    """An adapter's base, or the model that a fully trained one started from, if that is still there."""
    if base := adapter_base(model):
        return base
    stage = read_origin(model.folder).get("stage", {}) if model.folder else {}
    if "start" not in stage or stage["settings"].get("lora"):  # the latter is a merged model already
        return None
    start = start_of(model, stage).model_copy(update={"quantize": None, "dtype": model.dtype})
    try:
        Weights(start)
    except InputError:
        return None
    return start


def kept_by_dtype(
    model: ModelSpec, base: ModelSpec | None, on_tensor: Callable[[], None] = lambda: None
) -> dict[str, Kept]:
    """It is the same on any device. Without a base, no change is known that could be lost."""
    size, along, error = 0.0, dict.fromkeys(DTYPES, 0.0), dict.fromkeys(DTYPES, 0.0)
    for before, after, weight in _changed_rows(model, base) if base else ():
        on_tensor()
        change = after - before
        size += weight * change.square().sum().item()
        for dtype in DTYPES:
            rounding = after.to(getattr(torch, dtype)).float() - after
            along[dtype] += weight * (rounding * change).sum().item()
            error[dtype] += weight * rounding.square().sum().item()
    size = size or math.inf
    return {dtype: Kept(max(0.0, 1 + along[dtype] / size), error[dtype] / size) for dtype in DTYPES}


def _changed_rows(model: ModelSpec, base: ModelSpec) -> Iterator[tuple[torch.Tensor, torch.Tensor, int]]:
    """Some rows of each changed tensor before and after, and how many rows each stands for."""
    skeleton, weights = empty_model(base), Weights(base)
    stored = {in_model: name for name, in_model in weights.names_in(skeleton).items()}
    if adapter_base(model):
        for name, change in lora_changes(model).items():
            shape = (change.up.shape[0], change.down.shape[1])
            matrix = weights.read(stored[name]) if name in stored else None
            if matrix is None or shape not in (matrix.shape, matrix.shape[::-1]):
                continue  # not a linear layer's, or an adapter that the merge will refuse
            step = max(1, shape[0] // _ROWS)
            before = (matrix if matrix.shape == shape else matrix.T)[::step].float()
            yield before, before.addmm(change.up[::step].float(), change.down.float(), alpha=change.scale), step
        return
    trained = Weights(model)
    for name, in_model in trained.names_in(skeleton).items():
        if in_model in stored:
            before, after = weights.read(stored[in_model]), trained.read(name)
            if after.ndim and after.shape == before.shape and not torch.equal(before.float(), after.float()):
                step = max(1, len(after) // _ROWS)
                yield before[::step].float(), after[::step].float(), step

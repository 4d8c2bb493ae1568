"""How much of what training changed in the weights is left once they are rounded to 16 bits."""

from collections.abc import Callable, Iterator

import torch

from raytune_ft.core.errors import InputError
from raytune_ft.models.identity import adapter_base
from raytune_ft.models.loading import empty_model
from raytune_ft.models.merging import lora_changes
from raytune_ft.models.origin import read_origin, start_of
from raytune_ft.models.settings import ModelSpec
from raytune_ft.models.weights import Weights

LEAST_KEPT = 0.9
DTYPES = ("bfloat16", "float16", "float32")  # each has more digits than the last
_ROWS = 128  # of a matrix, evenly spaced: enough for a share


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


def shares_kept(model: ModelSpec, base: ModelSpec, on_tensor: Callable[[], None] = lambda: None) -> dict[str, float]:
    """By dtype: 1 less the squared rounding error over the squared change. It is the same on any device."""
    change, errors = 0.0, dict.fromkeys(DTYPES, 0.0)
    for before, after, weight in _changed_rows(model, base):
        on_tensor()
        change += weight * (after - before).square().sum().item()
        for dtype in DTYPES:
            errors[dtype] += weight * (after.to(getattr(torch, dtype)).float() - after).square().sum().item()
    return {dtype: max(0.0, 1 - error / change) if change else 1.0 for dtype, error in errors.items()} | {"float32": 1}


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

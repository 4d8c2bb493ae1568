"""Finds out, before any answer is made, whether the fast path computes what the model computes."""

from typing import Any

import torch

from raytune_ft.speed import checks
from raytune_ft.speed.sampling.cache import ROOT
from raytune_ft.speed.sampling.forward import TreeModel


def why_not(model: Any) -> str | None:
    """The reason to leave `model` to `generate`, if there is one."""
    if reason := checks.model_obstacle(model):
        return reason
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return "the model is spread over several devices"
    try:
        with checks.undisturbed(model):
            reason = _self_check(TreeModel(model))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model that needs what the tree doesn't give can fail in any way
        reason = f"{type(error).__name__}: {error}"
    return reason and f"the sampler failed its check on this model ({reason})"


def _self_check(tree: TreeModel) -> str | None:
    """In two passes, so that the second reads what the first has stored."""
    ids, mask = checks.probe_batch(tree.model)
    rows = [row[real].tolist() for row, real in zip(ids, mask.bool(), strict=True)]
    found: dict[int, torch.Tensor] = {}
    for start, stop in ((0, 3), (3, None)):
        paths = [tree.cache.extend(ROOT, row[:stop]) for row in rows]
        for slots, logits in tree.logits(paths, [len(path) - start for path in paths]):
            found |= dict(zip(slots, logits, strict=True))
    fast = torch.stack([found[slot] for path in paths for slot in path.tolist()])
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    output = tree.model(input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=False)
    return checks.disagreement(tree.model, fast, output.logits[mask.bool()])

"""Finds out, before any answer is made, whether the fast path computes what the model computes."""

from typing import Any

import torch

from raytune_ft.speed.sampling.cache import ROOT
from raytune_ft.speed.sampling.forward import TreeModel
from raytune_ft.speed.sampling.switches import base_model, evaluating

_SERVED_LAYERS = {"full_attention", "sliding_attention"}
_LENGTH_DEPENDENT_ROPE = {"dynamic", "longrope"}


def why_not(model: Any) -> str | None:
    """The reason to leave `model` to `generate`, if there is one."""
    if reason := _why_not_by_its_description(model):
        return reason
    try:
        with evaluating(model):
            error = _error_on_a_small_tree(TreeModel(model))
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # a model that needs what the tree doesn't give can fail in any way
        return f"the sampler's self-check failed on this model: {type(failure).__name__}: {failure}"
    precise = all(p.dtype in (torch.float32, torch.float64) and p.is_cpu for p in model.parameters())
    if not error <= (1e-3 if precise else 0.1):
        return f"in the sampler's self-check, its logits differ from the model's own by {error:.2%}"
    return None


def _why_not_by_its_description(model: Any) -> str | None:
    """What shows only in long rows, or too faintly to be told from rounding."""
    base = base_model(model)
    config = base.config.get_text_config()
    if others := set(getattr(config, "layer_types", None) or ()) - _SERVED_LAYERS:
        return f"the model has layers that are not plain attention ({', '.join(sorted(others))})"
    if getattr(base, "_is_stateful", False):
        return "the model has recurrent layers"
    if base.config.is_encoder_decoder or not getattr(config, "is_causal", True):
        return "the model is not a causal decoder"
    rope = getattr(config, "rope_parameters", None) or {}
    if any(isinstance(r, dict) and r.get("rope_type") in _LENGTH_DEPENDENT_ROPE for r in [rope, *rope.values()]):
        return "the model's position encoding changes with the length of the batch"
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return "the model is spread over several devices"
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
            return "the adapter depends on the row as a whole"
    return None


def _error_on_a_small_tree(tree: TreeModel) -> float:
    """Two rows that part after three tokens, in two passes, so that the second reads what the first has stored."""
    config = tree.model.config.get_text_config()
    rows = torch.randint(config.vocab_size, (2, 8), generator=torch.Generator().manual_seed(0))
    rows[1, :3] = rows[0, :3]
    found: dict[int, torch.Tensor] = {}
    for length in (5, 8):
        paths = [tree.cache.extend(ROOT, row[:length]) for row in rows.tolist()]
        for slots, logits in tree.logits(paths, [3, 3]):
            found |= dict(zip(slots, logits, strict=True))
    if tree.attention_layers < config.num_hidden_layers:
        raise NotImplementedError("not every layer goes through Transformers' attention interface")
    fast = torch.stack([found[slot] for path in paths for slot in path[2:].tolist()])
    rows = rows.to(tree.device)
    plain = tree.model(input_ids=rows, attention_mask=torch.ones_like(rows), use_cache=False).logits
    plain = plain[:, 2:].flatten(0, 1).float()
    # A shift common to all tokens changes no probability. The mean forgives one expert chosen the other way.
    return float(((fast - plain).std(-1) / plain.std(-1)).mean())

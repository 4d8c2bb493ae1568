"""For models that `generate` has to run, such as hybrids: a group's prompt is run once, and its cache is copied."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from raytune_ft.speed import checks

_PER_ROW = ("input_ids", "attention_mask", "position_ids")


@contextmanager
def shared_prefill(model: Any) -> Iterator[None]:
    """For one call of `generate`, whose first pass then runs the distinct rows alone. Recurrent state is copied too."""
    first_pass, copies = True, None

    def drop_copies(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
        nonlocal first_pass, copies
        can_share, first_pass = first_pass and not args and _is_text_prefill(kwargs), False
        if not can_share:
            return None
        ids, mask = kwargs["input_ids"], kwargs.get("attention_mask")
        rows = list(map(tuple, (ids if mask is None else ids.masked_fill(mask == 0, -1)).tolist()))
        places = {row: place for place, row in enumerate(dict.fromkeys(rows))}
        # Some recurrent layers ignore the padding of a batch of one row.
        if len(places) == len(rows) or (len(places) == 1 and -1 in rows[0]):
            return None
        copies = torch.tensor([places[row] for row in rows], device=ids.device)
        distinct = [rows.index(row) for row in places]
        return args, kwargs | {
            name: kwargs[name][..., distinct, :] for name in _PER_ROW if kwargs.get(name) is not None
        }

    def restore_copies(_: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        nonlocal copies
        if copies is not None:
            output.logits = output.logits[copies.to(output.logits.device)]
            kwargs["cache"].reorder_cache(copies)
            copies = None

    lm = checks.causal_lm(model)
    with (
        lm.register_forward_pre_hook(drop_copies, with_kwargs=True),
        lm.register_forward_hook(restore_copies, with_kwargs=True),
    ):
        yield


def _is_text_prefill(kwargs: dict[str, Any]) -> bool:
    """Not one with images, a ready-made mask or a cache of a fixed size."""
    tensors = {name for name, value in kwargs.items() if isinstance(value, Tensor)}
    mask = kwargs.get("attention_mask")
    plain_mask = mask is None or getattr(mask, "ndim", None) == 2
    text_alone = "input_ids" in tensors and tensors <= set(_PER_ROW)
    return text_alone and plain_mask and type(kwargs.get("cache")) is DynamicCache

"""Attention over the prefix cache, put in the place of the model's own for one forward pass.

All else in the model works on each token by itself, so its own layers run on the tree's tokens as one row.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface

from raytune_ft.speed.sampling.blocks import Call
from raytune_ft.speed.sampling.cache import PrefixCache
from raytune_ft.speed.sampling.switches import replaced

_NAME = "raytune_ft_sampling"
# cuDNN is left out: it builds a plan for every new shape, and here nearly every shape is new.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class TreeAttention:
    """One forward pass's attention. Each layer stores its new keys and values, and then attends block by block."""

    def __init__(self, cache: PrefixCache, slots: np.ndarray, calls: Sequence[Call], device: torch.device) -> None:
        self._cache = cache
        self._slots = torch.from_numpy(slots).to(device)
        self._calls = [_DeviceCall(call, device) for call in calls]
        padded = np.concatenate([call.queries.ravel() for call in calls])
        self._unpad = torch.from_numpy(np.argsort(padded)[-len(slots) :]).to(device)
        self._layer = 0

    @contextmanager
    def installed(self, configs: Sequence[Any]) -> Iterator[None]:
        token = _current.set(self)
        try:
            with sdpa_kernel(_KERNELS), replaced((c, "_attn_implementation_internal", _NAME) for c in configs):
                yield
        finally:
            _current.reset(token)

    def __call__(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **how: Any) -> torch.Tensor:
        """From [1, heads, tokens, size] to [1, tokens, heads, size], as Transformers has it."""
        # Under autocast, rotated queries and keys come in fp32 beside values in half precision.
        query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
        keys = self._cache.store(self._layer, "keys", self._slots, key)
        values = self._cache.store(self._layer, "values", self._slots, value)
        self._layer += 1
        outputs = [call.attend(query, keys, values, **how) for call in self._calls]
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, self._unpad)[None]


class _DeviceCall:
    def __init__(self, call: Call, device: torch.device) -> None:
        self._queries = torch.from_numpy(call.queries.ravel().clip(min=0)).to(device)
        self._slots = None if call.slots is None else torch.from_numpy(call.slots.ravel()).to(device)
        self._distances = torch.from_numpy(call.distances).to(device)
        self._masks: dict[tuple[int | None, int, torch.dtype], torch.Tensor] = {}

    def attend(
        self,
        query: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        window: int | None,
        scale: float | None,
        softcap: float | None,
    ) -> torch.Tensor:
        blocks, height, width = self._distances.shape
        heads, key_heads, size = query.shape[1], keys.shape[1], query.shape[2]
        group = heads // key_heads
        # Query heads that share a key head become more queries, so that no key is repeated or read twice.
        query = query.index_select(0, self._queries).view(blocks, height, key_heads, group, size)
        query = query.transpose(1, 2).reshape(blocks, key_heads, height * group, size)
        key, value = (
            (store[:width] if self._slots is None else store.index_select(0, self._slots))
            .view(blocks, width, key_heads, -1)
            .transpose(1, 2)
            for store in (keys, values)
        )
        mask = self._mask(window, group, query.dtype)
        if softcap is None:
            output = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)
        else:
            scores = torch.tanh(query @ key.transpose(2, 3) * ((scale or size**-0.5) / softcap)) * softcap
            output = (scores + mask).softmax(-1, dtype=torch.float32).to(value.dtype) @ value
        return output.unflatten(2, (height, group)).transpose(1, 2).reshape(blocks * height, heads, -1)

    def _mask(self, window: int | None, group: int, dtype: torch.dtype) -> torch.Tensor:
        if (window, group, dtype) not in self._masks:
            hidden = self._distances < 0
            if window is not None:
                hidden |= self._distances >= window
            mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
            self._masks[window, group, dtype] = mask.repeat_interleave(group, dim=1)[:, None]
        return self._masks[window, group, dtype]


_current: ContextVar[TreeAttention] = ContextVar("tree_attention")


def _window(local_size: int | None = None, **_: Any) -> int | None:
    """Stands in for the mask. The model hands each layer its mask, and so each layer learns its sliding window."""
    return local_size


def _attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any = None, **extra: Any
) -> tuple[torch.Tensor, None]:
    if isinstance(attention_mask, torch.Tensor):
        raise NotImplementedError("its attention makes a mask of its own")
    if extra.get("s_aux") is not None or extra.get("position_bias") is not None:
        raise NotImplementedError("its attention has sinks or a position bias")
    how = {"window": attention_mask, "scale": extra.get("scaling"), "softcap": extra.get("softcap")}
    return _current.get()(query, key, value, **how), None


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _window)

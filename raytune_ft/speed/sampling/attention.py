"""Attention over the prefix cache, put in the place of the model's own for one forward pass.

All else in a model works on each token by itself, so its layers run on the pass's tokens as one row.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from raytune_ft.speed.sampling.cache import PrefixCache

NAME = "raytune_ft_sampling"


class Heads(NamedTuple):
    keys: int
    group: int
    """Query heads for each key head."""
    stride: int
    """The rows that a token has among the queries. After its query heads, its keys and values may follow."""


class CachedAttention:
    """One pass's attention. Each layer in turn stores its new keys and values, and then attends call by call.

    `calls` are the slots and queries of each `blocks.Call`. `places` says where each token is among all their queries.
    """

    def __init__(
        self, cache: PrefixCache, slots: Tensor, positions: Tensor, places: Tensor, calls: Sequence[Sequence[Tensor]]
    ) -> None:
        self._cache, self._slots, self._places = cache, slots, places
        self._calls = [_Call(keys, queries, positions) for keys, queries in calls]
        self._layer = 0
        self._output_rows: dict[Heads, Tensor] = {}

    def __call__(
        self,
        query: Tensor,
        states: Tensor,
        heads: Heads,
        window: int | None,
        scale: float | None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """`query` is [tokens × heads.stride, size], and `states` is each token's keys and then its values, as one row.

        Gives each token's output as one row.
        """
        store = self._cache.store(self._layer, self._slots, states)
        self._layer += 1
        outputs = [call.attend(query, store, heads, window, scale, softcap, sinks) for call in self._calls]
        if heads not in self._output_rows:
            count = heads.keys * heads.group
            order = torch.arange(count, device=query.device).view(heads.group, heads.keys).T.flatten()
            self._output_rows[heads] = (self._places[:, None] * count + order).flatten()
        output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return output.index_select(0, self._output_rows[heads]).view(states.shape[0], -1)


class _Call:
    def __init__(self, slots: Tensor, queries: Tensor, positions: Tensor) -> None:
        tokens, shared, tail = queries[..., None].unbind()
        self._slots, self._tokens = slots.flatten(), tokens.clamp(min=0)
        columns = torch.arange(slots.shape[1], device=slots.device)
        in_prefix = columns < shared
        self._distances = positions[tokens] - torch.where(in_prefix, columns, columns - tail + shared)
        # Padding sees all, since a query that saw nothing would give NaN.
        self._hidden, self._real = (self._distances < 0) | (~in_prefix & (columns < tail)), tokens >= 0
        self._masks: dict[tuple[int | None, int, torch.dtype], Tensor] = {}
        self._query_rows: dict[Heads, Tensor] = {}

    def attend(
        self,
        query: Tensor,
        store: Tensor,
        heads: Heads,
        window: int | None,
        scale: float | None,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Gives a row for each query, head of a group and key head, in that order, as the fused kernels write them."""
        blocks, height, width = self._distances.shape
        size = query.shape[1]
        # Query heads that share a key head become more queries, so that no key is repeated or read twice.
        if heads not in self._query_rows:
            own = torch.arange(heads.keys * heads.group, device=query.device).view(heads.keys, 1, heads.group)
            self._query_rows[heads] = (self._tokens[:, None] * heads.stride + own).flatten()
        query = query.index_select(0, self._query_rows[heads]).view(blocks, heads.keys, -1, size)
        states = store.index_select(0, self._slots).tensor_split([heads.keys * size], 1)
        key, value = (part.view(blocks, width, heads.keys, -1).transpose(1, 2) for part in states)
        mask = self._mask(window, heads.group, query.dtype)
        if softcap is None and sinks is None:
            output = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)
        else:
            scores = query @ key.transpose(2, 3) * (scale or size**-0.5)
            scores = (scores if softcap is None else torch.tanh(scores / softcap) * softcap) + mask
            if sinks is not None:  # each head's is one more score, without a value
                sinks = sinks.view(heads.keys, 1, heads.group).expand(blocks, -1, height, -1)
                scores = torch.cat([scores, sinks.flatten(2)[..., None]], -1)
            output = scores.softmax(-1, dtype=torch.float32)[..., :width].to(value.dtype) @ value
        return output.transpose(1, 2).reshape(-1, output.shape[3])

    def _mask(self, window: int | None, group: int, dtype: torch.dtype) -> Tensor:
        if (window, group, dtype) not in self._masks:
            hidden = self._hidden if window is None else self._hidden | (self._distances >= window)
            mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden & self._real, -torch.inf)
            self._masks[window, group, dtype] = mask[:, None, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3)
        return self._masks[window, group, dtype]


def _window(local_size: int | None = None, **_: Any) -> int | None:
    """Stands in for the mask. The model hands each layer its mask, and so each layer learns its sliding window."""
    return local_size


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **extra: Any
) -> tuple[Tensor, None]:
    """From [1, heads, tokens, size] to [1, tokens, heads, size], as Transformers has it."""
    if isinstance(attention_mask, Tensor):
        raise NotImplementedError("its attention makes a mask of its own")
    if extra.get("position_bias") is not None:
        raise NotImplementedError("its attention has a position bias")
    # Under autocast, rotated queries and keys come in fp32 beside values in half precision.
    query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
    states = torch.cat([key.flatten(1), value.flatten(1)], 1)
    how = [extra.get(name) for name in ("scaling", "softcap", "s_aux")]
    heads = Heads(key.shape[1], query.shape[1] // key.shape[1], query.shape[1])
    output = extra["cached_attention"](query.flatten(0, 1), states, heads, attention_mask, *how)
    return output.view(1, *query.shape[:2], -1), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _window)

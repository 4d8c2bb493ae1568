"""Attention over a prefix tree. Every other layer works token by token, and runs on the tree's nodes unchanged."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from raytune_ft.speed.kernels import FLASH, FLASH_BACKWARD, attention_gradient_dtype
from raytune_ft.speed.tree import Block, Tree, attention_blocks

FOLD = "raytune_ft_fold"  # the keyword that carries a Fold down to the layers, and the attention function's name
CPU_BLOCK, _GPU_BLOCK = 128, 1024  # a GPU pays more for another call than for masked-out work
# The CPU's causal kernel skips keys only 512 at a time, so on shorter rows masked blocks do less work.
CPU_CAUSAL_FROM = 1024
# Not cuDNN's, which builds a graph for each new shape: every tree has its own.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.OVERRIDEABLE]


@dataclass(frozen=True)
class _Layout:
    blocks: list[Block]
    queries: Tensor
    keys: Tensor
    masks: list[Tensor | None]


@dataclass(eq=False)
class Fold:
    """A batch on its way through the model as one row of distinct tokens."""

    tree: Tree
    needed: Tensor | None = None  # the nodes whose final state will be read; None to get [batch, time] back
    windows: dict[int, int | None] = field(default_factory=dict)  # by layer, as attention was asked for them
    layouts: dict[Any, Any] = field(default_factory=dict)
    is_probe: bool = False  # of the start-up check, which takes a shortcut however little it saves

    def layout(self, window: int | None, like: Tensor) -> _Layout:
        """Made once and used by every layer, so the masks are held once."""
        key = (window, like.dtype, like.device)
        if key not in self.layouts:
            size, causal_from = (CPU_BLOCK, CPU_CAUSAL_FROM) if like.is_cpu else (_GPU_BLOCK, 0)
            blocks = attention_blocks(self.tree, size, window, causal_from)
            self.layouts[key] = _Layout(
                blocks,
                torch.from_numpy(np.concatenate([block.queries for block in blocks])).to(like.device),
                torch.from_numpy(np.concatenate([block.keys for block in blocks])).to(like.device),
                [
                    None if block.visible is None else _additive(torch.from_numpy(block.visible), like)
                    for block in blocks
                ],
            )
        return self.layouts[key]


def attention_modules(backbone: nn.Module) -> list[Any]:
    return [
        module
        for module in backbone.modules()
        if hasattr(module, "config") and hasattr(module, "is_causal") and getattr(module, "layer_idx", None) is not None
    ]


def route_attention(module: nn.Module) -> list[Any]:
    """Sends the module's folded calls here. Hooks at this level also run when a checkpointed layer is replayed."""
    return [
        module.register_forward_pre_hook(_enter, with_kwargs=True),
        module.register_forward_hook(_leave, always_call=True),
    ]


class _FoldedConfig:
    _attn_implementation = FOLD

    def __init__(self, plain: Any) -> None:
        self.plain = plain

    def __getattr__(self, name: str) -> Any:
        return getattr(self.plain, name)


def _enter(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if FOLD in kwargs:
        module.config = _FoldedConfig(module.config)


def _leave(module: Any, args: Any, output: Any) -> None:
    if isinstance(module.config, _FoldedConfig):
        module.config = module.config.plain


def _tree_attention(
    module: Any,
    query: Tensor,  # [1, heads, nodes, width], as are key and value
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # attention sinks, one logit for each head
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if extra := [name for name, given in kwargs.items() if isinstance(given, Tensor) and name != "position_ids"]:
        raise NotImplementedError(f"its attention takes {', '.join(extra)}")
    fold: Fold = kwargs[FOLD]
    window = fold.windows[module.layer_idx] = sliding_window or None
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (x.to(torch.get_autocast_dtype(query.device.type)) for x in (query, key, value))
    layout = fold.layout(window, query)
    eager = softcap is not None or s_aux is not None or module.config.plain._attn_implementation == "eager"
    simple = not (dropout or eager) and query.shape[-1] == value.shape[-1]
    if query.is_cpu and simple and all(mask is not None for mask in layout.masks):
        nodes_first = (x.squeeze(0).transpose(0, 1).contiguous() for x in (query, key, value))
        return _MaskedBlocks.apply(*nodes_first, layout, scaling)[None], None
    key_counts = [len(block.keys) for block in layout.blocks]
    # One gather and a split: a slice per block would make a full-size gradient per block.
    queries = _gather(query, layout.queries, [len(block.queries) for block in layout.blocks])
    keys, values = _gather(key, layout.keys, key_counts), _gather(value, layout.keys, key_counts)
    attend = partial(_eager_attention, softcap=softcap, sinks=s_aux) if eager else _sdpa
    with sdpa_kernel(_KERNELS):
        outputs = [
            attend(q, k, v, mask, dropout, scaling).transpose(1, 2)[:, block.start - block.stop :]
            for block, q, k, v, mask in zip(layout.blocks, queries, keys, values, layout.masks, strict=True)
        ]
    return torch.cat(outputs, dim=1), None


class _MaskedBlocks(torch.autograd.Function):
    """The CPU's kernel on each block. Autograd would keep every block's own copy of its keys, values and output."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, layout: _Layout, scale: float | None) -> Tensor:
        output, log_totals = query.new_empty(query.shape), []
        for _, mask, (q, out), (k, v) in _by_block(layout, (query, output), (key, value)):
            result, log_total = FLASH(q, k, v, attn_mask=mask, scale=scale)
            out.copy_(result)
            log_totals.append(log_total)
        ctx.save_for_backward(query, key, value, output, *log_totals)
        ctx.layout, ctx.scale = layout, scale
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, *log_totals = ctx.saved_tensors
        of_query, dtype = torch.empty_like(output), attention_gradient_dtype(query)
        gradient, query, key, value, output = (x.to(dtype) for x in (gradient, query, key, value, output))
        of_key, of_value = (
            x.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32)) for x in (key, value)
        )
        blocks = _by_block(ctx.layout, (gradient.contiguous(), query, output, of_query), (key, value))
        for (keys, mask, (of_out, q, out, of_q), (k, v)), log_total in zip(blocks, log_totals, strict=True):
            found = FLASH_BACKWARD(
                of_out, q, k, v, out, log_total, 0.0, False, attn_mask=mask.to(dtype), scale=ctx.scale
            )
            of_q.copy_(found[0])
            for total, part in zip((of_key, of_value), found[1:], strict=True):
                total.index_add_(0, keys, part.transpose(1, 2).sum(0, dtype=total.dtype))
        return of_query, of_key, of_value, None, None


def _by_block(layout: _Layout, like_queries: tuple[Tensor, ...], like_keys: tuple[Tensor, ...]) -> Iterator[Any]:
    """Each block's keys, mask, and parts of the [nodes, heads, width] tensors as [group, key heads, nodes, width].

    The heads that share a key head go along the batch, since the kernel's threads divide only batch and key heads.
    """
    key_heads = like_keys[0].shape[1]
    grouped = [x.unflatten(1, (key_heads, -1)).permute(2, 1, 0, 3) for x in like_queries]
    indices = layout.keys.split([len(block.keys) for block in layout.blocks])
    for block, keys, mask in zip(layout.blocks, indices, layout.masks, strict=True):
        gathered = [x.index_select(0, keys).transpose(0, 1).expand(len(grouped[0]), -1, -1, -1) for x in like_keys]
        yield keys, mask, [x[:, :, block.start : block.stop] for x in grouped], gathered


def _gather(states: Tensor, index: Tensor, counts: list[int]) -> list[Tensor]:
    gathered = states.squeeze(0).transpose(0, 1).index_select(0, index)
    return [part.transpose(0, 1).unsqueeze(0) for part in gathered.split(counts)]


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, scaling: float | None) -> Tensor:
    if not _takes_grouped_heads(q, k, v, mask, dropout):
        k, v = _ungrouped(k, q), _ungrouped(v, q)
    return scaled_dot_product_attention(
        q, k, v, mask, dropout, is_causal=mask is None, scale=scaling, enable_gqa=q.shape[1] != k.shape[1]
    )


def _takes_grouped_heads(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> bool:
    """On a GPU only the flash kernel does. Where that can't run, grouped heads would force the slow math kernel."""
    if not q.is_cuda:
        return q.is_cpu
    return mask is None and cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, None, dropout, True, True))


def _ungrouped(states: Tensor, q: Tensor) -> Tensor:
    return states if states.shape[1] == q.shape[1] else states.repeat_interleave(q.shape[1] // states.shape[1], dim=1)


def _eager_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    scaling: float | None,
    *,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    scores = q @ _ungrouped(k, q).mT * (scaling or q.shape[-1] ** -0.5)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores + (scores.new_full(scores.shape[-2:], -torch.inf).triu(1) if mask is None else mask)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)], dim=-1)
    weights = scores.softmax(-1, dtype=torch.float32)[..., : k.shape[2]].to(v.dtype)
    return nn.functional.dropout(weights, dropout) @ _ungrouped(v, q)


def _additive(visible: Tensor, like: Tensor) -> Tensor:
    rows, columns = visible.shape
    # CUDA's memory-efficient kernel copies a mask whose rows are not aligned.
    mask = like.new_zeros(1, 1, rows, -(-columns // 16) * 16)[..., :columns]
    return mask.masked_fill_(~visible.to(like.device), -torch.inf)


AttentionInterface.register(FOLD, _tree_attention)

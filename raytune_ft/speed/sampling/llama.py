"""The Llama family's forward pass in few operators, since a pass of few tokens is mostly the cost of issuing them.

Layers that share an input run as one product.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import rms_norm, silu
from transformers import LlamaForCausalLM, MistralForCausalLM, Qwen2ForCausalLM, Qwen3ForCausalLM

from raytune_ft.speed import kernels
from raytune_ft.speed.checks import configured_windows
from raytune_ft.speed.layers import Fused
from raytune_ft.speed.projections import Projection
from raytune_ft.speed.sampling.attention import CachedAttention, Heads
from raytune_ft.speed.sampling.half_weights import FEW_TOKENS, HalfWeights

Operation = Callable[[Tensor], Tensor]

_FAMILY = (LlamaForCausalLM, MistralForCausalLM, Qwen2ForCausalLM, Qwen3ForCausalLM)


def serves(lm: Any) -> bool:
    if type(lm) not in _FAMILY or lm.config.hidden_act != "silu" or torch.is_autocast_enabled(lm.device.type):
        return False
    # PEFT wraps a module that is trained whole.
    parts = (part for layer in lm.model.layers for part in (layer, layer.self_attn, layer.mlp))
    return all(type(part).__module__ == type(lm).__module__ for part in parts)


class Decoder:
    """For one set of weights."""

    def __init__(self, lm: Any, halves: HalfWeights | None) -> None:
        kernels.choose(lm)
        linear = partial(_linear, halves)
        self._embed, self._rotary = lm.model.embed_tokens, lm.model.rotary_emb
        # Llama ignores a `sliding_window` in its config.
        windows = {} if type(lm) is LlamaForCausalLM else configured_windows(lm.config)
        layers = lm.model.layers[: lm.config.num_hidden_layers]
        self._layers = [_Layer(layer, windows.get(index), linear) for index, layer in enumerate(layers)]
        self._norm, self._head = _norm(lm.model.norm), linear(lm.lm_head)

    def __call__(self, ids: Tensor, positions: Tensor, keep: Tensor, attend: CachedAttention) -> Tensor:
        """The logits of the tokens at `keep`."""
        hidden = self._embed(ids)
        cos, sin = (part[0, :, None] for part in self._rotary(hidden, positions[None]))
        first, second = sin.chunk(2, -1)
        signed_sin = torch.cat([-first, second], -1)
        for layer in self._layers:
            hidden = layer(hidden, cos, signed_sin, attend)
        return self._head(self._norm(hidden.index_select(0, keep)))


class _Layer:
    def __init__(self, layer: Any, window: int | None, linear: Callable[..., Operation]) -> None:
        attention, mlp, config = layer.self_attn, layer.mlp, layer.self_attn.config
        self._queries, keys = config.num_attention_heads, config.num_key_value_heads
        self._heads = Heads(keys, self._queries // keys, self._queries + 2 * keys)
        self._size, self._scale, self._window = attention.head_dim, attention.scaling, window
        self._attention_norm, self._mlp_norm = _norm(layer.input_layernorm), _norm(layer.post_attention_layernorm)
        self._head_norms = [_norm(attention.q_norm), _norm(attention.k_norm)] if hasattr(attention, "q_norm") else []
        self._qkv, self._out = linear(attention.q_proj, attention.k_proj, attention.v_proj), linear(attention.o_proj)
        self._gate_up, self._down = linear(mlp.gate_proj, mlp.up_proj), linear(mlp.down_proj)

    def __call__(self, hidden: Tensor, cos: Tensor, signed_sin: Tensor, attend: CachedAttention) -> Tensor:
        qkv = self._qkv(self._attention_norm(hidden)).contiguous()
        rotated = qkv.view(qkv.shape[0], -1, self._size)[:, : -self._heads.keys]
        if self._head_norms:
            for part, norm in zip(rotated.tensor_split([self._queries], 1), self._head_norms, strict=True):
                part.copy_(norm(part))
        swapped = rotated.roll(self._size // 2, -1)
        rotated.mul_(cos).addcmul_(swapped, signed_sin)
        query, states = qkv.view(-1, self._size), qkv[:, self._queries * self._size :]
        hidden = hidden + self._out(attend(query, states, self._heads, self._window, self._scale))
        gate, up = self._gate_up(self._mlp_norm(hidden)).chunk(2, 1)
        return hidden + self._down(silu(gate).mul_(up))


def _norm(module: Any) -> Operation:
    if not type(module).__name__.endswith("RMSNorm"):  # such as PEFT's wrapper
        return module
    weight, epsilon = module.weight, module.variance_epsilon
    if weight.is_cpu and weight.dtype == torch.float32:  # there torch's own is made of twice as many operators
        floor, gain = weight.new_tensor((epsilon * len(weight)) ** 0.5), weight * len(weight) ** 0.5
        return lambda x: x.div(vector_norm(x, dim=-1, keepdim=True).hypot_(floor)).mul_(gain)
    return lambda x: rms_norm(x, weight.shape, weight, epsilon) if x.dtype == weight.dtype else module(x)


def _linear(halves: HalfWeights | None, *layers: Any) -> Operation:
    """The layers' outputs side by side."""
    # TRL gives the head a `forward` of its own to run it in float32.
    usual = all(
        hasattr(layer, "out_features") and isinstance(vars(layer).get("forward"), Fused | None) for layer in layers
    )
    projection = Projection(layers) if usual else None
    weight = layers[0].weight
    # A 16-bit model's adapters run in 16 bits, as they do in training.
    with torch.autocast(weight.device.type, enabled=weight.dtype in (torch.float16, torch.bfloat16)):
        if not (projection and projection.usable()):  # such as 4-bit weights, or DoRA
            return layers[0] if len(layers) == 1 else lambda x: torch.cat([layer(x) for layer in layers], 1)
    return _Linear(projection, halves)


class _Linear:
    """One product for the layers' weights, and two for all their adapters."""

    def __init__(self, projection: Projection, halves: HalfWeights | None) -> None:
        self._matrix = matrix = projection.matrix()
        self._copy = halves.of(projection.layers[0], matrix) if halves else None
        self._bias = None if projection.bases[0].bias is None else torch.cat([base.bias for base in projection.bases])
        self._adapter = None
        if adapters := projection.adapters():
            down = torch.cat([adapter.down for adapter in adapters]).to(matrix.dtype).T.contiguous()
            up, top = matrix.new_zeros(down.shape[1], len(matrix)), 0
            for adapter in adapters:
                up[top : top + len(adapter.down), adapter.columns] = adapter.up.T * adapter.scale
                top += len(adapter.down)
            self._adapter = down, up

    def __call__(self, x: Tensor) -> Tensor:
        if self._copy and x.shape[0] <= FEW_TOKENS:
            y, factor = self._copy.scaled_product(x), 1 / self._copy.scale
        else:
            y, factor = kernels.product(x, self._matrix), 1
        if self._adapter:
            down, up = self._adapter
            y.addmm_(torch.mm(x, down), up, beta=factor)
        elif factor != 1:
            y.mul_(factor)
        return y if self._bias is None else y.add_(self._bias)

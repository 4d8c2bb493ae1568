"""The Llama family's forward pass in few operators, since a pass of few tokens is mostly the cost of issuing them.

It reads the model's weights where they lie. Only the adapters are copied, to join those that share an input.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu
from transformers import LlamaForCausalLM, MistralForCausalLM, Qwen2ForCausalLM, Qwen3ForCausalLM

from raytune_ft.speed import kernels
from raytune_ft.speed.checks import configured_windows
from raytune_ft.speed.projections import Projection
from raytune_ft.speed.sampling.attention import CachedAttention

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

    def __init__(self, lm: Any) -> None:
        kernels.choose(lm)
        self._embed, self._rotary = lm.model.embed_tokens, lm.model.rotary_emb
        # Llama ignores a `sliding_window` in its config.
        windows = {} if type(lm) is LlamaForCausalLM else configured_windows(lm.config)
        layers = lm.model.layers[: lm.config.num_hidden_layers]
        self._layers = [_Layer(layer, windows.get(index)) for index, layer in enumerate(layers)]
        self._norm, self._head = _norm(lm.model.norm), _linear(lm.lm_head)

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
    def __init__(self, layer: Any, window: int | None) -> None:
        attention, mlp, config = layer.self_attn, layer.mlp, layer.self_attn.config
        self._heads, self._key_heads = config.num_attention_heads, config.num_key_value_heads
        self._size, self._scale, self._window = attention.head_dim, attention.scaling, window
        self._attention_norm, self._mlp_norm = _norm(layer.input_layernorm), _norm(layer.post_attention_layernorm)
        self._head_norms = [_norm(attention.q_norm), _norm(attention.k_norm)] if hasattr(attention, "q_norm") else []
        self._qkv, self._out = _linear(attention.q_proj, attention.k_proj, attention.v_proj), _linear(attention.o_proj)
        self._gate_up, self._down = _linear(mlp.gate_proj, mlp.up_proj), _linear(mlp.down_proj)

    def __call__(self, hidden: Tensor, cos: Tensor, signed_sin: Tensor, attend: CachedAttention) -> Tensor:
        qkv = self._qkv(self._attention_norm(hidden)).contiguous()
        rotated = qkv.view(qkv.shape[0], -1, self._size)[:, : self._heads + self._key_heads]
        query = rotated[:, : self._heads]
        if self._head_norms:
            for part, norm in zip((query, rotated[:, self._heads :]), self._head_norms, strict=True):
                part.copy_(norm(part))
        swapped = rotated.roll(self._size // 2, -1)
        rotated.mul_(cos).addcmul_(swapped, signed_sin)
        states = qkv[:, self._heads * self._size :]
        hidden = hidden + self._out(attend(query, states, self._key_heads, self._window, self._scale))
        gate, up = self._gate_up(self._mlp_norm(hidden)).chunk(2, 1)
        return hidden + self._down(silu(gate).mul_(up))


def _norm(module: Any) -> Operation:
    if not type(module).__name__.endswith("RMSNorm"):  # such as PEFT's wrapper
        return module
    weight, epsilon = module.weight, module.variance_epsilon
    return lambda x: rms_norm(x, weight.shape, weight, epsilon) if x.dtype == weight.dtype else module(x)


def _linear(*layers: Any) -> Operation:
    """The layers' outputs side by side: one product for their weights, and two for all their adapters."""
    projection = Projection(layers) if all(hasattr(layer, "out_features") for layer in layers) else None
    weight = layers[0].weight
    # A 16-bit model's adapters run in 16 bits, as they do in training.
    with torch.autocast(weight.device.type, enabled=weight.dtype in (torch.float16, torch.bfloat16)):
        if not (projection and projection.usable()):  # such as 4-bit weights, or DoRA
            return layers[0] if len(layers) == 1 else lambda x: torch.cat([layer(x) for layer in layers], 1)
    matrix, adapters = projection.matrix(), projection.adapters()
    bias = None if projection.bases[0].bias is None else torch.cat([base.bias for base in projection.bases])

    def base(x: Tensor) -> Tensor:
        return kernels.product(x, matrix) if bias is None else kernels.product(x, matrix).add_(bias)

    if not adapters:
        return base
    down = torch.cat([adapter.down for adapter in adapters]).to(matrix.dtype).T
    up, top = matrix.new_zeros(down.shape[1], len(matrix)), 0
    for adapter in adapters:
        up[top : top + len(adapter.down), adapter.columns] = adapter.up.T * adapter.scale
        top += len(adapter.down)
    return lambda x: torch.addmm(base(x), torch.mm(x, down), up)

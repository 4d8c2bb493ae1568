"""Fused LoRA: linear layers that read the same input run as one product, with a backward pass of their own.

Adapters are added in place, and only the input and the adapters' low-rank states are kept for the backward pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from raytune_ft.speed.allocator import release_freed_memory
from raytune_ft.speed.kernels import product

# By address. A matrix lives as long as weights lie in it, so a model that moves leaves nothing behind.
_JOINED: WeakValueDictionary[tuple[int, ...], Tensor] = WeakValueDictionary()


@dataclass(frozen=True)
class Activation:
    """That of a gated MLP. Its result is computed again in the backward pass, and so need not be kept."""

    function: Callable[[Tensor], Tensor]
    backward: Callable[..., Tensor]  # (gradient, input, grad_input=out)


@dataclass(frozen=True)
class Adapter:
    columns: slice  # of the joined output
    down: Tensor
    up: Tensor
    scale: float
    dropout: float


@dataclass(frozen=True)
class _Call:
    matrix: Tensor
    widths: list[int]
    adapters: list[Adapter]
    activation: Activation | None
    dtype: torch.dtype


class Projection:
    """Calling it gives the layers' outputs side by side. Each layer is a `nn.Linear`, with or without LoRA."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self.layers = list(layers)
        self.bases = [getattr(layer, "base_layer", layer) for layer in layers]
        self.widths = [base.out_features for base in self.bases]

    def usable(self) -> bool:
        """Whether it would give what the layers give. Adapters can be switched or merged between two calls."""
        first = self.bases[0]
        if len(self.bases) > 1 and first.weight.device.type not in ("cpu", "cuda"):  # joining needs plain addresses
            return False
        for layer, base in zip(self.layers, self.bases, strict=True):
            alike = base.weight.dtype == first.weight.dtype and (base.bias is None) == (first.bias is None)
            if not (alike and _is_plain(base) and (layer is base or _has_plain_lora(layer))):
                return False
        return True

    def __call__(self, x: Tensor, activation: Activation | None = None) -> Tensor:
        """With an activation, `x` is gate and up side by side, and the layers read `activation(gate) * up`."""
        matrix, adapters, device = self.matrix(), self.adapters(), x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else matrix.dtype
        bias = None if self.bases[0].bias is None else torch.cat([base.bias for base in self.bases])
        weights = [base.weight for base in self.bases]
        lora = [adapter.down for adapter in adapters] + [adapter.up for adapter in adapters]
        call = _Call(matrix, self.widths, adapters, activation, dtype)
        return _Project.apply(call, x.flatten(0, -2).to(dtype), bias, *weights, *lora).unflatten(0, x.shape[:-1])

    def matrix(self) -> Tensor:
        """The weights, one below the other. They are moved there, so this takes no more memory."""
        weights = [base.weight for base in self.bases]
        if len(weights) == 1:
            return weights[0].detach()
        joined = _JOINED.get(tuple(weight.data_ptr() for weight in weights))
        if joined is None:
            with torch.inference_mode(False), torch.no_grad():
                joined = torch.cat(weights)
                for weight, part in zip(weights, joined.split(self.widths), strict=True):
                    # Not the view itself: code that saves models takes tensors of one storage for tied weights.
                    weight.data = torch.from_dlpack(part)
            _JOINED[tuple(weight.data_ptr() for weight in weights)] = joined
            if joined.is_cpu:
                release_freed_memory()  # their former places lie in the heaps of the threads that loaded them
        return joined

    def adapters(self) -> list[Adapter]:
        """Those that are active now."""
        adapters, start = [], 0
        for layer, width in zip(self.layers, self.widths, strict=True):
            for name in _active(layer):
                dropout = layer.lora_dropout[name]
                rate = getattr(dropout, "p", 0.0) if dropout.training else 0.0
                down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
                adapters.append(Adapter(slice(start, start + width), down, up, layer.scaling[name] / (1 - rate), rate))
            start += width
        return adapters


def _active(layer: Any) -> list[str]:
    if type(layer) is not LoraLinear or layer.disable_adapters:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]


def _is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def _is_plain(layer: Any) -> bool:
    return type(layer) is nn.Linear and type(layer.weight) is nn.Parameter and not _is_hooked(layer)


def _has_plain_lora(layer: Any) -> bool:
    if type(layer) is not LoraLinear or layer.merged or _is_hooked(layer):
        return False
    weight = layer.base_layer.weight
    for name in _active(layer):
        down, up = layer.lora_A[name], layer.lora_B[name]
        if name in layer.lora_variant or not (_is_plain(down) and _is_plain(up)) or up.bias is not None:
            return False
        # Without autocast, PEFT computes a float32 adapter in float32 even on a 16-bit model.
        if down.weight.dtype != weight.dtype and not torch.is_autocast_enabled(weight.device.type):
            return False
    return True


def _downs(call: _Call) -> list[Tensor]:
    """One matrix for all adapters, unless dropout gives each an input of its own."""
    downs = [adapter.down for adapter in call.adapters]
    if len(downs) > 1 and not any(adapter.dropout for adapter in call.adapters):
        downs = [torch.cat(downs)]
    return [down.to(call.dtype) for down in downs]


def _side_by_side(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, given: Tensor, bias: Tensor | None, *parameters: Tensor) -> Tensor:
        x = given
        if call.activation:
            gate, up = given.chunk(2, dim=1)
            x = call.activation.function(gate).mul_(up)
        y = product(x, call.matrix.to(call.dtype)).contiguous()
        if bias is not None:
            y += bias
        low, masks = None, []
        if call.adapters:
            if any(adapter.dropout for adapter in call.adapters):
                masks = [torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - each.dropout) for each in call.adapters]
            low = _side_by_side([(x * masks[n] if masks else x) @ down.T for n, down in enumerate(_downs(call))])
            for adapter, part in zip(call.adapters, low.split([len(a.down) for a in call.adapters], 1), strict=True):
                y[:, adapter.columns].addmm_(part, adapter.up.to(call.dtype).T, alpha=adapter.scale)
        ctx.call = call
        ctx.save_for_backward(given if call.activation or any(ctx.needs_input_grad[3:]) else None, low, *masks)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        with torch.autocast(gradient.device.type, enabled=False):
            return None, *_gradients(ctx.call, gradient.contiguous(), ctx.needs_input_grad[1:], *ctx.saved_tensors)


def _gradients(
    call: _Call, of_y: Tensor, needed: tuple[bool, ...], given: Tensor, low: Tensor, *masks: Tensor
) -> list[Tensor | None]:
    """Those of the input, the bias, the weights, and the adapters' down and up matrices."""
    x, layers, ranks = given, len(call.widths), [len(adapter.down) for adapter in call.adapters]
    if call.activation:
        gate, up = given.chunk(2, dim=1)
        activated = call.activation.function(gate)
        x = activated * up
    of_x = product(of_y, call.matrix.to(call.dtype).T) if needed[0] else None
    of_weights = product(of_y.T, x.T).split(call.widths) if any(needed[2 : 2 + layers]) else [None] * layers
    of_lora: list[Any] = [None] * 2 * len(ranks)
    if call.adapters:
        of_low = [(of_y[:, each.columns] @ each.up.to(call.dtype)).mul_(each.scale) for each in call.adapters]
        of_low = of_low if masks else [_side_by_side(of_low)]
        if any(needed[2 + layers :]):
            of_downs = [part.T @ (x * masks[n] if masks else x) for n, part in enumerate(of_low)]
            of_ups = [  # transposed twice, since kernels are quicker with the rank as rows
                (part.T @ of_y[:, each.columns]).mul_(each.scale).T
                for each, part in zip(call.adapters, low.split(ranks, 1), strict=True)
            ]
            of_lora = [*(of_downs if masks else of_downs[0].split(ranks)), *of_ups]
        for n, down in enumerate(_downs(call)):
            if of_x is not None:
                of_x = of_x.addcmul_(of_low[n] @ down, masks[n]) if masks else of_x.addmm_(of_low[n], down)
    if call.activation and of_x is not None:
        of_product, of_x = of_x, torch.empty_like(given)
        of_gate, of_up = of_x.chunk(2, dim=1)
        torch.mul(of_product, activated, out=of_up)
        call.activation.backward(of_product.mul_(up), gate, grad_input=of_gate)
    return [of_x, of_y.sum(0) if needed[1] else None, *of_weights, *of_lora]

"""RMS normalisation and rotary position embeddings in fewer passes over memory, forward and backward."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if x.is_cpu and x.dtype == torch.float32:
        return _RMSNorm.apply(x, weight, epsilon)
    with torch.autocast(x.device.type, enabled=False):
        return torch.nn.functional.rms_norm(x, weight.shape, weight, epsilon)  # on CUDA, one kernel each way


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> tuple[Tensor, Tensor]:
    """Takes the place of Llama's `apply_rotary_pos_emb`."""
    cos, (first, second) = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim).chunk(2, dim=-1)
    factors = cos, -first, second
    return _Rotation.apply(query, *factors), _Rotation.apply(key, *factors)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(len(weight)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        # A CPU has a fused kernel only for layer norm. Given a mean of 0 it differs by one term, which is added back.
        of_x, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, weight.requires_grad, False]
        )
        with torch.autocast("cpu", enabled=False):
            return of_x.add_((gradient @ weight)[..., None].mul_(scale).div_(len(weight))), of_weight, None


def _mix_halves(x: Tensor, cos: Tensor, into_first: Tensor, into_second: Tensor) -> Tensor:
    result = x * cos
    (first, second), (new_first, new_second) = x.chunk(2, dim=-1), result.chunk(2, dim=-1)
    new_first.addcmul_(second, into_first)
    new_second.addcmul_(first, into_second)
    return result


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, into_first: Tensor, into_second: Tensor) -> Tensor:
        ctx.save_for_backward(cos, into_first, into_second)
        return _mix_halves(x, cos, into_first, into_second)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        cos, into_first, into_second = ctx.saved_tensors
        return _mix_halves(gradient, cos, into_second, into_first), None, None, None

"""Copies of the linear layers with LoRA folded in, laid out for the CPU's matrix kernels.

Only in fp32 on a CPU. In half precision the sum would round a small adapter away, and on a GPU a second copy of
the weights costs more than it saves. The model's own weights are only read.
"""

from collections.abc import Callable
from typing import Any

import psutil
import torch
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.tuners_utils import BaseTunerLayer

# Making the copies costs about what they save on this many tokens, whatever the model's size.
PAYS_AFTER_TOKENS = 2000
_TOKENS_A_PASS = 150  # each pass, however small, saves as much again as this many tokens
_SHARE_OF_FREE_MEMORY = 0.25


class Folder:
    """Folds once the present weights have run enough tokens to pay for it, or at once if the last weights did."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.forwards: list[tuple[Any, str, Callable[..., torch.Tensor]]] = []
        self._tokens = self._last_tokens = 0
        self._decided = False

    def expect(self, tokens: int) -> None:
        """Call before each round of passes."""
        self._tokens += tokens + _TOKENS_A_PASS
        if self._decided or max(self._tokens, self._last_tokens) < PAYS_AFTER_TOKENS:
            return
        self._decided = True
        layers = _foldable(self._model)
        if sum(layer.weight.nbytes for layer in layers) < _SHARE_OF_FREE_MEMORY * psutil.virtual_memory().available:
            self.forwards = [(layer, "forward", _folded_forward(layer)) for layer in layers]

    def forget(self) -> None:
        self._last_tokens = self._tokens or self._last_tokens
        self.forwards, self._tokens, self._decided = [], 0, False


def _foldable(module: Any) -> list[Any]:
    if not isinstance(module, BaseTunerLayer):
        return [module] if _is_plain(module) else [layer for child in module.children() for layer in _foldable(child)]
    if type(module) is not LoraLinear or not _is_plain(module.base_layer) or "forward" in vars(module):
        return []
    unusual = module.merged or module.lora_variant or any(module.lora_bias.values())
    return [] if unusual else [module]


def _is_plain(layer: Any) -> bool:
    if type(layer) is not torch.nn.Linear or "forward" in vars(layer):
        return False
    return layer.weight.dtype == torch.float32 and layer.weight.is_cpu


def _folded_weight(layer: Any) -> torch.Tensor:
    weight = layer.weight.detach()
    if isinstance(layer, LoraLinear) and not layer.disable_adapters:
        for name in layer.active_adapters:
            if name in layer.lora_A:
                up, down = layer.lora_B[name].weight.float(), layer.lora_A[name].weight.float()
                weight = torch.addmm(weight, up, down, alpha=layer.scaling[name])
    return weight


@torch.autocast("cpu", enabled=False)
def _folded_forward(layer: Any) -> Callable[..., torch.Tensor]:
    weight, bias = _folded_weight(layer), layer.bias
    # The default kernel lays the weights out anew in every call, which is most of the cost of a few tokens.
    packed = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
    if packed:
        weight = torch.ops.mkldnn._reorder_linear_weight(weight, 64)

    def forward(inputs: torch.Tensor) -> torch.Tensor:
        if torch.is_autocast_enabled("cpu") or inputs.dtype != torch.float32 or not inputs.numel():
            return type(layer).forward(layer, inputs)
        if packed:
            return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
        return torch.nn.functional.linear(inputs, weight, bias)

    return forward

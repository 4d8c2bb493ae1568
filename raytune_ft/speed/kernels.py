"""Matrix products on the kernel that is quickest on this machine.

For float32 on a CPU, torch's default is twice as slow as oneDNN on some processors and the quicker of the two on
others, so they are measured. On a GPU and in 16 bits torch's own choice stands.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from raytune_ft.core.digests import digest_of
from raytune_ft.core.errors import InputError
from raytune_ft.core.files import cache_folder, read_json, write_json

Choice = dict[str, str]  # a kernel's name for each kind of product

DEFAULT: Choice = dict.fromkeys(("forward", "input_gradient", "weight_gradient", "few_rows"), "torch")
KERNELS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"torch": lambda x, weight: torch.mm(x, weight.T)}
if torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available():
    KERNELS["onednn"] = lambda x, weight: torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")
    # oneDNN lays its second operand out anew in each call, which for a few rows costs more than the product.
    KERNELS["onednn_swapped"] = lambda x, weight: KERNELS["onednn"](weight, x.T.contiguous().T).T

_NARROWEST_MODEL = 256  # below this hidden size, products are too small a part of a step to be worth measuring
_CLEAR_LEAD = 1.15  # a near tie goes to the default, so that noise doesn't decide
_FEW_ROWS = 48
_TOKENS, _WIDTH, _ROUNDS = 512, 1024, 4

_in_use: Choice = {}


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` of two matrices, without autograd. For a few rows the result may be a transposed view."""
    if not x.is_cpu or x.dtype != torch.float32 or not x.numel() or torch.is_autocast_enabled("cpu"):
        return torch.mm(x, weight.T)
    if weight.is_contiguous():
        role = "few_rows" if len(x) <= _FEW_ROWS else "forward"
    else:
        role = "input_gradient" if x.is_contiguous() else "weight_gradient"
    return KERNELS[_in_use.get(role, "torch")](x, weight)


def use(choice: Choice) -> None:
    """Sets the kernels of `product`. A choice made on another machine may name one that this torch lacks."""
    _in_use.update({role: choice[role] if choice.get(role) in KERNELS else "torch" for role in DEFAULT})


def choose(model: Any) -> None:
    """For use outside a trainer. A trainer's choice stands, since a resume depends on it."""
    if not _in_use:
        use(best_for(model))


def best_for(model: Any) -> Choice:
    """Measured once for each processor and version of torch, and then read from the cache."""
    embedding = model.get_input_embeddings().weight
    if not embedding.is_cpu or embedding.shape[-1] < _NARROWEST_MODEL:
        return DEFAULT
    machine = digest_of([list(DEFAULT), list(KERNELS), str(torch.__version__), dict(torch.cpu.get_capabilities())])
    file = cache_folder() / "kernels" / f"{machine[:16]}.json"
    with suppress(InputError, OSError):
        if choice := read_json(file):
            return choice
    choice = _measure()
    with suppress(OSError):  # without a cache, each stage measures for itself
        write_json(file, choice)
    return choice


def _measure() -> Choice:
    x, weight = torch.ones(_TOKENS, _WIDTH), torch.ones(_WIDTH, _WIDTH)
    usual = [name for name in KERNELS if name != "onednn_swapped"]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # one thread's CPU time hardly depends on what else the machine is doing
    try:
        with torch.autocast("cpu", enabled=False):
            return {
                "forward": _quickest(usual, x, weight),
                "input_gradient": _quickest(usual, x, weight.T),
                "weight_gradient": _quickest(usual, x.T, x.T),
                "few_rows": _quickest(list(KERNELS), x[:8], weight.repeat(16, 1)),  # too large for the CPU's cache
            }
    finally:
        torch.set_num_threads(threads)


def _quickest(names: list[str], x: Tensor, weight: Tensor) -> str:
    seconds = dict.fromkeys(names, float("inf"))
    for _ in range(_ROUNDS):
        for name in names:
            start = time.thread_time()
            KERNELS[name](x, weight)
            seconds[name] = min(seconds[name], time.thread_time() - start)
    seconds["torch"] /= _CLEAR_LEAD
    return min(seconds, key=seconds.__getitem__)

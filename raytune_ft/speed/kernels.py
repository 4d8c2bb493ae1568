"""Matrix products and attention on the kernels that are quickest on this machine.

For float32 on a CPU, torch's default is twice as slow as oneDNN on some processors and the quicker of the two on
others, and attention's gradient can be slower in 16 bits. So they are measured. On a GPU torch's own choice stands.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from raytune_ft.core.digests import digest_of
from raytune_ft.core.errors import InputError
from raytune_ft.core.files import cache_folder, read_json, write_json

Choice = dict[str, str]  # a kernel's name for each kind of product, and for the gradient of 16-bit attention

PRODUCTS = ("forward", "input_gradient", "weight_gradient", "few_rows")
DEFAULT: Choice = dict.fromkeys((*PRODUCTS, "attention_gradient"), "torch")
KERNELS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"torch": lambda x, weight: torch.mm(x, weight.T)}
if torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available():
    KERNELS["onednn"] = lambda x, weight: torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")
    # oneDNN lays its second operand out anew in each call, which for a few rows costs more than the product.
    KERNELS["onednn_swapped"] = lambda x, weight: KERNELS["onednn"](weight, x.T.contiguous().T).T

FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
FLASH_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default

_NARROWEST_MODEL = 256  # below this hidden size, products are too small a part of a step to be worth measuring
_CLEAR_LEAD = 1.15  # a near tie goes to the default, so that noise doesn't decide
_FEW_ROWS = 48
_TOKENS, _WIDTH = 512, 1024
_ROUNDS = 10  # the first four or so still fault in fresh memory, which can cost more than the product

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


def attention_gradient_dtype(query: Tensor) -> torch.dtype:
    return torch.float32 if query.itemsize < 4 and _in_use.get("attention_gradient") == "float32" else query.dtype


def use(choice: Choice) -> None:
    """A choice made on another machine may name a kernel that this torch lacks."""
    _in_use.update({role: choice[role] if choice.get(role) in (*KERNELS, "float32") else "torch" for role in DEFAULT})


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
    usual = {name: kernel for name, kernel in KERNELS.items() if name != "onednn_swapped"}
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # one thread's CPU time hardly depends on what else the machine is doing
    try:
        with torch.autocast("cpu", enabled=False):
            return {
                "forward": _quickest(usual, x, weight),
                "input_gradient": _quickest(usual, x, weight.T),
                "weight_gradient": _quickest(usual, x.T, x.T),
                "few_rows": _quickest(KERNELS, x[:8], weight.repeat(16, 1)),  # too large for the CPU's cache
                "attention_gradient": _quickest(
                    {"torch": _attention_backward(torch.bfloat16), "float32": _attention_backward(torch.float32)}
                ),
            }
    finally:
        torch.set_num_threads(threads)


def _attention_backward(dtype: torch.dtype) -> Callable[[], Any]:
    query, key = torch.ones(1, 2, 112, 64, dtype=dtype), torch.ones(1, 2, 360, 64, dtype=dtype)
    return partial(FLASH_BACKWARD, query, query, key, key, *FLASH(query, key, key), 0.0, False)


def _quickest(kernels: dict[str, Any], *operands: Tensor) -> str:
    seconds = dict.fromkeys(kernels, float("inf"))
    for _ in range(_ROUNDS):
        for name, kernel in kernels.items():
            start = time.thread_time()
            kernel(*operands)
            seconds[name] = min(seconds[name], time.thread_time() - start)
    seconds["torch"] /= _CLEAR_LEAD
    return min(seconds, key=seconds.__getitem__)

"""Clocks and counters that read the same on a CPU and on CUDA."""

import importlib.metadata
import platform
import resource
import sys
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode

CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"
DTYPE = torch.bfloat16 if CUDA and torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32


def now() -> float:
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


def memory_in_use() -> int:
    return torch.cuda.memory_allocated() if CUDA else psutil.Process().memory_info().rss


def peak_memory() -> int:
    if CUDA:
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def machine() -> dict[str, Any]:
    cpus = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    cpu = next((line.partition(": ")[2] for line in cpus if line.startswith("model name")), platform.processor())
    return {
        "device": torch.cuda.get_device_name() if CUDA else f"{torch.get_num_threads()} threads of {cpu}",
        "cuda": CUDA,
        "dtype": str(DTYPE).removeprefix("torch."),
        "libraries": {name: importlib.metadata.version(name) for name in ("torch", "transformers", "trl", "peft")},
    }


def matmul_peak() -> float:
    """FLOP a second in the quickest of several large square products."""
    size = 8192 if CUDA else 2048
    left, right, product = torch.randn(3, size, size, device=DEVICE, dtype=DTYPE)
    times = []
    for _ in range(8):
        start = now()
        torch.mm(left, right, out=product)
        times.append(now() - start)
    return 2 * size**3 / min(times)


class MatmulCounter(TorchDispatchMode):
    """Counts the FLOP of matrix products. Fused attention kernels are left out, so the count errs low."""

    flop = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__
        result = function(*args, **kwargs or {})
        if name in ("mm", "bmm", "matmul", "linear", "_linear_pointwise"):
            self.flop += 2 * result.numel() * args[0].shape[-1]
        elif name in ("addmm", "addmm_", "baddbmm", "baddbmm_"):
            self.flop += 2 * result.numel() * args[1].shape[-1]
        return result

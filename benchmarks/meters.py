"""Clocks and counters that read the same on a CPU and on CUDA."""

import importlib.metadata
import platform
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from raytune_ft.speed.kernels import KERNELS
from raytune_ft.speed.tree import build_tree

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
        "native_bf16": not CUDA and _rate(torch.mm, 512, torch.bfloat16) > 1.5 * _rate(torch.mm, 512, torch.float32),
        "libraries": {name: importlib.metadata.version(name) for name in ("torch", "transformers", "trl", "peft")},
    }


def matmul_peak() -> float:
    """FLOP a second in the quickest of many large square products, on any kernel."""
    if CUDA:
        return _rate(torch.mm, 8192, DTYPE)
    return max(_rate(kernel, size, DTYPE) for kernel in (torch.mm, *KERNELS.values()) for size in (1024, 2048))


def _rate(multiply: Callable[..., Any], size: int, dtype: torch.dtype) -> float:
    left, right = torch.randn(2, size, size, device=DEVICE, dtype=dtype)
    times = []
    for _ in range(5):
        start = now()
        multiply(left, right)
        times.append(now() - start)
    return 2 * size**3 / min(times)


def useful_flop(model: Any, rows: list[dict[str, Any]]) -> int:
    """The products that one SFT or CPT step needs, whatever computes it: no padding, repeat or recomputation."""
    ids, labels = (np.full((len(rows), max(len(row["input_ids"]) for row in rows)), -100) for _ in range(2))
    for n, row in enumerate(rows):
        ids[n, : len(row["input_ids"])] = row["input_ids"]
        labels[n, : len(row["input_ids"])] = row.get("labels", row["input_ids"])
    read = labels[:, 1:] != -100
    tree = build_tree(ids[:, :-1], np.logical_or.accumulate(read[:, ::-1], axis=1)[:, ::-1])
    scored, config = len(np.unique(tree.nodes[read])), model.config
    # Attention has two products forward and four backward, over each token's earlier ones.
    width = config.num_attention_heads * getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    flop = 12 * width * config.num_hidden_layers * int((tree.depth + 1).sum())
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            only_scored = "lm_head" in name or f".{config.num_hidden_layers - 1}.mlp." in name
            products = 2 + layer.weight.requires_grad
            flop += 2 * products * layer.weight.numel() * (scored if only_scored else len(tree))
    return flop

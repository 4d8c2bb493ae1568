"""The device that a process computes on, and the number format that suits it."""

import resource
import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from raytune_ft.speed.allocator import release_freed_memory

DeviceKind = Literal["cuda", "mps", "cpu"]
_LEFT_OVER_BYTES = 512 << 20  # workspaces of cuBLAS, and the scales of quantised weights


@dataclass(frozen=True)
class Device:
    kind: DeviceKind

    @classmethod
    def best(cls) -> "Device":
        if torch.cuda.is_available():
            return cls("cuda")
        return cls("mps" if torch.backends.mps.is_available() else "cpu")

    @property
    def place(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device()) if self.kind == "cuda" else torch.device(self.kind)

    @property
    def compute_dtype(self) -> torch.dtype:
        # A CPU without bf16 instructions multiplies bf16 a hundred times slower than fp32.
        if self.kind != "cuda":
            return torch.float32
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16

    def autocast(self) -> AbstractContextManager[Any]:
        """For evaluating as the Trainer trains: on a GPU, even fp32 weights are multiplied in 16 bits."""
        return torch.autocast("cuda", self.compute_dtype) if self.kind == "cuda" else nullcontext()

    def cap_memory(self, gigabytes: float) -> None:
        """Makes allocations past the cap fail, so that others can share the GPU. A CPU has no such cap."""
        if self.kind == "cuda":
            total = torch.cuda.get_device_properties(self.place).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, gigabytes * 1e9 / total), self.place)
        elif self.kind == "mps":
            torch.mps.set_per_process_memory_fraction(min(1.0, gigabytes * 1e9 / torch.mps.recommended_max_memory()))

    def release_memory(self, keeping: int) -> bool:
        """Returns cached blocks, and resets the peak. False if much more than `keeping` bytes are still allocated."""
        if self.kind == "cpu":
            release_freed_memory()
            with suppress(OSError):  # only Linux can reset it
                Path("/proc/self/clear_refs").write_text("5")
            return True
        if self.kind == "mps":
            torch.mps.empty_cache()
            return torch.mps.current_allocated_memory() <= keeping + _LEFT_OVER_BYTES
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.place)
        return torch.cuda.memory_allocated(self.place) <= keeping + _LEFT_OVER_BYTES

    def peak_memory_gb(self) -> float:
        if self.kind == "cuda":
            return torch.cuda.max_memory_allocated(self.place) / 1e9
        if self.kind == "mps":
            return torch.mps.driver_allocated_memory() / 1e9
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9

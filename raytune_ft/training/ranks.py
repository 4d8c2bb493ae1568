"""Agreement between the workers of one stage. With a single worker, each function is trivial."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

Value = TypeVar("Value")


def on_first(compute: Callable[[], Value]) -> Value:
    """Runs on rank 0 alone; all ranks wait for it and get its value."""
    if not dist.is_initialized():
        return compute()
    box: list[Any] = [compute() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(box)
    return box[0]


def from_all(value: Value) -> list[Value]:
    """Every rank's value, in the order of ranks. It also waits for them all."""
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def interleaved(own: list[Value], shares: int) -> list[Value]:
    """Puts a list together again, of which each of the first `shares` ranks has `whole[rank::shares]`."""
    parts = from_all(own)[:shares]
    return [parts[at % shares][at // shares] for at in range(sum(map(len, parts)))]

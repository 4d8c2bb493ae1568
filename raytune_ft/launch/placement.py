"""Decides what each worker gets, and refuses what the machines can never give, since Ray would wait for ever."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from raytune_ft.core.errors import InputError
from raytune_ft.pipeline.job import Resources

_CPUS_BESIDE_A_GPU = 4
_MOST_ACTORS = 8


@dataclass(frozen=True)
class Placement:
    """For each worker. Actors reserve nothing: they mostly work while the trainer waits for them."""

    device: Literal["cuda", "mps", "cpu"]
    cpus: float
    gpus: float
    actors: int  # in each pool, unless the job says
    room: int  # how many such workers fit at once


def place(resources: Resources, nodes: Sequence[Mapping[str, float]], *, is_private: bool, runs: int = 1) -> Placement:
    """`nodes` holds each living node's Ray resources. The CPUs are shared out so that `runs` fit, where they can."""
    workers = resources.workers
    all_cpus, all_gpus = (sum(node.get(name, 0) for node in nodes) for name in ("CPU", "GPU"))
    here = "this machine" if is_private else "the cluster"
    device = _device(resources, all_gpus, is_private)
    gpus = (resources.gpus or 1) if device == "cuda" else 0
    if gpus > 1:
        raise InputError("resources.gpus is for each worker, and is at most 1; for more GPUs, raise resources.workers")
    if gpus and _room(nodes, 0, gpus) < workers:
        raise InputError(f"resources asks for {workers * gpus:g} GPU(s), but {here} has {all_gpus:g}")
    if device == "mps" and workers > 1:
        raise InputError("resources.workers must be 1 on Apple MPS")
    most = _CPUS_BESIDE_A_GPU if gpus else int(all_cpus)
    wanted = max(workers, _room(nodes, 0, gpus)) if gpus else workers * runs
    cpus = resources.cpus or next((n for n in range(most, 0, -1) if _room(nodes, n, gpus) >= wanted), 1)
    if _room(nodes, cpus, gpus) < workers:
        raise InputError(
            f"resources asks for {workers} worker(s) with {cpus:g} CPU(s) each, but {here} has {all_cpus:g} CPU(s)"
            + (f" on {len(nodes)} nodes" if len(nodes) > 1 else "")
        )
    actors = max(1, min(_MOST_ACTORS, int(all_cpus) // 2))
    return Placement(device, cpus, gpus, actors, room=1 if device == "mps" else _room(nodes, cpus, gpus))


def _device(resources: Resources, all_gpus: float, is_private: bool) -> Literal["cuda", "mps", "cpu"]:
    if resources.device == "mps" and not _has_mps():
        raise InputError("resources.device is mps, but this machine has no Apple GPU")
    if resources.device != "auto":
        return resources.device
    if resources.gpus is not None:
        return "cuda" if resources.gpus else "cpu"
    if is_private and _has_mps():
        return "mps"
    return "cuda" if all_gpus else "cpu"


def _has_mps() -> bool:
    if sys.platform != "darwin":
        return False
    import torch

    return torch.backends.mps.is_available()


def _room(nodes: Sequence[Mapping[str, float]], cpus: float, gpus: float) -> int:
    """How many such workers fit. A fraction of a GPU can't span two cards."""
    unlimited = sys.maxsize
    return sum(
        min(
            int(node.get("CPU", 0) / cpus + 1e-9) if cpus else unlimited,
            int(node.get("GPU", 0)) * int(1 / gpus + 1e-9) if gpus else unlimited,
        )
        for node in nodes
    )

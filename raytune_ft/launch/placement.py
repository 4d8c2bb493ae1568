"""Placement: each worker's resources. What the machines can never give is refused, since Ray would wait for ever."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from raytune_ft.config.job import Resources
from raytune_ft.core.errors import InputError

Nodes = Sequence[Mapping[str, float]]  # each living node's Ray resources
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
    # For workers and actors on a Ray that the caller started, since they inherit nothing from us.
    env_vars: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)

    @property
    def runtime_env(self) -> dict[str, dict[str, str]]:
        return {"env_vars": dict(self.env_vars)} if self.env_vars else {}


def place(
    resources: Resources, nodes: Nodes, *, is_private: bool, runs: int = 1, autoscales: bool = False
) -> Placement:
    """The CPUs are shared out so that `runs` fit, where they can. `autoscales`: the autoscaler has added all it can."""
    workers = resources.workers
    all_cpus, all_gpus = (sum(node.get(name, 0) for node in nodes) for name in ("CPU", "GPU"))
    here = "this machine" if is_private else "the cluster"
    no_more = ", and its autoscaler can't add enough" if autoscales else ""
    device = _device(resources, all_gpus, is_private)
    _, gpus = least_share(resources.model_copy(update={"device": device}))
    if gpus and room_in(nodes, 0, gpus) < workers:
        raise InputError(f"resources asks for {workers * gpus:g} GPU(s), but {here} has {all_gpus:g}{no_more}")
    if device == "mps" and workers > 1:
        raise InputError("resources.workers must be 1 on Apple MPS")
    most = _CPUS_BESIDE_A_GPU if gpus else int(all_cpus)
    wanted = max(workers, room_in(nodes, 1, gpus)) if gpus else workers * runs
    cpus = resources.cpus or next((n for n in range(most, 0, -1) if room_in(nodes, n, gpus) >= wanted), 1)
    if room_in(nodes, cpus, gpus) < workers:
        has = f"{all_cpus:g} CPU(s)" if len(nodes) == 1 else _nodes_in_words(nodes)
        raise InputError(f"resources asks for {workers_in_words(workers, cpus, gpus)}, but {here} has {has}{no_more}")
    actors = max(1, min(_MOST_ACTORS, int(all_cpus) // 2))
    return Placement(device, cpus, gpus, actors, room=1 if device == "mps" else room_in(nodes, cpus, gpus))


def least_share(resources: Resources) -> tuple[float, float]:
    """The CPUs and GPUs that one worker can't do without."""
    on_gpus = resources.device == "cuda" or (resources.device == "auto" and resources.gpus)
    gpus = (resources.gpus or 1) if on_gpus else 0
    if gpus > 1:
        raise InputError("resources.gpus is for each worker, and is at most 1; for more GPUs, raise resources.workers")
    if 0 < gpus <= 0.5 and resources.workers > 1:
        raise InputError("NCCL doesn't let the workers of one stage share a card; set resources.gpus or workers to 1")
    return resources.cpus or 1, gpus


def workers_in_words(workers: int, cpus: float, gpus: float) -> str:
    return f"{workers} worker(s) with {_share_in_words(cpus, gpus)} each"


def _share_in_words(cpus: float, gpus: float) -> str:
    return f"{cpus:g} CPU(s)" + (f" and {gpus:g} GPU(s)" if gpus else "")


def _nodes_in_words(nodes: Nodes) -> str:
    kinds = Counter(_share_in_words(node.get("CPU", 0), node.get("GPU", 0)) for node in nodes)
    listed = "; ".join(f"{count} with {share}" for share, count in kinds.most_common())
    return f"{sum(node.get('CPU', 0) for node in nodes):g} CPU(s) on {len(nodes)} nodes ({listed})"


def _device(resources: Resources, all_gpus: float, is_private: bool) -> Literal["cuda", "mps", "cpu"]:
    if resources.device == "mps" and not _has_mps():
        raise InputError("resources.device is mps, but this machine has no Apple GPU")
    if resources.device != "auto":
        if resources.gpus is not None and bool(resources.gpus) != (resources.device == "cuda"):
            raise InputError(
                f"resources.gpus is {resources.gpus:g}, but resources.device is {resources.device}; keep one"
            )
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


def room_in(nodes: Nodes, cpus: float, gpus: float) -> int:
    """How many such workers fit. A fraction of a GPU can't span two cards."""

    def on_one(node: Mapping[str, float]) -> int:
        cards, part = divmod(node.get("GPU", 0), 1)
        return min(
            int(node.get("CPU", 0) / cpus + 1e-9) if cpus else sys.maxsize,
            int(cards) * int(1 / gpus + 1e-9) + int(part / gpus + 1e-9) if gpus else sys.maxsize,
        )

    return sum(map(on_one, nodes))

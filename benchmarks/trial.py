"""The description of one measurement, as it is sent to its process."""

from dataclasses import dataclass
from typing import Any, Literal

from benchmarks.workloads import Workload

# `head` is the peer with our loss head and nothing else, as TRL has one on a GPU. `portable` is ours without what only
# a CPU gains from. `baseline` is an earlier commit of ours, and `bf16` is ours in mixed precision.
Side = Literal["peer", "head", "ours", "portable", "baseline", "bf16"]


@dataclass(frozen=True)
class Trial:
    workload: Workload
    model: str
    lora: dict[str, Any] | str | None
    rows: list[dict[str, Any]]
    side: Side
    settings: dict[str, Any]
    steps: int
    package: str = "raytune_ft"  # whose `accelerate` is called

    def run(self) -> dict[str, Any]:
        from benchmarks.sides import measure

        return measure(self)

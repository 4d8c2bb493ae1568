"""The description of one measurement, as it is sent to its process."""

from dataclasses import dataclass
from typing import Any, Literal

from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Trial:
    workload: Workload
    model: str
    lora: dict[str, Any] | str | None
    rows: list[dict[str, Any]]
    side: Literal["peer", "head", "ours"]  # `head` is the peer with our loss head and nothing else
    settings: dict[str, Any]
    steps: int
    count_flop: bool = False

    def run(self) -> dict[str, Any]:
        from benchmarks.sides import measure

        return measure(self)

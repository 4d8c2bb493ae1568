"""Results as Markdown tables."""

from statistics import median
from typing import Any

from benchmarks.comparison import MICRO, Result
from benchmarks.scaling import ANSWER, LAYERS
from benchmarks.workloads import WORKLOADS


def ratio(slower: list[float], faster: list[float]) -> str:
    """Both sides train on the same rows in each step, so steps are compared one by one."""
    ratios = [one / other for one, other in zip(slower, faster, strict=False)]
    return f"{median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"


def speed_table(results: dict[str, Result]) -> str:
    header = ["work", "peer", "ours", "speed", "target", "peer with our head", "share of matmul peak", "results"]
    return _table(header, [_speed_row(name, result) for name, result in results.items()])


def _speed_row(name: str, result: Result) -> list[str]:
    workload, peer, ours = WORKLOADS[name], result["peer"]["seconds"], result["ours"]["seconds"]
    return [
        workload.title,
        f"{median(peer):.3g} s",
        f"{median(ours):.3g} s",
        ratio(peer, ours),
        f"{workload.target:g}×",
        ratio(result["head"]["seconds"], ours) if "head" in result else "",
        f"{result['first_step_flop'] / ours[0] / result['matmul_peak']:.0%}",
        "DIFFER" if result["differences"] else "agree",
    ]


def memory_table(results: dict[str, Result]) -> str:
    rows = []
    for name, result in results.items():
        for side, label in (("peer", ""), ("defaults", ", TRL's defaults")):
            if "peak" in result.get(side, {}):
                cells = [_settings(result[side]["settings"]), _memory(result[side]), _memory(result["ours"])]
                rows.append([WORKLOADS[name].title + label, *cells])
    return _table(["work", "the peer's settings", "peer's peak (over loaded)", "our peak (over loaded)"], rows)


def scaling_table(points: list[Result]) -> str:
    rows = [
        [
            f"{point['rows']} × {point['length']:,}",
            "shared" if point["shared"] else "plain",
            f"{point['rows'] * point['length']:,}",
            f"{point['distinct']:,}",
            f"{point['seconds']:.3g} s",
            f"{point['memory'] / 1e9:.2f} GB",
        ]
        for point in points
    ]
    title = f"One forward and backward pass through {LAYERS} layers; rows differ in their last {ANSWER} tokens.\n\n"
    return title + _table(["rows × tokens", "path", "tokens", "distinct", "time", "memory"], rows)


def _memory(side: Result) -> str:
    return f"{side['peak'] / 1e9:.2f} GB ({(side['peak'] - side['loaded']) / 1e9:.2f})"


def _settings(settings: dict[str, Any]) -> str:
    return ", ".join([f"micro-batch {settings[MICRO]}", *(name for name, value in settings.items() if value is True)])


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])

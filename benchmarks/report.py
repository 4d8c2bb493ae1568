"""Results as Markdown tables."""

from statistics import median

from benchmarks.comparison import MICRO, Result
from benchmarks.scaling import ANSWER, LAYERS
from benchmarks.workloads import WORKLOADS


def ratio(slower: list[float], faster: list[float]) -> str:
    """Both sides train on the same rows in each step, so steps are compared one by one."""
    ratios = [one / other for one, other in zip(slower, faster, strict=False)]
    spread = f" ({min(ratios):.2f}–{max(ratios):.2f})" if len(ratios) > 1 else ""
    return f"{median(ratios):.2f}×{spread}"


def speed_table(results: dict[str, Result]) -> str:
    header = [
        "work",
        "peer",
        "ours",
        "speed",
        "over all steps",
        "target",
        "speed if the peer has our head",
        "share of matmul peak",
        "results",
    ]
    return _table(header, [_speed_row(name, result) for name, result in results.items()])


def _speed_row(name: str, result: Result) -> list[str]:
    workload, peer, ours = WORKLOADS[name], result["peer"]["seconds"], result["ours"]["seconds"]
    return [
        workload.title,
        f"{median(peer):.3g} s",
        f"{median(ours):.3g} s",
        ratio(peer, ours),
        ratio([sum(peer)], [sum(ours)]),
        f"{workload.target:g}×",
        ratio(result["head"]["seconds"], ours) if "head" in result else "",
        f"{result['first_step_flop'] / ours[0] / result['matmul_peak']:.0%}" if result["first_step_flop"] else "",
        "DIFFER" if result["differences"] else "agree",
    ]


def memory_table(results: dict[str, Result]) -> str:
    rows = [
        [WORKLOADS[name].title, _memory(result["peer"]), _memory(result["ours"]), _search(result)]
        for name, result in results.items()
    ]
    return _table(["work", "peer's peak (over loaded)", "our peak (over loaded)", "peer's settings tried"], rows)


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


def _search(result: Result) -> str:
    """The micro-batch size and switches of each attempt, with the chosen one in bold."""
    attempts = []
    for attempt in result["tried"]:
        settings = attempt["settings"]
        name = " ".join([str(settings[MICRO]), *(name for name, value in settings.items() if value is True)])
        outcome = "failed" if "failed" in attempt else f"{attempt['seconds'][-1]:.3g} s, {attempt['peak'] / 1e9:.1f} GB"
        attempts.append(f"**{name}**: {outcome}" if settings == result["peer"]["settings"] else f"{name}: {outcome}")
    return "; ".join(attempts) or f"**{result['peer']['settings'][MICRO]}**"


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])

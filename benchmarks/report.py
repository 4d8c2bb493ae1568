"""Results as Markdown tables."""

from statistics import median

from benchmarks.comparison import MICRO, Result
from benchmarks.scaling import ANSWER, LAYERS
from benchmarks.stages import TARGET_SECONDS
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
        "a GPU would keep",
        "of matmul peak",
        "targets",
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
        _versus(result, "head" if "head" in result else "peer", "portable"),
        _share(result, "ours"),
        workload.targets,
        "DIFFER" if result["differences"] else "agree",
    ]


def baseline_table(results: dict[str, Result], reference: str) -> str:
    rows = [
        [
            WORKLOADS[name].title,
            f"{median(result['baseline']['seconds']):.3g} s",
            _share(result, "baseline"),
            _memory(result["baseline"]),
            *(_versus(result, "baseline", side) for side in ("ours", "portable", "bf16")),
        ]
        for name, result in results.items()
        if "baseline" in result
    ]
    header = ["work", reference, "its share of matmul peak", "its memory", "our speed", "a GPU would keep", "in bf16"]
    return _table(header, rows)


def _versus(result: Result, slower: str, faster: str) -> str:
    return ratio(result[slower]["seconds"], result[faster]["seconds"]) if faster in result else ""


def _share(result: Result, side: str) -> str:
    rates = [flop / time for flop, time in zip(result[side].get("flop", ()), result[side]["seconds"], strict=False)]
    return f"{median(rates) / result['matmul_peak']:.0%}" if rates else ""


def memory_table(results: dict[str, Result]) -> str:
    rows = []
    for name, result in results.items():
        peer, ours = result["peer"], result["ours"]
        shares = f"{ours['peak'] / peer['peak']:.0%} ({_added(ours) / max(1, _added(peer)):.0%})"
        rows.append([WORKLOADS[name].title, _memory(peer), _memory(ours), shares, _search(result)])
    return _table(["work", "peer's peak (over loaded)", "ours", "ours of the peer's", "peer's settings tried"], rows)


def stages_table(results: dict[str, Result]) -> str:
    rows = [
        [name, f"{result['first']:.1f} s", ", ".join(f"{seconds:.1f} s" for seconds in result["seconds"])]
        for name, result in results.items()
    ]
    title = f"One-step stages of a tiny model. A GPU would keep this. Target: {TARGET_SECONDS} s after the first.\n\n"
    return title + _table(["code", "the first stage, with Ray's start", "each later stage"], rows)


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
    return f"{side['peak'] / 1e9:.2f} GB ({_added(side) / 1e9:.2f})"


def _added(side: Result) -> int:
    return side["peak"] - side["loaded"]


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

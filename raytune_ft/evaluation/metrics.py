"""Held-out metrics, kept as sums for each row so that no mean is ever a mean of batch means."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Part = tuple[float, float]  # a metric's sum over one row, and that row's weight in the mean
RowMetrics = dict[str, Part]
_T_975 = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}


def of_rows(terms: Mapping[str, Any]) -> list[RowMetrics]:
    """From tensors with one value for each row. Every row weighs the same."""
    rows = zip(*(values.tolist() for values in terms.values()), strict=True)
    return [{name: (value, 1) for name, value in zip(terms, row, strict=True)} for row in rows]


def means(rows: Iterable[RowMetrics]) -> dict[str, float]:
    parts: dict[str, list[tuple[float, float]]] = {}
    for row in rows:
        for name, part in row.items():
            parts.setdefault(name, []).append(part)
    totals = {name: [math.fsum(column) for column in zip(*pairs, strict=True)] for name, pairs in parts.items()}
    return {name: total / weight for name, (total, weight) in totals.items() if weight}


def interval(parts: Sequence[Part]) -> dict[str, float | None]:
    """The weighted mean with its 95% confidence interval (Student's t), which takes at least two rows."""
    parts = [(total, weight) for total, weight in parts if weight]
    if not parts:
        return {"value": None, "low": None, "high": None}
    count, all_weight = len(parts), math.fsum(weight for _, weight in parts)
    mean = math.fsum(total for total, _ in parts) / all_weight
    if count == 1:
        return {"value": mean, "low": None, "high": None}
    spread = math.fsum((total - mean * weight) ** 2 for total, weight in parts) * count / (count - 1)
    reach = _t_975(count - 1) * math.sqrt(spread) / all_weight
    return {"value": mean, "low": mean - reach, "high": mean + reach}


def _t_975(freedom: int) -> float:
    """From five degrees of freedom on, the Cornish-Fisher series is within 0.1%."""
    return _T_975.get(freedom, 1.95996 + 2.37227 / freedom + 2.8225 / freedom**2 + 2.5558 / freedom**3)

"""Held-out figures, kept as sums for each row so that no mean is ever a mean of batch means."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

RowFigures = dict[str, tuple[float, float]]  # a figure's name, its sum over the row, and the row's weight in the mean


def of_rows(terms: Mapping[str, Any]) -> list[RowFigures]:
    """From tensors with one value for each row. Every row weighs the same."""
    rows = zip(*(values.tolist() for values in terms.values()), strict=True)
    return [{name: (value, 1) for name, value in zip(terms, row, strict=True)} for row in rows]


def means(rows: Iterable[RowFigures]) -> dict[str, float]:
    parts: dict[str, list[tuple[float, float]]] = {}
    for row in rows:
        for name, part in row.items():
            parts.setdefault(name, []).append(part)
    totals = {name: [math.fsum(column) for column in zip(*pairs, strict=True)] for name, pairs in parts.items()}
    return {name: total / weight for name, (total, weight) in totals.items() if weight}

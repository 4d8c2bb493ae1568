"""Which rows are held out, and how often each of the others is trained on."""

import numpy as np
from numpy.typing import NDArray

from raytune_ft.core.errors import InputError
from raytune_ft.data.intake import Intake

Indices = NDArray[np.int64]


def generator(seed: int, purpose: str) -> np.random.Generator:
    return np.random.default_rng([seed % 2**64, *purpose.encode()])


def hold_out(intake: Intake, fraction: float, seed: int) -> NDArray[np.bool_]:
    """Marks the rows for validation. Copies of a row all land on one side, and neither side is empty."""
    if not 0 < fraction < 1:
        raise InputError(f"validation should be a fraction between 0 and 1, not {fraction}")
    _, group_of, sizes = np.unique(np.asarray(intake.identities), return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise InputError(f"{intake.sources[0][0].path} has only one distinct row, so none can go to validation")
    order = generator(seed, "validation").permutation(len(sizes))
    groups = int(np.searchsorted(np.cumsum(sizes[order]), round(fraction * len(intake)))) + 1
    return np.isin(group_of, order[: min(groups, len(sizes) - 1)])


def repeated(intake: Intake, held: NDArray[np.bool_], seed: int) -> Indices:
    """A repeat of 2.5 gives every row of its source twice, and a seeded half of them a third time."""
    random = generator(seed, "repeat")
    parts = []
    for source, span in intake.sources:
        rows = span.start + np.flatnonzero(~held[span.start : span.stop])
        if len(rows):
            whole, extra = divmod(max(1, round(source.repeat * len(rows))), len(rows))
            parts += [np.tile(rows, whole), np.sort(random.choice(rows, extra, replace=False))]
    return np.concatenate(parts)

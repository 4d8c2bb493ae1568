"""How often each training row comes in an epoch."""

import numpy as np
from numpy.typing import NDArray

from raytune_ft.data.intake import Intake

Indices = NDArray[np.int64]


def generator(seed: int, purpose: str) -> np.random.Generator:
    return np.random.default_rng([seed % 2**64, *purpose.encode()])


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

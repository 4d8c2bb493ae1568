"""The train/validation split, and repeats. A held-out prompt is one that no stage so far trains on."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from raytune_ft.core.digests import digest_of
from raytune_ft.core.errors import InputError
from raytune_ft.data.intake import Intake
from raytune_ft.stage.trained_prompts import Hashes

Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]

IN_VALIDATION = "prompt is also in validation"
TRAINED_BEFORE = "prompt was trained on by an earlier stage"
_LARGEST_GROUP = 0.2  # of the rows; a greeting that opens more of them says too little to split by


@dataclass(frozen=True)
class Split:
    """`format 1` is for a half-done stage of that format. `none` scores every row that it is given."""

    rule: Literal["prompt", "format 1", "none"] = "prompt"
    trained_before: Hashes = field(default_factory=lambda: np.empty(0, np.uint64))

    def fingerprint(self) -> str:
        return digest_of([self.rule, self.trained_before.tobytes().hex()])

    def by_fraction(self, intake: Intake, fraction: float, seed: int) -> Mask:
        """The rows to hold out. Neither side is empty."""
        if not 0 < fraction < 1:
            raise InputError(f"validation should be a fraction between 0 and 1, not {fraction}")
        hashes = _table(intake)
        level = _level(hashes)
        keys = hashes[:, level]
        if keys.min() == keys.max():
            raise InputError(f"{intake.sources[0][0].path} has only one distinct row, so none can go to validation")
        if self.rule == "format 1":
            return _drawn_by_seed(hashes[:, -1], fraction, seed)
        unseen = ~self._seen(hashes, level)
        if not unseen.any():
            raise _nothing_unseen(intake, f"give that stage `validation: {fraction:g}` too")
        held = unseen & (keys / 2.0**64 < fraction) & (keys < keys.max())
        return held if held.any() else unseen & (keys == keys[unseen].min())

    def overlap(self, train: Intake, validation: Intake) -> tuple[Mask, Mask]:
        """The training rows and the validation rows to leave out."""
        ours, theirs = _table(train), _table(validation)
        if self.rule != "prompt":
            return np.zeros(len(ours), bool), np.zeros(len(theirs), bool)
        level = max(1, _level(np.concatenate([ours, theirs])))  # two conversations may well open alike
        if (seen := self._seen(theirs, level)).all():
            raise _nothing_unseen(validation, "give that stage this `validation:` too")
        return np.logical_or.reduce(np.isin(ours, theirs[~seen, level]), axis=1), seen

    def count_seen(self, intake: Intake) -> int:
        return int(self._seen(hashes := _table(intake), _level(hashes)).sum())

    def _seen(self, hashes: Hashes, level: int) -> Mask:
        return np.isin(hashes[:, max(1, level)], self.trained_before)


def generator(seed: int, purpose: str) -> np.random.Generator:
    return np.random.default_rng([seed % 2**64, *purpose.encode()])


def repeated(intake: Intake, held: Mask, seed: int) -> Indices:
    """A repeat of 2.5 gives every row of its source twice, and a seeded half of them a third time."""
    random = generator(seed, "repeat")
    parts = []
    for source, span in intake.sources:
        rows = span.start + np.flatnonzero(~held[span.start : span.stop])
        if len(rows):
            times, extra = divmod(max(1, round(source.repeat * len(rows))), len(rows))
            parts += [np.tile(rows, times), np.sort(random.choice(rows, extra, replace=False))]
    return np.concatenate(parts)


def trained_hashes(intake: Intake, rows: Indices) -> Hashes:
    """What later stages need in order to know these rows again."""
    hashes = _table(intake)
    return np.unique(hashes[rows, : max(3, _level(hashes) + 1)])


def _table(intake: Intake) -> Hashes:
    """For each row, the hashes of its prompt from coarse to fine, and last that of the whole row."""
    return np.column_stack([np.asarray(intake.prompts).reshape(len(intake), -1), np.asarray(intake.identities)])


def _level(hashes: Hashes) -> int:
    """The coarsest hash that tells the rows apart. Only rows that all have one prompt go by their answers."""
    for level in range(3):
        _, sizes = np.unique(hashes[:, level], return_counts=True)
        if len(sizes) > 1 and (level == 2 or sizes.max() <= max(8, _LARGEST_GROUP * len(hashes))):
            return level
    return 3


def _nothing_unseen(intake: Intake, remedy: str) -> InputError:
    return InputError(
        f"no row of {intake.sources[0][0].path} can be held out: an earlier stage of this model trains on all their "
        f"prompts. Either {remedy}, or validate on a file of other prompts"
    )


def _drawn_by_seed(identities: Hashes, fraction: float, seed: int) -> Mask:
    _, group_of, sizes = np.unique(identities, return_inverse=True, return_counts=True)
    order = generator(seed, "validation").permutation(len(sizes))
    groups = int(np.searchsorted(np.cumsum(sizes[order]), round(fraction * len(identities)))) + 1
    return np.isin(group_of, order[: min(groups, len(sizes) - 1)])

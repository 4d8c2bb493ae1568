"""The file in a model's folder that holds the hashes of every prompt that it or an ancestor was trained on."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from raytune_ft.stage.origin import TRAINED_PROMPTS

Hashes = NDArray[np.uint64]


def read_trained_prompts(model: Path | None) -> Hashes:
    """None are known of a model that was trained elsewhere."""
    if model and (model / TRAINED_PROMPTS).is_file():
        return np.load(model / TRAINED_PROMPTS)
    return np.empty(0, np.uint64)


def add_trained_prompts(model: Path, hashes: Hashes | bytes) -> None:
    np.save(model / TRAINED_PROMPTS, joined(read_trained_prompts(model), hashes))


def joined(*parts: Hashes | bytes) -> Hashes:
    return np.unique(np.concatenate([np.frombuffer(part, np.uint64) for part in parts]))

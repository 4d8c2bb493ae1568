"""World seeds. Their remainder modulo 3 keeps training, held-out and fresh worlds apart."""

from random import Random


def training_seeds(count: int, seed: int) -> list[int]:
    return [3 * number for number in Random(seed).sample(range(2**29), count)]


def held_out_seeds(count: int) -> list[int]:
    """The same for every job and every model."""
    return [3 * number + 1 for number in range(count)]


def fresh_seeds(count: int) -> list[int]:
    """For confirming a choice that was made by held-out scores."""
    return [3 * number + 2 for number in range(count)]

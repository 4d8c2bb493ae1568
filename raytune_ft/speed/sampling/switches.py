"""Context managers that restore model state after generation."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

_ABSENT = object()


@contextmanager
def replaced(changes: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """Sets each (object, name, value) on the instance itself, for the length of the block."""
    before = []
    try:
        for owner, name, value in changes:
            before.append((owner, name, vars(owner).get(name, _ABSENT)))
            vars(owner)[name] = value
        yield
    finally:
        for owner, name, value in reversed(before):
            if value is _ABSENT:
                del vars(owner)[name]
            else:
                vars(owner)[name] = value


@contextmanager
def evaluating(modules: Iterable[Any]) -> Iterator[None]:
    """No gradients and no dropout. Unlike `checks.undisturbed`, it lets the random state move on."""
    training = (module for module in modules if module.training)
    # Tensors made in inference mode could not be updated by a later call outside it.
    with torch.inference_mode(False), torch.no_grad(), replaced((module, "training", False) for module in training):
        yield

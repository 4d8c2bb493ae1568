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
def evaluating(model: Any) -> Iterator[None]:
    """No gradients and no dropout. Unlike `checks.undisturbed`, it lets the random state move on."""
    # On some CPUs, a 4-bit layer in eval mode repacks its weights for good, and can't be trained through afterwards.
    modules = (module for module in model.modules() if "compute_dtype" not in vars(module))
    # Tensors made in inference mode could not be updated by a later call outside it.
    with torch.inference_mode(False), torch.no_grad(), replaced((module, "training", False) for module in modules):
        yield


def rng_state(device: torch.device) -> torch.Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def set_rng_state(device: torch.device, state: torch.Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def seeded(device: torch.device, seed: int | None) -> Iterator[None]:
    """With a seed, the block draws from it and leaves the device's own random stream where it was."""
    if seed is None:
        yield
        return
    before = rng_state(device)
    set_rng_state(device, torch.Generator(device).manual_seed(seed).get_state())
    try:
        yield
    finally:
        set_rng_state(device, before)

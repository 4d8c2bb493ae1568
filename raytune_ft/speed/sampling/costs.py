"""What things cost on each kind of device. These metrics steer speed and memory, never the result."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Costs:
    pass_overhead: int
    """What a forward pass costs however small it is (reading the weights, launching kernels), in tokens."""
    pass_tokens: int
    """The most tokens in one forward pass."""
    read: int
    """Reading a key and its value where they lie, in query-key products."""
    gather: int
    """Copying them into a block first, and then reading them."""
    attention_call: int
    """One more attention call in each layer, in query-key products."""
    scratch_floats: int
    """The room for one round's logits, and again for the noise that is drawn ahead."""


_CPU = Costs(pass_overhead=24, pass_tokens=512, read=3, gather=10, attention_call=4_000, scratch_floats=2**26)
_GPU = Costs(pass_overhead=256, pass_tokens=2048, read=32, gather=96, attention_call=2**20, scratch_floats=2**27)


def costs_of(device: torch.device) -> Costs:
    return _CPU if device.type == "cpu" else _GPU

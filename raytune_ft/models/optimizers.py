"""AdamW for bf16 weights. They have 8 significant bits, so rounding to the nearest would lose most small updates."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from bitsandbytes.optim import AdamW
from torch import Tensor

# The values of `optim` that are AdamW, by the bits of their state.
ADAMW_BITS = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused", "paged_adamw_32bit"), 32),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"), 8),
}
_DROPPED_BITS = 1 << 16  # a bf16 number is the upper half of an fp32 one


def round_stochastically_(exact: Tensor, generator: torch.Generator) -> Tensor:
    """Moves each fp32 value to one of its two bf16 neighbours, with the odds that leave its expectation unchanged."""
    exact.nan_to_num_(math.nan, math.inf, -math.inf)  # to the usual NaN, which no noise can carry over into a zero
    noise = torch.randint(_DROPPED_BITS, exact.shape, generator=generator, dtype=torch.int32, device=exact.device)
    exact.view(torch.int32).add_(noise).bitwise_and_(-_DROPPED_BITS)
    return exact


class StochasticAdamW(AdamW):
    """Updates an fp32 copy of one tensor at a time, and rounds it back. Its state is 8-bit or fp32, never bf16.

    The noise follows from the seed, the step and the tensor, so it is the same on every rank and after a resume.
    """

    def __init__(self, params: Any, *, seed: int, embeddings: Iterable[Tensor] = (), **options: Any) -> None:
        super().__init__(params, **options)
        self._seed = seed
        self._embeddings = {id(weights) for weights in embeddings}

    def get_config(self, gindex: int, pindex: int, group: dict[str, Any]) -> dict[str, Any]:
        """Embeddings have sparse gradients, which 8-bit state serves badly."""
        bits = 32 if id(group["params"][pindex]) in self._embeddings else self.args.optim_bits
        return super().get_config(gindex, pindex, group) | {"optim_bits": bits}

    @torch.no_grad()
    def update_step(self, group: dict[str, Any], weights: Tensor, gindex: int, pindex: int) -> None:
        if weights.dtype != torch.bfloat16 or weights.grad is None:
            super().update_step(group, weights, gindex, pindex)
            return
        # A copy, since changing the type of the weights themselves would detach them from DDP's hooks.
        exact = weights.detach().float()
        exact.grad = weights.grad.float()
        self.state[exact] = state = self.state[weights]
        try:
            super().update_step(group, exact, gindex, pindex)
        finally:
            del self.state[exact]
        exact.grad = None
        seed = hash((self._seed, state["step"], gindex, pindex))  # of integers, so the same in every process
        weights.copy_(round_stochastically_(exact, torch.Generator(exact.device).manual_seed(seed)))


def round_bf16_stochastically(trainer: Any) -> None:
    """Has a Trainer use StochasticAdamW where it would otherwise update bf16 weights with AdamW."""
    args, model = trainer.args, trainer.model
    keeps_fp32_copies = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
    trains_bf16 = any(weights.requires_grad and weights.dtype == torch.bfloat16 for weights in model.parameters())
    if keeps_fp32_copies or not trains_bf16 or args.optim.value not in ADAMW_BITS:
        return
    options = {
        "seed": args.seed,
        "embeddings": [module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)],
        "lr": args.learning_rate,
        "betas": (args.adam_beta1, args.adam_beta2),
        "eps": args.adam_epsilon,
        "optim_bits": ADAMW_BITS[args.optim.value],
        "is_paged": args.optim.value.startswith("paged"),
    }
    trainer.optimizer_cls_and_kwargs = StochasticAdamW, options

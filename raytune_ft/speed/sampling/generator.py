"""Completions for lists of token ids, by the fast path where it is exact and by `generate` elsewhere."""

from collections.abc import Sequence
from typing import Any

from raytune_ft.speed.sampling.options import Options
from raytune_ft.speed.sampling.plain import generate_plainly
from raytune_ft.speed.sampling.switches import evaluating, seeded


class Generator:
    def __init__(self, model: Any, eos_token_ids: Sequence[int], pad_token_id: int, fast: bool = True) -> None:
        self.model, self.eos_token_ids, self.pad_token_id = model, list(eos_token_ids), pad_token_id
        self.enabled = False
        self.reason: str | None = "the fast path is turned off"

    def weights_changed(self) -> None:
        """Drops all that was computed from the weights."""

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        min_p: float | None = None,
        seed: int | None = None,
    ) -> list[list[int]]:
        options = Options(max_new_tokens, temperature, top_p, top_k, min_p)
        completions = []
        with evaluating(self.model), seeded(self.model.device, seed):
            for start in range(0, len(prompts), 32):
                batch = prompts[start : start + 32]
                completions += generate_plainly(self.model, batch, options, self.eos_token_ids, self.pad_token_id)
        return completions

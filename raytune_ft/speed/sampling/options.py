"""Sampling parameters."""

from dataclasses import dataclass

from raytune_ft.core.errors import InputError


@dataclass(frozen=True)
class Options:
    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float | None = None

    def __post_init__(self) -> None:
        for name, valid, rule in [
            ("max_new_tokens", self.max_new_tokens >= 1, "1 or more"),
            ("temperature", 0 <= self.temperature < float("inf"), "0 (greedy) or more"),
            ("top_p", 0 <= self.top_p <= 1, "between 0 and 1"),
            ("top_k", self.top_k >= 0, "0 (off) or more"),
            ("min_p", self.min_p is None or 0 <= self.min_p <= 1, "between 0 and 1"),
        ]:
            if not valid:
                raise InputError(f"{name} must be {rule}, not {getattr(self, name)}")

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-6  # dividing by less could overflow the logits

"""1 for an answer whose length is in a range, falling in a straight line to 0 on either side."""

from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from raytune_ft.rewards.base import Group, Reward


class Length(Reward):
    min: NonNegativeInt = 1
    max: PositiveInt = 256
    zero_at: PositiveInt | None = None  # twice `max` if left out
    unit: Literal["tokens", "characters"] = "tokens"

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if not self.min <= self.max < (self.zero_at or 2 * self.max):
            raise ValueError("should have min ≤ max < zero_at")
        return self

    def score(self, group: Group) -> list[float]:
        lengths = group.token_counts() if self.unit == "tokens" else map(len, group.completions)
        # A blank answer still has its end-of-text token.
        return [self._judge(n if text.strip() else 0) for text, n in zip(group.completions, lengths, strict=True)]

    def _judge(self, length: int) -> float:
        if length < self.min:
            return length / self.min
        zero_at = self.zero_at or 2 * self.max
        return max(0.0, min(1.0, (zero_at - length) / (zero_at - self.max)))

"""A request: one prompt, and its answer so far."""

from collections.abc import Collection
from dataclasses import dataclass, field

from raytune_ft.core.errors import InputError, RunError
from raytune_ft.speed.sampling.choice import NOT_A_NUMBER, Draw, SharedNoise
from raytune_ft.speed.sampling.options import Options


@dataclass(eq=False)
class Request:
    prompt: list[int]
    options: Options
    stop_ids: Collection[int]
    seed: int
    """With shared noise, the request's row in it."""
    noise: SharedNoise | None = None
    ids: list[int] = field(default_factory=list)
    """The answer so far, with its stop token."""
    done: bool = False
    cut_off: bool = False
    """It reached `max_new_tokens` without a stop token."""

    def __post_init__(self) -> None:
        check_prompt(self.prompt)

    @property
    def longest(self) -> int:
        """The most tokens that the prompt and the answer can come to."""
        return len(self.prompt) + self.options.max_new_tokens

    def draw(self, source: int, ahead: int = 0) -> Draw:
        """The choice of the next token, or of one further `ahead`, from the logits at `source`."""
        return Draw(self.options, self.noise, self.seed, len(self.ids) + ahead, source)

    def add(self, token: int) -> None:
        if token == NOT_A_NUMBER:
            raise not_a_number()
        self.ids.append(token)
        self.cut_off = token not in self.stop_ids and len(self.ids) == self.options.max_new_tokens
        self.done = self.cut_off or token in self.stop_ids


def check_prompt(prompt: Collection[int]) -> None:
    if not len(prompt):
        raise InputError("a prompt has no tokens, so there is nothing to continue")


def not_a_number() -> RunError:
    return RunError(
        "the model's logits are NaN, so it can't generate. "
        "If it was being trained, lower the learning rate; if it runs in fp16, try bf16 or fp32."
    )

"""KL divergence, top-1 agreement and the share of a training effect, between models' next-token predictions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch

_NEAR_TIE = 0.1  # in log-probability: the choice between two tokens this close is down to rounding
_LEAST_BEYOND_DOUBT = 0.5
_LEAST_MOVE = 1e-10  # below this, fp32 arithmetic alone moves the predictions as much


@dataclass(frozen=True)
class Answered:
    prompt: list[int]
    answer: list[int]


@dataclass(frozen=True)
class Agreement:
    kl: float  # nats a token, from the reference to the other
    top1: float  # how often the other's likeliest token is the reference's, or nearly tied with it


@dataclass(frozen=True)
class Effect:
    """What is left in another model of the way in which training moved the predictions."""

    share: float  # of that move, which the other model makes too: 0 for the base, 1 for the trained model
    doubt: float  # three standard errors of the share
    stray: float  # the other's squared distance from the trained model, over that of the base

    def is_below(self, least: float) -> bool:
        return self.share + self.doubt < least

    @property
    def is_doubtful(self) -> bool:
        return self.share - self.doubt < _LEAST_BEYOND_DOUBT or self.stray > 1


@dataclass(frozen=True)
class TopK:
    """A server gives only its likeliest tokens, so all others count as one. That can only understate a KL."""

    tokens: torch.Tensor
    logprobs: torch.Tensor

    @classmethod
    def of(cls, predictions: list[dict[int, float]]) -> Self:
        """From each position's tokens and log-probabilities, best first."""
        logprobs = torch.tensor([list(each.values()) for each in predictions])
        return cls(torch.tensor([list(each) for each in predictions]), _with_the_rest(logprobs))

    def narrowed(self, logprobs: torch.Tensor) -> torch.Tensor:
        """Another model's log-probabilities, over the same tokens and the rest."""
        return _with_the_rest(logprobs.gather(1, self.tokens))

    def agreement(self, reference: torch.Tensor) -> Agreement:
        return Agreement(_kl(self.narrowed(reference), self.logprobs), _top1(reference, self.tokens[:, 0]))


@torch.no_grad()
def answer_logprobs(model: Any, rows: list[Answered], on_row: Callable[[], None] = lambda: None) -> torch.Tensor:
    """[all the answers' tokens, vocabulary]. One row at a time, so that neither padding nor a fast path has a part."""
    found = []
    for row in rows:
        on_row()
        ids = torch.tensor([row.prompt + row.answer[:-1]], device=model.device)
        logits = model(input_ids=ids, use_cache=False, logits_to_keep=len(row.answer)).logits[0, -len(row.answer) :]
        found.append(logits.float().log_softmax(-1).cpu())
    return torch.cat(found)


def agreement(reference: torch.Tensor, other: torch.Tensor) -> Agreement:
    """Both are log-probabilities, [positions, tokens]."""
    return Agreement(_kl(reference, other), _top1(reference, other.argmax(-1)))


def effect_in(other: torch.Tensor, trained: torch.Tensor, base: torch.Tensor) -> Effect | None:
    """None where training moved nothing. Distances are Hellinger's, in which unlikely tokens count for little."""
    sums = []
    for rows in zip(other, trained, base, strict=True):
        found, learned, before = ((row.double() / 2).exp() for row in rows)
        found, learned = found - before, learned - before
        sums.append([found @ learned, learned @ learned, (found - learned).square().sum()])
    along, moved, strayed = torch.tensor(sums).T
    if not moved.mean() > _LEAST_MOVE or not along.isfinite().all():
        return None
    share = along.sum() / moved.sum()
    doubt = 3 * (along - share * moved).norm() / moved.sum()
    return Effect(share.item(), doubt.item(), (strayed.sum() / moved.sum()).item())


def _with_the_rest(logprobs: torch.Tensor) -> torch.Tensor:
    probabilities = logprobs.double().exp()
    rest = (1 - probabilities.sum(-1, keepdim=True)).clamp(min=0)
    # The server's sums are good to about this much, and it rounds the least likely tokens to nothing.
    return (torch.cat([probabilities, rest], -1) + 1e-7).log().log_softmax(-1)


def _kl(reference: torch.Tensor, other: torch.Tensor) -> float:
    terms = torch.where(reference.isneginf(), 0, reference.exp() * (reference - other))
    return terms.sum(-1).mean().clamp(min=0).item()


def _top1(reference: torch.Tensor, chosen: torch.Tensor) -> float:
    behind = reference.amax(-1) - reference.gather(1, chosen[:, None])[:, 0]
    return (behind <= _NEAR_TIE).float().mean().item()

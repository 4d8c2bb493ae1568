"""Plays many episodes in step with each other, so that a model answers all their turns in one batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from raytune_ft.envs.episodes import State
from raytune_ft.envs.interface import Turn
from raytune_ft.envs.service import Advance, Reached
from raytune_ft.envs.settings import EnvSpec


class Limits(Protocol):
    """When to give up on an episode."""

    @property
    def max_steps(self) -> int | None: ...

    @property
    def max_invalid(self) -> int | None: ...

    @property
    def patience(self) -> int | None: ...


@dataclass
class Played:
    start: State
    answers: list[str] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)  # the one that each answer replies to, and then the last
    suggestion: str | None = None  # the scripted driver's answer to the newest turn
    cut_short: str | None = None
    valid: int = 0
    _invalid_in_a_row: int = 0
    _stalled_for: int = 0

    @property
    def score(self) -> float:
        score = self.turns[-1].score
        assert score is not None
        return score

    @property
    def arrived(self) -> bool:
        return bool(self.turns[-1].arrived)

    def state_at(self, step: int) -> State:
        return self.start | {"answers": self.start["answers"] + self.answers[:step]}

    def note(self, reached: Reached, limits: Limits) -> None:
        turn, self.suggestion = reached.turn, reached.suggestion
        self.turns.append(turn)
        if self.answers and not self.cut_short:
            self.valid += bool(turn.valid)
            self._invalid_in_a_row = 0 if turn.valid else self._invalid_in_a_row + 1
            self._stalled_for = 0 if turn.progressed else self._stalled_for + 1
        if turn.done:
            return
        if self._invalid_in_a_row == limits.max_invalid:
            self.cut_short = "invalid"
        elif self._stalled_for == limits.patience:
            self.cut_short = "stalled"
        elif len(self.answers) == limits.max_steps:
            self.cut_short = "max_steps"


def play(
    ask: Callable[[list[Played]], list[str]],
    advance: Callable[[list[Advance]], list[Reached]],
    env: EnvSpec,
    starts: Sequence[State],
    limits: Limits,
    driver: str | None = None,
) -> list[Played]:
    """An episode that is cut short still runs to its end and gets its real score, but with no more actions."""
    episodes = [Played(start) for start in starts]
    live = list(enumerate(episodes))
    while live:
        requests = [
            Advance(env, each.state_at(len(each.answers)), each.cut_short is not None, driver, lane)
            for lane, each in live
        ]
        for (_, each), reached in zip(live, advance(requests), strict=True):
            each.note(reached, limits)
        live = [(lane, each) for lane, each in live if not each.turns[-1].done]
        if waiting := [each for _, each in live if not each.cut_short]:
            for each, answer in zip(waiting, ask(waiting), strict=True):
                each.answers.append(answer)
    return episodes

"""The rollout loop. Trajectories advance together, so that a sampler answers all their turns in one batch."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

from raytune_ft.core.errors import RunError
from raytune_ft.core.pools import Pool
from raytune_ft.envs.episodes import State
from raytune_ft.envs.service import Advance, Reached
from raytune_ft.envs.settings import EnvSpec
from raytune_ft.rollouts.trajectory import Completion, Prompt, Step, Trajectory

# Gives each trajectory, by its number, its next prompt or its end. It is also called before the first answer.
Respond = Callable[[Mapping[int, Trajectory]], None]


class Sampler(Protocol):
    """Answers each trajectory's `prompt`, with text alone where it has no tokens. It holds its own settings."""

    def __call__(self, waiting: Sequence[Trajectory], /) -> Sequence[Completion | str]: ...


class Limits(Protocol):
    """When to cut an episode short."""

    @property
    def max_steps(self) -> int | None: ...

    @property
    def max_invalid(self) -> int | None: ...

    @property
    def patience(self) -> int | None: ...


def rollout(sampler: Sampler, trajectories: list[Trajectory], respond: Respond) -> list[Trajectory]:
    live = dict(enumerate(trajectories))
    while live:
        respond(live)
        live = {number: each for number, each in live.items() if not each.done}
        if waiting := [each for each in live.values() if not each.outcome.cut_short]:
            answers = sampler(waiting)
            if len(answers) != len(waiting):
                raise RunError(f"the policy gave {len(answers)} answers to {len(waiting)} prompts")
            for each, answer in zip(waiting, answers, strict=True):
                completion = Completion(answer) if isinstance(answer, str) else answer
                each.steps.append(Step(each.prompt, completion, each.situation))
    return trajectories


def answer(sampler: Sampler, prompts: Iterable[Prompt]) -> list[Trajectory]:
    """Rollouts of one turn."""

    def end_once_answered(live: Mapping[int, Trajectory]) -> None:
        for each in live.values():
            each.done = bool(each.steps)

    return rollout(sampler, [Trajectory(prompt) for prompt in prompts], end_once_answered)


def play(
    sampler: Sampler, simulators: Pool, env: EnvSpec, starts: Iterable[State], limits: Limits, driver: str | None = None
) -> list[Trajectory]:
    """Rollouts of whole episodes. One that is cut short runs to its end with no more actions, for its real score.

    `driver` names the scripted policy that gives each turn's `suggestion`.
    """
    invalid: Counter[int] = Counter()  # answers in a row
    stalled: Counter[int] = Counter()

    def advance(live: Mapping[int, Trajectory]) -> None:
        requests = [
            Advance(env, each.state_at(len(each.steps)), each.outcome.cut_short is not None, driver, number)
            for number, each in live.items()
        ]
        for (number, each), reached in zip(live.items(), simulators.submit("advance", requests).result(), strict=True):
            observe(number, each, reached)

    def observe(number: int, episode: Trajectory, reached: Reached) -> None:
        turn, outcome = reached.turn, episode.outcome
        episode.prompt, episode.situation, episode.done = turn.prompt, turn.situation, turn.done
        episode.suggestion = reached.suggestion or ""
        if episode.steps and not outcome.cut_short:
            outcome.valid += bool(turn.valid)
            invalid[number] = 0 if turn.valid else invalid[number] + 1
            stalled[number] = 0 if turn.progressed else stalled[number] + 1
        if turn.done:
            assert turn.score is not None
            outcome.score, outcome.arrived = turn.score, bool(turn.arrived)
        elif invalid[number] == limits.max_invalid:
            outcome.cut_short = "invalid"
        elif stalled[number] == limits.patience:
            outcome.cut_short = "stalled"
        elif len(episode.steps) == limits.max_steps:
            outcome.cut_short = "max_steps"

    return rollout(sampler, [Trajectory(start=start) for start in starts], advance)


def scripted(suffix: str = "") -> Sampler:
    """Answers with the scripted policy's suggestion, if there is one, and then `suffix`."""
    return lambda waiting: [each.suggestion + suffix for each in waiting]

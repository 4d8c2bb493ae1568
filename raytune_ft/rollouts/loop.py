"""The rollout loop. A sampler answers all the trajectories that are ready in one batch."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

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


@runtime_checkable
class StepwiseSampler(Protocol):
    """Takes a new request between any two passes of the model. A request has `done`."""

    def submit(self, prompt: Any, seed: int | None = None, *, max_new_tokens: int) -> Any: ...

    def step(self) -> Any: ...

    def completion(self, request: Any, /) -> Completion: ...


Answering = Callable[[Sequence[Trajectory]], Sequence[Completion | str | None]]  # None: it is still being written


class Limits(Protocol):
    """When to cut an episode short."""

    @property
    def max_steps(self) -> int | None: ...

    @property
    def max_invalid(self) -> int | None: ...

    @property
    def patience(self) -> int | None: ...


def rollout(sampler: Answering, trajectories: list[Trajectory], respond: Respond) -> list[Trajectory]:
    live = dict(enumerate(trajectories))
    while live:
        respond(live)
        live = {number: each for number, each in live.items() if not each.done}
        if waiting := [each for each in live.values() if not (each.outcome.cut_short or each.busy)]:
            answers = sampler(waiting)
            if len(answers) != len(waiting):
                raise RunError(f"the policy gave {len(answers)} answers to {len(waiting)} prompts")
            for each, answer in zip(waiting, answers, strict=True):
                if answer is not None:
                    completion = Completion(answer) if isinstance(answer, str) else answer
                    each.steps.append(Step(each.prompt, completion, each.situation))
    return trajectories


def pass_by_pass(sampler: StepwiseSampler) -> Answering:
    """Continuous batching: each call runs the model once, so that trajectories leave and join at their own pace."""
    requests: dict[int, Any] = {}

    def advance(waiting: Sequence[Trajectory]) -> list[Completion | None]:
        for each in waiting:
            if id(each) not in requests:
                assert each.room is not None
                requests[id(each)] = sampler.submit(each.prompt, each.seed, max_new_tokens=each.room)
        sampler.step()
        return [sampler.completion(requests.pop(id(each))) if requests[id(each)].done else None for each in waiting]

    return advance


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

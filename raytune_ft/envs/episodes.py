"""One episode of any environment, with what a user's code returns checked and its failures named."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from numbers import Real
from random import Random
from typing import Any, Self, TypeVar

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from raytune_ft.core import plugins
from raytune_ft.core.errors import InputError, RunError, did_you_mean
from raytune_ft.envs.interface import Turn
from raytune_ft.envs.settings import BUILT_IN, EnvSpec

MAX_EPISODE_STEPS = 10_000
Item = TypeVar("Item")
Result = TypeVar("Result")


class State(TypedDict):
    task: str
    seed: int
    answers: list[str]


@dataclass(frozen=True)
class Description:
    tasks: list[str]
    drivers: list[str]
    expert: str | None
    lazy_answers: dict[str, str]

    def choose_driver(self, name: str | None) -> str | None:
        if name is not None and name not in self.drivers:
            raise InputError(f"the environment has no driver '{name}'; {did_you_mean(name, self.drivers)}")
        return name or next(iter(self.drivers), None)


def describe(spec: EnvSpec) -> Description:
    """Loads the environment, and raises InputError if it doesn't fit the interface or the options."""
    environment = _make(spec)
    try:
        if missing := [name for name in ("reset", "step") if not callable(getattr(environment, name, None))]:
            raise InputError(f"{spec.use} is not an environment: it has no {' and no '.join(missing)} method")
        known = list(getattr(environment, "tasks", None) or spec.tasks or ["default"])
        for task in spec.tasks or ():
            if task not in known:
                raise InputError(f"{spec.use} has no task '{task}'; {did_you_mean(task, known)}")
        drivers, lazy_answers = getattr(environment, "drivers", ()), getattr(environment, "lazy_answers", {})
        return Description(spec.tasks or known, list(drivers), _expert(environment), dict(lazy_answers))
    finally:
        getattr(environment, "close", lambda: None)()


class Episode:
    def __init__(self, spec: EnvSpec, task: str, seed: int) -> None:
        self._name, self._environment = spec.use, _make(spec)
        self.task, self.seed = task, seed
        self.answers: list[str] = []
        self.total_reward = 0.0
        self.turn = self._checked(self._call("reset", task, seed))

    @classmethod
    def at(cls, spec: EnvSpec, state: State) -> Self:
        episode = cls(spec, state["task"], state["seed"])
        episode.play(state["answers"])
        return episode

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def state(self) -> State:
        return {"task": self.task, "seed": self.seed, "answers": list(self.answers)}

    @property
    def score(self) -> float:
        return float(self.total_reward if self.turn.score is None else self.turn.score)

    @property
    def expert(self) -> str | None:
        return _expert(self._environment)

    def step(self, answer: str) -> Turn:
        if self.turn.done:
            raise RunError(
                f"{self._name}: task {self.task}, seed {self.seed} ended after {len(self.answers)} steps, before the "
                "state to be replayed; the same task, seed and answers must give the same episode"
            )
        if len(self.answers) >= MAX_EPISODE_STEPS:
            raise RunError(f"{self._name}: an episode has not ended after {MAX_EPISODE_STEPS} steps; give it a limit")
        self.turn = self._checked(self._call("step", answer))
        self.answers.append(answer)
        self.total_reward += self.turn.reward
        return self.turn

    def play(self, answers: Iterable[str]) -> None:
        for answer in answers:
            self.step(answer)

    def demonstrate(self, driver: str, rng: Random) -> str:
        return self._text("demonstrate", driver, rng)

    def stray(self, rng: Random) -> str | None:
        return self._text("stray", rng) if hasattr(self._environment, "stray") else None

    def close(self) -> None:
        if hasattr(self._environment, "close"):
            self._call("close")

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._environment, method)(*arguments)
        except (InputError, RunError):
            raise
        except Exception as error:
            raise RunError(f"{self._name} failed in {method}: {plugins.describe_failure(error)}") from error

    def _text(self, method: str, *arguments: Any) -> str:
        if not isinstance(answer := self._call(method, *arguments), str):
            raise RunError(f"{self._name}: {method} should return text, not {answer!r:.80}")
        return answer

    def _checked(self, turn: Any) -> Turn:
        if not isinstance(turn, Turn):
            raise RunError(f"{self._name}: reset and step should return a Turn, not {turn!r:.80}")
        if not isinstance(turn.prompt, list) or not all(isinstance(message, dict) for message in turn.prompt):
            raise RunError(f"{self._name}: a Turn's prompt should be a list of messages, not {turn.prompt!r:.80}")
        numbers = {"reward": turn.reward, "score": turn.score or 0.0, "outlook": turn.outlook or 0.0}
        for name, value in numbers.items():
            if not isinstance(value, float | Real) or not math.isfinite(value):
                raise RunError(f"{self._name}: a Turn's {name} should be a finite number, not {value!r:.80}")
        return turn


def map_at_once(work: Callable[[Item], Result], items: Sequence[Item], concurrency: int) -> list[Result]:
    """For work that waits on something else. After a failure, what has not started never does."""
    if concurrency == 1 or len(items) < 2:
        return [work(item) for item in items]
    with ThreadPoolExecutor(concurrency) as threads:
        return list(threads.map(work, items))


def _expert(environment: Any) -> str | None:
    return getattr(environment, "expert", None) or next(iter(getattr(environment, "drivers", ())), None)


def _make(spec: EnvSpec) -> Any:
    if spec.use in BUILT_IN:
        return BUILT_IN[spec.use](**spec.options)
    maker = plugins.load(spec.use)
    try:
        inspect.signature(maker).bind(**spec.options)
    except TypeError as error:
        raise InputError(f"{spec.use} can't be made with the options given: {error}") from error
    try:
        return maker(**spec.options)
    except Exception as error:
        raise InputError(f"{spec.use} could not be made: {plugins.describe_failure(error)}") from error

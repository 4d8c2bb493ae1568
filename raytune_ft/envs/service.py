"""The simulators' pool service. Each item says all that its result depends on."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import zip_longest
from random import Random
from typing import Any, TypeVar

from raytune_ft.core.threads import map_at_once
from raytune_ft.envs.episodes import Description, Episode, State, describe, running
from raytune_ft.envs.interface import Messages, Turn
from raytune_ft.envs.settings import EnvSpec

Item = TypeVar("Item")
_OPEN_EPISODES = 1024
_LONGEST_STRAY = 4


@dataclass(frozen=True)
class Advance:
    """Asks for the turn that follows a state."""

    env: EnvSpec
    state: State
    give_up: bool = False  # play on to the end with empty answers
    driver: str | None = None  # also ask what this driver would answer
    lane: int | None = None  # keeps an episode on one actor, and apart from others of its world


@dataclass(frozen=True)
class Reached:
    turn: Turn  # with its score filled in once it is done
    suggestion: str | None = None


@dataclass(frozen=True)
class Tour:
    """Asks for some of the states of one scripted episode."""

    env: EnvSpec
    task: str
    seed: int
    driver: str | None
    stray: float
    keep: int


@dataclass(frozen=True)
class Visit:
    state: State
    prompt: Messages
    demonstration: str | None


class Simulators:
    def __init__(self) -> None:
        self._open: dict[tuple[str, str, int, int | None], Episode] = {}  # only saves replaying

    def describe(self, items: list[EnvSpec]) -> list[Description]:
        return [describe(spec) for spec in items]

    def advance(self, items: list[Advance]) -> list[Reached]:
        reached = _for_each(self._advance, items)
        while len(self._open) > _OPEN_EPISODES:
            self._open.pop(next(iter(self._open))).close()
        return reached

    def tour(self, items: list[Tour]) -> list[list[Visit]]:
        return _for_each(_tour, items)

    def first_prompts(self, items: list[Advance]) -> list[Messages]:
        """Unlike `advance`, it leaves no episode open."""
        return _for_each(_first_prompt, items)

    def _advance(self, item: Advance) -> Reached:
        task, seed, answers = item.state["task"], item.state["seed"], item.state["answers"]
        key = (item.env.fingerprint(), task, seed, item.lane)
        episode = self._open.pop(key, None)
        if episode and episode.answers != answers[: len(episode.answers)]:
            episode.close()
            episode = None
        episode = episode or Episode(item.env, task, seed)
        episode.play(answers[len(episode.answers) :])
        while item.give_up and not episode.turn.done:
            episode.step("")
        if episode.turn.done:
            episode.close()
            return Reached(replace(episode.turn, score=episode.score))
        rng = Random(f"{task} {seed} {len(answers)}")
        reached = Reached(episode.turn, episode.demonstrate(item.driver, rng) if item.driver else None)
        if self._open.setdefault(key, episode) is not episode:
            episode.close()
        return reached


def dealt_evenly(visits: Iterable[tuple[str, Item]], rng: Random) -> list[Item]:
    """Takes visits with their situations. However many are then taken from the front, each situation has its share."""
    by_situation = defaultdict(list)
    for situation, visit in visits:
        by_situation[situation].append(visit)
    piles = [rng.sample(pile, len(pile)) for pile in by_situation.values()]
    return [visit for layer in zip_longest(*piles) for visit in layer if visit is not None]


def _for_each(work: Callable[[Any], Item], items: list[Advance] | list[Tour]) -> list[Item]:
    if not items:
        return []
    with running(items[0].env.name):  # so that the actor measures its memory once, and not at every step
        return map_at_once(work, items, max(item.env.concurrency for item in items))


def _first_prompt(item: Advance) -> Messages:
    with Episode.at(item.env, item.state) as episode:
        return episode.turn.prompt


def _tour(item: Tour) -> list[Visit]:
    """Careless steps take the episode off course, but a demonstration is always the driver's own answer."""
    rng = Random(f"tour {item.task} {item.seed}")
    visits: list[tuple[str, tuple[int, Messages, str | None]]] = []
    careless: list[str] = []
    with Episode(item.env, item.task, item.seed) as episode:
        while not episode.turn.done:
            demonstration = episode.demonstrate(item.driver, rng) if item.driver else None
            visits.append((episode.turn.situation, (len(episode.answers), episode.turn.prompt, demonstration)))
            may_stray = not careless and (demonstration is None or rng.random() < item.stray)
            if may_stray and (mistake := episode.stray(rng)) is not None:
                careless = [mistake] * rng.randint(1, _LONGEST_STRAY)
            if (answer := careless.pop() if careless else demonstration) is None:
                break  # an environment with no script at all offers its first state only
            episode.step(answer)
    return [
        Visit({"task": item.task, "seed": item.seed, "answers": episode.answers[:steps]}, prompt, demonstration)
        for steps, prompt, demonstration in dealt_evenly(visits, rng)[: item.keep]
    ]

"""Training rows from an environment: demonstrations for SFT, and states for GRPO."""

from collections.abc import Iterable
from itertools import cycle
from random import Random
from typing import Any

from raytune_ft.core.errors import InputError
from raytune_ft.core.pools import Pool
from raytune_ft.envs.episodes import State, state_row
from raytune_ft.envs.seeds import held_out_seeds, training_seeds
from raytune_ft.envs.service import Advance, Tour, Visit
from raytune_ft.envs.settings import EnvData


def demonstrations(pool: Pool, data: EnvData, seed: int, held_out: bool = False) -> list[dict[str, Any]]:
    visits = _visits(pool, data, seed, held_out, usual_stray=0.05)
    if any(visit.demonstration is None for visit in visits):
        raise InputError(f"{data.env.use} gives no demonstrations: it needs `drivers` and a `demonstrate` method")
    return [
        {"prompt": visit.prompt, "completion": [{"role": "assistant", "content": visit.demonstration}]}
        for visit in visits
    ]


def states(pool: Pool, data: EnvData, seed: int, held_out: bool = False) -> list[dict[str, Any]]:
    visits = _visits(pool, data, seed, held_out, usual_stray=0.25)
    return [state_row(data.env, visit.state, visit.prompt) for visit in visits]


def starts(pool: Pool, data: EnvData, seed: int, held_out: bool = False) -> list[dict[str, Any]]:
    """Each episode's first state, which takes no more of an environment than `reset`."""
    [description] = pool.submit("describe", [data.env]).result()
    worlds = held_out_seeds(data.episodes) if held_out else training_seeds(data.episodes, seed)
    asked = [Advance(data.env, state) for state in first_states(description.tasks, worlds)]
    prompts = pool.submit("first_prompts", asked).result()
    return [state_row(data.env, each.state, prompt) for each, prompt in zip(asked, prompts, strict=True)]


def first_states(tasks: Iterable[str], worlds: Iterable[int]) -> list[State]:
    return [{"task": task, "seed": world, "answers": []} for task, world in zip(cycle(tasks), worlds)]


def _visits(pool: Pool, data: EnvData, seed: int, held_out: bool, usual_stray: float) -> list[Visit]:
    [description] = pool.submit("describe", [data.env]).result()
    driver = description.choose_driver(data.driver)
    stray = usual_stray if data.stray is None else data.stray
    worlds = held_out_seeds(data.episodes) if held_out else training_seeds(data.episodes, seed)
    tours = [
        Tour(data.env, task, world, driver, stray, data.per_episode)
        for task, world in zip(cycle(description.tasks), worlds)
    ]
    visits = [visit for tour in pool.submit("tour", tours).result() for visit in tour]
    Random(0 if held_out else seed).shuffle(visits)
    return visits

"""The rover as an environment: text in, text out."""

import math
from random import Random
from typing import Any

from raytune_ft.envs.interface import Messages, Turn
from raytune_ft.envs.rover import drivers, prompt
from raytune_ft.envs.rover.actions import Action, parse_action, write_action
from raytune_ft.envs.rover.options import RoverOptions
from raytune_ft.envs.rover.simulator import ARRIVED, TOP_SPEED, Reading, Simulator, Vehicle
from raytune_ft.envs.rover.world import TASKS, make_world


class Rover:
    tasks = tuple(TASKS)
    drivers = tuple(drivers.DRIVERS)
    expert = "best"

    def __init__(self, **options: Any) -> None:
        self._options = RoverOptions.model_construct(**options)  # EnvSpec has checked them

    def reset(self, task: str, seed: int) -> Turn:
        self._vehicle: Vehicle = Simulator(make_world(task, seed))
        self._closest = self._best_aim = math.inf
        return self._turn(0.0, valid=True)

    def step(self, answer: str) -> Turn:
        """Without a valid action the rover stands still for the step."""
        action = parse_action(answer)
        return self._turn(self._vehicle.move(action or Action()), valid=action is not None)

    def demonstrate(self, driver: str, rng: Random) -> str:
        return write_action(drivers.DRIVERS[driver](self._reading, rng))

    def stray(self, rng: Random) -> str:
        return write_action(drivers.stray(rng))

    def _turn(self, reward: float, valid: bool) -> Turn:
        self._reading = reading = self._vehicle.read()
        return Turn(
            prompt=self._prompt(reading),
            reward=reward,
            done=reading.end is not None,
            valid=valid,
            score=self._vehicle.score() if reading.end else None,
            arrived=reading.end == ARRIVED,
            progressed=self._sets_a_record(reading),
            situation=_situation(reading),
            outlook=_outlook(reading),
        )

    def _prompt(self, reading: Reading) -> Messages:
        options = self._options
        system = prompt.SYSTEM if options.system_prompt is None else options.system_prompt
        template = options.user_prompt or prompt.USER + prompt.SUGGESTION * options.suggest_steering
        user = {"role": "user", "content": template.format(**prompt.prompt_fields(reading))}
        return [{"role": "system", "content": system}, user] if system else [user]

    def _sets_a_record(self, reading: Reading) -> bool:
        """Closer than ever, or better aimed than ever: a slow turn on the spot is progress too."""
        closer = reading.distance < self._closest - 0.1
        better_aimed = abs(reading.heading_error) < self._best_aim - 0.02
        if closer:
            self._closest = reading.distance
        if better_aimed:
            self._best_aim = abs(reading.heading_error)
        return closer or better_aimed


def _situation(reading: Reading) -> str:
    side = "straight" if abs(reading.heading_error) < 0.1 else "left" if reading.heading_error > 0 else "right"
    return f"{side} {'near' if reading.distance < 12 else 'far'} {'slow' if reading.speed < 0.5 else 'fast'}"


def _outlook(reading: Reading) -> float:
    if reading.end == ARRIVED:
        return 0.0
    return -reading.distance / TOP_SPEED - abs(reading.heading_error) / 0.66

"""The rover as an environment: text in, text out."""

import math
from random import Random

from raytune_ft import Replay, Turn
from raytune_ft.recipes.rover import drivers, picture, prompt
from raytune_ft.recipes.rover.actions import WORDS, Action, write_action
from raytune_ft.recipes.rover.options import RoverOptions
from raytune_ft.recipes.rover.remote import RemoteRover
from raytune_ft.recipes.rover.simulator import ARRIVAL_RADIUS, ARRIVED, TOP_SPEED, Reading, Simulator, Vehicle
from raytune_ft.recipes.rover.world import TASKS, make_world

_TURN_RATE = 0.66
_COLLISION_STEPS = 2.0
_BATTERY_STEPS = 38.0  # a burst of thrust on hard costs 1.5 of the 2 steps' way that it gives
_LAZY_ANSWERS = {
    "standing still": write_action(Action()),
    "always braking": write_action(Action(brake=1)),
    "straight on": write_action(Action(1.0)),
    "always left": write_action(Action(1.0, 1.0)),
}


class Rover:
    Options = RoverOptions
    tasks = tuple(TASKS)
    drivers = tuple(drivers.DRIVERS)
    expert = "best"

    def __init__(self, options: RoverOptions) -> None:
        self._options = options
        self.draw = None if options.url else picture.draw  # a server has its own worlds
        self.lazy_answers = {f"always {word}": word for word in WORDS} if options.answers == "words" else _LAZY_ANSWERS

    def reset(self, task: str, seed: int) -> Turn:
        remote = self._options.url is not None
        self._vehicle: Vehicle = RemoteRover(self._options, task, seed) if remote else Simulator(make_world(task, seed))
        self._closest = self._best_aim = math.inf
        return self._turn(0.0, valid=True)

    def step(self, answer: str) -> Turn:
        """Without a valid action the rover stands still for the step."""
        action = self._options.parse(answer)
        return self._turn(self._vehicle.move(action or Action()), valid=action is not None)

    def demonstrate(self, driver: str, rng: Random) -> str:
        return self._options.write(drivers.DRIVERS[driver](self._reading, rng))

    def stray(self, rng: Random) -> str:
        return self._options.write(drivers.stray(rng))

    def snapshot(self) -> picture.Moment | None:
        return picture.Moment.of(self._vehicle) if isinstance(self._vehicle, Simulator) else None

    def caption(self, replay: Replay) -> str | None:
        return None if self._options.url else picture.caption(replay, self._options.parse)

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

    def _prompt(self, reading: Reading) -> list[dict[str, str]]:
        options = self._options
        system, template = prompt.SYSTEM, prompt.USER + prompt.SUGGESTION * options.suggest_steering
        if options.answers == "words":
            system, template = prompt.WORDS_SYSTEM, prompt.WORDS_USER
        system = system if options.system_prompt is None else options.system_prompt
        template = options.user_prompt or template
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
    """Minus the episode's likely cost, in steps: those taken, and those that the rest of the way needs.

    Against it a step at full speed straight at the target gains 0, and one spent standing still loses 1.
    """
    cost = reading.steps + _COLLISION_STEPS * reading.collisions
    way, error = reading.distance - ARRIVAL_RADIUS, abs(reading.heading_error)
    if reading.task.name == "hard":  # scored by the battery that is left; braking rolls on for free
        cost -= _BATTERY_STEPS * reading.battery
        way -= reading.speed * math.cos(error)
    if reading.end == ARRIVED:
        return 1 - cost
    # A turn at full lock loses (error - sin error) / turn rate steps. The linear part makes small errors count too.
    turning = (error - math.sin(error)) / _TURN_RATE + 0.5 * error
    # Close to the target its bearing swings wildly, and says little.
    return -cost - max(way, 0.0) / TOP_SPEED - min(1.0, reading.distance / 15) * turning

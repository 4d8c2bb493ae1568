"""Scripted drivers. Each decides from what the prompt shows, so that a model can imitate it."""

from collections.abc import Callable
from random import Random

from raytune_ft.recipes.rover.actions import Action
from raytune_ft.recipes.rover.prompt import AHEAD, STOPPED, suggested_steering
from raytune_ft.recipes.rover.simulator import TOP_SPEED, Reading
from raytune_ft.recipes.rover.world import clip


def rule(reading: Reading, rng: Random) -> Action:
    """Full thrust, and the steering that the prompt suggests."""
    return Action(1.0, suggested_steering(reading))


def sloppy(reading: Reading, rng: Random) -> Action:
    """Follows the rule in about a third of its steps, so that its likeliest action is to go straight."""
    return rule(reading, rng) if rng.random() < 0.35 else Action(1.0, 0.0)


def timid(reading: Reading, rng: Random) -> Action:
    """As `sloppy`, in a fifth of its steps: far enough from half that a short warm-up can't tip the greedy model."""
    return rule(reading, rng) if rng.random() < 0.2 else Action(1.0, 0.0)


def best(reading: Reading, rng: Random) -> Action:
    return _thrifty(reading) if reading.task.name == "hard" else _quick(reading)


def pulse(reading: Reading, rng: Random) -> Action:
    """The gist of `best` on hard, decided by the prompt's `motion`, `side` and suggested steering alone."""
    ready = reading.speed <= STOPPED and abs(reading.heading_error) <= AHEAD
    return Action(float(ready), suggested_steering(reading), int(not ready))


def stray(rng: Random) -> Action:
    """One of a learner's mistakes: stopping, braking, going straight on, or any thrust with any steering."""
    steering = rng.uniform(-1, 1)
    return rng.choice(
        [Action(), Action(0.0, steering, 1), Action(1.0), Action(1.0, steering), Action(rng.random(), steering)]
    )


def _quick(reading: Reading) -> Action:
    error = reading.heading_error
    # The rover turns as fast when it brakes, and so loses no ground while it faces away.
    if abs(error) > (0.9 if reading.distance < 15 else 1.9):
        return Action(1.0, _steer(error, 1.0), 1)
    thrust = min(1.0, reading.distance / TOP_SPEED)
    return Action(thrust, _steer(error, thrust))


def _thrifty(reading: Reading) -> Action:
    """Braking without thrust drains nothing on sand, and still turns and rolls: thrust comes only in bursts."""
    error = reading.heading_error
    coast = Action(0.0, _steer(error, 0.0), 1)
    on_sand = reading.terrain == 0
    if abs(error) > AHEAD:
        return coast if on_sand else Action(1.0, _steer(error, 1.0), int(abs(error) > 1.9))
    hurried = not on_sand or reading.task.limit - reading.steps < 0.6 * reading.distance
    if reading.speed > (1.5 if hurried else STOPPED):
        return coast
    thrust = clip(reading.distance / (2 * TOP_SPEED), 0.2, 1.0)
    return Action(thrust, _steer(error, thrust))


def _steer(error: float, thrust: float) -> float:
    """The steering that takes the whole error away in one step."""
    return clip(error / (0.6 * (thrust + 0.1)), -1.0, 1.0)


DRIVERS: dict[str, Callable[[Reading, Random], Action]] = {
    "rule": rule,
    "best": best,
    "sloppy": sloppy,
    "pulse": pulse,
    "timid": timid,
}

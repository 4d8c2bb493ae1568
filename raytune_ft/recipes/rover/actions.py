"""The rover's action, and how it is read from and written as a model's answer."""

import json
from typing import NamedTuple

from raytune_ft.recipes.rover.world import clip

RANGES = {"thrust": (0.0, 1.0), "steering": (-1.0, 1.0), "brake": (0.0, 1.0), "vertical_thruster": (-0.2, 0.2)}
_TOLERANCE = 0.5


class Action(NamedTuple):
    thrust: float = 0.0
    steering: float = 0.0
    brake: int = 0
    vertical_thruster: float = 0.0


# With `answers: words`, these are all that the rover can do.
WORDS = {"left": Action(1.0, 0.5), "straight": Action(1.0), "right": Action(1.0, -0.5)}


def parse_word(answer: str) -> Action | None:
    return WORDS.get(answer.strip().removesuffix(".").lower())


def write_word(action: Action) -> str:
    """The one that steers most alike."""
    return min(WORDS, key=lambda word: abs(WORDS[word].steering - action.steering))


def parse_action(answer: str) -> Action | None:
    """The action in the first `<action>` tag, or None if it isn't a valid one."""
    inside, closed, _ = answer.partition("<action>")[2].partition("</action>")
    if not closed:
        return None
    try:
        fields = json.loads(inside, parse_int=float)
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict):
        return None
    values = []
    for name, (low, high) in RANGES.items():
        value = fields.get(name)
        if not isinstance(value, float) or not low - _TOLERANCE <= value <= high + _TOLERANCE:  # NaN fails it too
            return None
        values.append(clip(value, low, high))
    thrust, steering, brake, vertical_thruster = values
    return Action(thrust, steering, round(brake), vertical_thruster)


def write_action(action: Action) -> str:
    """With one decimal: each digit is a token that the model must get right, and wait for."""
    return (
        f'<action>{{"thrust": {tenths(action.thrust):g}, "steering": {tenths(action.steering):.1f}, '
        f'"brake": {action.brake}, "vertical_thruster": {tenths(action.vertical_thruster):g}}}</action>'
    )


def tenths(value: float) -> float:
    return round(value, 1) + 0.0  # the sum turns -0.0 into 0.0

"""What the model reads. Text that rows share comes first, since a shared prefix is computed once."""

import math
from typing import Any

from raytune_ft.recipes.rover.actions import tenths
from raytune_ft.recipes.rover.simulator import Reading
from raytune_ft.recipes.rover.world import TERRAINS, clip

# For prompts in words, which a small model learns to act on far sooner than on numbers.
AHEAD = 0.7  # rad
STOPPED = 0.3  # m/s

SYSTEM = """\
You drive a planetary rover. Get within 2 m of the target before the battery or the steps run out.
Answer with one action and nothing else:
<action>{"thrust": T, "steering": S, "brake": B, "vertical_thruster": 0}</action>
T is from 0 to 1; full thrust moves 5 m a step. S is from -1 (right) to 1 (left). B is 0 or 1.
Steer by 2.5 times the heading error, kept between -1 and 1.
Braking halves the speed and saves battery: brake to coast when the battery is low.
Steer away from an obstacle that is close ahead."""

USER = """\
Task: {task}, {limit} steps
Terrain: {terrain}
Nearest obstacle: {obstacle_distance:.0f} m
Step: {step}
Battery: {battery_percent:.0f}%
Speed: {speed:.1f} m/s
Target distance: {distance:.0f} m
Heading error: {heading_error:.2f} rad"""

# Spelt as in the answer, so that a small model has only to copy what follows the same tokens.
SUGGESTION = '\nSuggested "steering": {steering:.1f}'

# For `answers: words`.
WORDS_SYSTEM = "Drive the rover to its target. Answer left, right or straight."
WORDS_USER = "Target: {distance:.0f} m away, {degrees:.0f} degrees {direction}"


def suggested_steering(reading: Reading) -> float:
    return clip(2.5 * reading.heading_error, -1.0, 1.0)


def prompt_fields(reading: Reading) -> dict[str, Any]:
    """What a user prompt's template can name."""
    steering = suggested_steering(reading)
    return {
        "task": reading.task.name,
        "step": reading.steps,
        "limit": reading.task.limit,
        "distance": reading.distance,
        "heading_error": reading.heading_error,
        "degrees": abs(math.degrees(reading.heading_error)),
        "direction": "left" if reading.heading_error > 0 else "right",
        "side": "ahead" if abs(reading.heading_error) <= AHEAD else "left" if reading.heading_error > 0 else "right",
        "speed": reading.speed,
        "motion": "rolling" if reading.speed > STOPPED else "stopped",
        "battery": reading.battery,
        "battery_percent": 100 * reading.battery,
        "obstacle_distance": reading.obstacle_distance,
        "obstacle_bearing": reading.obstacle_bearing,
        "terrain": TERRAINS[reading.terrain],
        "terrain_type": reading.terrain,
        "steering": tenths(steering),
        "exact_steering": steering,
    }

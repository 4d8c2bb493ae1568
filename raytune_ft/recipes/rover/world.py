"""The tasks, and the world that a task and a seed give. Metres, seconds and radians throughout."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache

Point = tuple[float, float]
EDGE = 500.0
CELL = 20.0
TERRAINS = ("sand", "rock", "crater floor", "crater rim")
_EXTRA_DRAIN = (0.0, 0.003, 0.005, 0.008)
_RING_SLOTS, _RING_RADIUS, _RING_GAP = 22, 18.0, 0.42


@dataclass(frozen=True)
class Task:
    name: str
    limit: int
    battery: float
    drain_factor: float
    distances: tuple[float, float]
    has_ring: bool = False


TASKS = {
    "easy": Task("easy", 200, 1.0, 1.0, (42.0, 102.0)),
    "medium": Task("medium", 300, 1.0, 1.0, (42.0, 102.0), has_ring=True),
    "hard": Task("hard", 100, 0.35, 4.0, (30.0, 68.0)),
}


@dataclass(frozen=True)
class Ground:
    terrain: int = 0
    height: float = 0.0

    @property
    def extra_drain(self) -> float:
        return _EXTRA_DRAIN[self.terrain]


@dataclass(frozen=True)
class World:
    task: Task
    target: Point
    traction: float
    posts: tuple[Point, ...]
    cell: Callable[[int, int], Ground]

    def ground(self, x: float, y: float) -> Ground:
        return self.cell(int((x + EDGE) / CELL), int((y + EDGE) / CELL))

    def slope(self, x: float, y: float) -> Point:
        east = self.ground(x + CELL, y).height - self.ground(x - CELL, y).height
        north = self.ground(x, y + CELL).height - self.ground(x, y - CELL).height
        return clip(east / (2 * CELL), -1, 1), clip(north / (2 * CELL), -1, 1)


@lru_cache(maxsize=1024)
def make_world(task_name: str, seed: int) -> World:
    task = TASKS[task_name]
    rng = random.Random(f"{task_name} {seed}")
    bearing, distance = rng.uniform(-math.pi, math.pi), rng.uniform(*task.distances)
    target = (distance * math.cos(bearing), distance * math.sin(bearing))

    @cache
    def cell(i: int, j: int) -> Ground:
        # Each cell has a generator of its own, so the terrain doesn't depend on the order in which it is visited.
        local = random.Random(f"{task_name} {seed} {i} {j}")
        draw = local.random()
        if draw < 0.90:
            return Ground()
        return Ground(1, local.uniform(0.5, 3)) if draw < 0.98 else Ground(2, local.uniform(-4, -1))

    return World(task, target, rng.uniform(0.9, 1.1), ring_of_posts(target) if task.has_ring else (), cell)


def ring_of_posts(target: Point) -> tuple[Point, ...]:
    bearing = math.atan2(target[1], target[0])
    angles = (math.tau * slot / _RING_SLOTS for slot in range(_RING_SLOTS))
    return tuple(
        (target[0] / 2 + _RING_RADIUS * math.cos(angle), target[1] / 2 + _RING_RADIUS * math.sin(angle))
        for angle in angles
        if abs(abs(wrap(angle - bearing)) - math.pi / 2) > _RING_GAP
    )


def clip(value: float, low: float, high: float) -> float:
    return max(low, min(high, value))


def wrap(angle: float) -> float:
    """The same direction, in (-π, π]."""
    return math.pi - (math.pi - angle) % math.tau

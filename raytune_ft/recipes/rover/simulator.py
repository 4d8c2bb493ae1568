"""The rover's physics, step reward and score."""

import math
from dataclasses import dataclass
from typing import Protocol

from raytune_ft.recipes.rover.actions import Action
from raytune_ft.recipes.rover.world import EDGE, Point, Task, World, clip, wrap

TOP_SPEED = 5.0
ARRIVAL_RADIUS = 2.0
SENSOR_RANGE = 50.0
SENSOR_SLOTS = 8
IDLE_DRAIN = 0.002
ARRIVED, BATTERY_DEAD, OUT_OF_STEPS = "waypoint_reached", "battery_dead", "max_steps"


@dataclass(frozen=True)
class Reading:
    """What the rover knows, whether it is simulated here or on a server."""

    task: Task
    steps: int
    distance: float
    heading_error: float  # positive when the target is to the left
    speed: float
    battery: float
    terrain: int
    obstacle_distance: float  # SENSOR_RANGE when there is none
    obstacle_bearing: float
    collisions: int
    end: str | None


class Vehicle(Protocol):
    def read(self) -> Reading: ...

    def move(self, action: Action) -> float:
        """Takes one step and returns its reward."""
        ...

    def score(self) -> float: ...


class Simulator:
    def __init__(self, world: World) -> None:
        self.world = world
        self.x = self.y = self.heading = self.speed = self.steering = self.total_reward = 0.0
        self.battery = world.task.battery
        self.start_distance = self.distance = self.closest = math.hypot(*world.target)
        self.steps = self.collisions = 0
        self.collided = False
        self.end: str | None = None
        self.posts_in_range = self._sense_posts()

    def move(self, action: Action) -> float:
        task, distance_before = self.world.task, self.distance
        self._roll(action)
        load = IDLE_DRAIN + self.world.ground(self.x, self.y).extra_drain + 0.008 * action.thrust - 0.002 * action.brake
        drain = max(0.0, load * task.drain_factor)
        self.battery = max(0.0, self.battery - drain)
        self.collided = bool(self.posts_in_range) and self.posts_in_range[0][0] < 0.5
        if self.collided:
            self.speed = 0.0
            self.battery = max(0.0, self.battery - 0.01)
            self.collisions += 1
        self.steps += 1
        if self.distance < ARRIVAL_RADIUS:
            self.end = ARRIVED
        elif self.battery <= 0:
            self.end = BATTERY_DEAD
        elif self.steps >= task.limit:
            self.end = OUT_OF_STEPS

        reward = -0.01 - 2 * drain - 20 * (self.battery <= 0) - 5 * self.collided
        if self.end == ARRIVED:
            reward += 100 + 5 * (self.steps < task.limit / 2)
        else:
            reward += (distance_before - self.distance) / self.start_distance + self._steering_bonus()
        self.total_reward += reward
        return reward

    def read(self) -> Reading:
        east, north = self.to_target()
        gap, (post_east, post_north) = self.posts_in_range[0] if self.posts_in_range else (SENSOR_RANGE, (0.0, 0.0))
        return Reading(
            task=self.world.task,
            steps=self.steps,
            distance=self.distance,
            heading_error=wrap(math.atan2(north, east) - self.heading),
            speed=self.speed,
            battery=self.battery,
            terrain=self.world.ground(self.x, self.y).terrain,
            obstacle_distance=gap,
            obstacle_bearing=wrap(math.atan2(post_north, post_east) - self.heading) if self.posts_in_range else 0.0,
            collisions=self.collisions,
            end=self.end,
        )

    def score(self) -> float:
        proximity = 1.0 if self.end == ARRIVED else 1 - self.closest / self.start_distance
        pace = 1 - self.steps / self.world.task.limit
        return grade(self.world.task, proximity, pace, self.battery, self.collisions).score

    def to_target(self) -> Point:
        return self.world.target[0] - self.x, self.world.target[1] - self.y

    def _roll(self, action: Action) -> None:
        self.steering = clip(action.steering, self.steering - 0.5, self.steering + 0.5)
        self.heading = wrap(self.heading + 0.6 * self.steering * (action.thrust + 0.1))
        east, north = math.cos(self.heading), math.sin(self.heading)
        slope_east, slope_north = self.world.slope(self.x, self.y)
        grip = self.world.traction * (1 - clip(0.3 * (slope_east * east + slope_north * north), -0.3, 0.3))
        self.speed = clip((self.speed / 2 if action.brake else TOP_SPEED * action.thrust) * grip, 0, TOP_SPEED)
        self.x = clip(self.x + self.speed * east, -EDGE, EDGE)
        self.y = clip(self.y + self.speed * north, -EDGE, EDGE)
        self.distance = math.hypot(*self.to_target())
        self.closest = min(self.closest, self.distance)
        self.posts_in_range = self._sense_posts()

    def _sense_posts(self) -> list[tuple[float, Point]]:
        """Distance and offset of the nearest posts, nearest first."""
        offsets = ((x - self.x, y - self.y) for x, y in self.world.posts)
        posts = sorted((math.hypot(*offset), offset) for offset in offsets)
        return [post for post in posts[:SENSOR_SLOTS] if post[0] < SENSOR_RANGE]

    def _steering_bonus(self) -> float:
        near = [(gap, offset) for gap, offset in self.posts_in_range if 0 < gap < 10]
        if not near:
            return 0.0
        east, north = (part / self.distance for part in self.to_target())
        for gap, (post_east, post_north) in near:
            push = 0.5 * (1 / gap**2 - 1 / 100) / gap
            east, north = east - push * post_east, north - push * post_north
        return 0.3 * abs(math.sin(math.atan2(north, east) - self.heading)) * (1 - near[0][0] / 10)


@dataclass(frozen=True)
class Grade:
    parts: dict[str, float]

    @property
    def unclipped(self) -> float:
        return sum(self.parts.values())

    @property
    def score(self) -> float:
        return clip(self.unclipped, 0.0, 1.0)


def grade(task: Task, proximity: float, pace: float, battery: float, collisions: int) -> Grade:
    if task.name == "easy":
        return Grade({"proximity_component": 0.85 * proximity, "efficiency_component": 0.15 * pace})
    if task.name == "medium":
        parts = {"proximity_component": 0.75 * proximity, "efficiency_component": 0.25 * pace}
        return Grade(parts | {"collision_penalty": -min(0.06 * collisions, 0.4)})
    return Grade({"proximity_component": 0.65 * proximity, "battery_component": 0.35 * min(battery / task.battery, 1)})


def verdict(task: Task, end: str | None, proximity: float, collisions: int, result: Grade) -> str:
    if end == ARRIVED:
        return "WIN_WITH_COLLISIONS" if task.name == "medium" and collisions else "WIN"
    if task.name == "medium" and result.unclipped <= 0:
        return "COLLISION_LOSS"
    if task.name != "easy" and end == BATTERY_DEAD:
        return "BATTERY_DEAD"
    return "PARTIAL_PROGRESS" if proximity > 0 or task.name == "medium" else "TIMEOUT"

"""A rover on a server, ours or the public simulator's."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from raytune_ft.core.errors import RunError
from raytune_ft.envs.servers import WorthRetrying, quoted, request, retrying
from raytune_ft.recipes.rover.actions import Action
from raytune_ft.recipes.rover.options import RoverOptions
from raytune_ft.recipes.rover.simulator import ARRIVED, BATTERY_DEAD, OUT_OF_STEPS, SENSOR_RANGE, Reading
from raytune_ft.recipes.rover.world import TASKS, TERRAINS, wrap

Result = TypeVar("Result")


class RemoteRover:
    """A step whose reply was lost may have been taken, so a retry starts a new episode and replays the actions."""

    def __init__(self, options: RoverOptions, task: str, seed: int) -> None:
        assert options.url is not None
        self._url, self._retries, self._timeout = options.url, options.retries, options.timeout
        self._server = str(options.label())
        self._task, self._seed = TASKS[task], seed
        self._actions: list[Action] = []
        self._reading = self._retrying(self._restart)

    def read(self) -> Reading:
        return self._reading

    def move(self, action: Action) -> float:
        in_step = True

        def attempt() -> tuple[Reading, float]:
            nonlocal in_step
            if not in_step and not math.isclose(self._restart().distance, self._reading.distance, abs_tol=1e-6):
                raise RunError(f"{self._server} gave another episode for the same task and seed")
            in_step = False
            return self._step(action)

        self._reading, reward = self._retrying(attempt)
        self._actions.append(action)
        return reward

    def score(self) -> float:
        def attempt() -> float:
            outcome = {
                "episode_id": self._episode,
                "task_id": self._task.name,
                "termination_reason": self._reading.end,
                "initial_distance": self._info["initial_distance"],
                "min_distance_achieved": self._info["min_distance"],
                "waypoints_reached": int(self._reading.end == ARRIVED),
                "total_waypoints": 1,
                "steps_taken": self._reading.steps,
                "max_steps": self._task.limit,
                "battery_remaining": self._reading.battery,
                "collision_count": self._reading.collisions,
            }
            return _number(self._post("/grader", outcome)["score"])

        return self._retrying(attempt)

    def _restart(self) -> Reading:
        reply = self._post("/reset", {"task_id": self._task.name, "seed": self._seed})
        self._episode = reply["episode_id"]
        reading = self._to_reading(reply["obs"], 0, None)
        for action in self._actions:
            reading, _ = self._step(action)
        return reading

    def _step(self, action: Action) -> tuple[Reading, float]:
        reply = self._post("/step", action._asdict(), episode_id=self._episode)
        self._info = reply["info"]
        end = self._info["termination_reason"] if reply["done"] or reply["truncated"] else None
        if end not in (None, ARRIVED, BATTERY_DEAD, OUT_OF_STEPS):
            raise ValueError(f"an episode ended with {end!r:.80}")
        return self._to_reading(reply["obs"], int(self._info["collision_count"]), end), _number(reply["reward"])

    def _to_reading(self, seen: dict[str, Any], collisions: int, end: str | None) -> Reading:
        def bearing(east: float, north: float) -> float:
            return wrap(math.atan2(_number(north), _number(east)) - _number(seen["rover_heading"]))

        nearest, in_range = seen["obstacle_map"][0], seen["obstacle_count"] > 0
        return Reading(
            task=self._task,
            steps=int(seen["steps_taken"]),
            distance=_number(seen["target_distance"]),
            heading_error=bearing(seen["target_relative"]["x"], seen["target_relative"]["y"]),
            speed=_number(math.hypot(seen["rover_velocity"]["x"], seen["rover_velocity"]["y"])),
            battery=_number(seen["battery_level"]),
            terrain=range(len(TERRAINS)).index(seen["terrain_type"]),
            obstacle_distance=_number(seen["nearest_obstacle_distance"]) if in_range else SENSOR_RANGE,
            obstacle_bearing=bearing(nearest["dx_norm"], nearest["dy_norm"]) if in_range else 0.0,
            collisions=collisions,
            end=end,
        )

    def _post(self, route: str, body: dict[str, Any], **query: str) -> Any:
        reply = request(self._url, self._timeout, "POST", route, json=body, params=query)
        if reply.is_success:
            return reply.json()
        problem = f"POST {route}: {quoted(reply)}"
        if route == "/step" and reply.status_code == 404:  # it has forgotten the episode
            raise WorthRetrying(problem)
        raise RunError(f"{self._server} refused a request ({problem}); check the url")

    def _retrying(self, attempt: Callable[[], Result]) -> Result:
        try:
            return retrying(attempt, self._server, self._retries)
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise RunError(f"{self._url} does not answer like a rover server: {error!r}") from error


def _number(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError(f"{value} in place of a finite number")
    return float(value)

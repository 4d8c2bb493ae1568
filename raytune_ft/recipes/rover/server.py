"""The simulator over HTTP, on the routes of the public Planetary Rover Navigation server."""

import math
import random
import uuid
from collections import OrderedDict
from typing import Any, Literal

from fastapi import FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field

from raytune_ft.recipes.rover.actions import Action
from raytune_ft.recipes.rover.simulator import (
    ARRIVED,
    IDLE_DRAIN,
    OUT_OF_STEPS,
    SENSOR_RANGE,
    SENSOR_SLOTS,
    Simulator,
    grade,
    verdict,
)
from raytune_ft.recipes.rover.world import TASKS, clip, make_world

TaskName = Literal["easy", "medium", "hard"]
_POSITION_NOISE = 0.1


class _Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Reset(_Body):
    task_id: TaskName = "easy"
    seed: int | None = None


class Step(_Body):
    thrust: float = Field(ge=0, le=1)
    steering: float = Field(ge=-1, le=1)
    brake: int = Field(ge=0, le=1)
    vertical_thruster: float = Field(0.0, ge=-0.2, le=0.2)


class Outcome(_Body):
    episode_id: str = ""
    task_id: TaskName
    termination_reason: str
    initial_distance: float = Field(gt=0)
    min_distance_achieved: float = Field(ge=0)
    waypoints_reached: int = Field(0, ge=0)
    steps_taken: int = Field(ge=0, le=10**9)
    max_steps: int = Field(gt=0, le=10**9)
    battery_remaining: float = Field(ge=0, le=1)
    collision_count: int = Field(0, ge=0, le=10**9)


def make_app(max_episodes: int = 10_000) -> FastAPI:
    """Past `max_episodes`, the one unused for longest is forgotten. Handlers are async, so they need no lock."""
    app = FastAPI(title="raytune-ft rover", docs_url=None, redoc_url=None)
    episodes: OrderedDict[str, Simulator] = OrderedDict()

    def find(episode_id: str) -> Simulator:
        if episode_id not in episodes:
            raise HTTPException(404, "unknown episode; POST /reset starts one")
        episodes.move_to_end(episode_id)
        return episodes[episode_id]

    @app.exception_handler(RequestValidationError)
    async def refuse(_: Request, error: RequestValidationError) -> JSONResponse:
        # The stock reply repeats the input, and fails when that is NaN.
        problems = [{key: problem[key] for key in ("type", "loc", "msg")} for problem in error.errors()]
        return JSONResponse({"detail": problems}, 422)

    @app.get("/tasks")
    async def tasks() -> list[dict[str, Any]]:
        return [
            {
                "id": task.name,
                "difficulty": difficulty,
                "max_steps": task.limit,
                "waypoints": 1,
                "battery_drain_rate": 0.01 * task.drain_factor,
                "starting_battery": task.battery,
            }
            for difficulty, task in enumerate(TASKS.values(), 1)
        ]

    @app.post("/reset")
    async def reset(body: Reset | None = None) -> dict[str, Any]:
        body, episode_id = body or Reset(), str(uuid.uuid4())
        seed = random.getrandbits(31) if body.seed is None else body.seed
        episodes[episode_id] = rover = Simulator(make_world(body.task_id, seed))
        if len(episodes) > max_episodes:
            episodes.popitem(last=False)
        return {"obs": _observation(rover), "episode_id": episode_id, "task_id": body.task_id}

    @app.post("/step")
    async def step(episode_id: str, body: Step) -> dict[str, Any]:
        rover = find(episode_id)
        if rover.end:
            raise HTTPException(409, "the episode has ended; POST /reset starts another")
        reward = rover.move(Action(**body.model_dump()))
        truncated = rover.end == OUT_OF_STEPS
        ending = {"done": rover.end is not None and not truncated, "truncated": truncated}
        return {"obs": _observation(rover), "reward": reward, **ending, "info": _info(rover)}

    @app.get("/state")
    async def state(episode_id: str) -> dict[str, Any]:
        return _observation(find(episode_id))

    @app.post("/grader")
    async def grader(body: Outcome) -> dict[str, Any]:
        task, end = TASKS[body.task_id], ARRIVED if body.waypoints_reached else body.termination_reason
        proximity = 1.0 if end == ARRIVED else clip(1 - body.min_distance_achieved / body.initial_distance, 0, 1)
        pace = clip(1 - body.steps_taken / body.max_steps, 0, 1)
        result = grade(task, proximity, pace, body.battery_remaining, body.collision_count)
        return {
            "episode_id": body.episode_id,
            "task_id": body.task_id,
            "score": round(result.score, 4),
            "verdict": verdict(task, end, proximity, body.collision_count, result),
            "proximity_progress": round(proximity, 4),
            "score_rationale": f"Covered {proximity:.0%} of the way in {body.steps_taken} steps.",
            "breakdown": {name: round(part, 4) for name, part in (result.parts | {"total": result.score}).items()},
        }

    return app


def _observation(rover: Simulator) -> dict[str, Any]:
    task, ground = rover.world.task, rover.world.ground(rover.x, rover.y)
    posts = [(east, north, gap) for gap, (east, north) in rover.posts_in_range]
    slots = posts + [(0.0, 0.0, SENSOR_RANGE)] * (SENSOR_SLOTS - len(posts))
    return {
        "rover_position": _vector(random.gauss(rover.x, _POSITION_NOISE), random.gauss(rover.y, _POSITION_NOISE)),
        "rover_heading": rover.heading,
        "rover_velocity": _vector(rover.speed * math.cos(rover.heading), rover.speed * math.sin(rover.heading)),
        "target_position": _vector(*rover.world.target),
        "target_relative": _vector(*rover.to_target()),
        "target_distance": rover.distance,
        "waypoints_remaining": int(rover.end != ARRIVED),
        "obstacle_map": [
            {"dx_norm": east / SENSOR_RANGE, "dy_norm": north / SENSOR_RANGE, "dist_norm": gap / SENSOR_RANGE}
            for east, north, gap in slots
        ],
        "obstacle_count": len(posts),
        "nearest_obstacle_distance": slots[0][2],
        "battery_level": rover.battery,
        "battery_drain_rate": (IDLE_DRAIN + ground.extra_drain) * task.drain_factor,
        "terrain_type": ground.terrain,
        "terrain_slope": list(rover.world.slope(rover.x, rover.y)),
        "steps_taken": float(rover.steps),
        "steps_remaining_norm": 1 - rover.steps / task.limit,
    }


def _info(rover: Simulator) -> dict[str, Any]:
    return {
        "steps": rover.steps,
        "max_steps": rover.world.task.limit,
        "waypoints_hit": int(rover.end == ARRIVED),
        "total_waypoints": 1,
        "collision": rover.collided,
        "battery": round(rover.battery, 4),
        "nearest_obstacle": round(rover.read().obstacle_distance, 2),
        "total_reward": round(rover.total_reward, 4),
        "termination_reason": rover.end or "unknown",
        "initial_distance": round(rover.start_distance, 4),
        "min_distance": round(rover.closest, 4),
        "collision_count": rover.collisions,
    }


def _vector(x: float, y: float) -> dict[str, float]:
    return {"x": x, "y": y, "z": 0.0}

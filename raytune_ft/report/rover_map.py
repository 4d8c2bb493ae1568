"""Replays a rover's answers in the simulator, and draws the way that it took over its world."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.lines import Line2D

from raytune_ft.envs.rover.actions import Action, parse_action
from raytune_ft.envs.rover.simulator import ARRIVED, BATTERY_DEAD, Simulator
from raytune_ft.envs.rover.world import CELL, EDGE, Point, World, make_world
from raytune_ft.report.drawing import COLOURS
from raytune_ft.report.words import counted

_TERRAIN_COLOURS = {1: "rock", 2: "crater", 3: "crater"}
_FARTHEST_SHOWN = 60.0  # beyond the start and the target; a lost rover would shrink them to a dot
_CUT_SHORT = {
    "invalid": "invalid actions",
    "stalled": "stalled",
    "max_steps": "step limit",
}


@dataclass(frozen=True)
class Moment:
    place: Point
    heading: float
    speed: float
    battery: float
    collided: bool = False
    action: Action | None = None  # that led here; none where the answer was invalid


@dataclass(frozen=True)
class Trace:
    world: World
    seed: int
    moments: list[Moment]  # the start, and one for each answer
    score: float
    outcome: str


def replay(episode: Mapping[str, Any]) -> Trace | None:
    """None where the simulator no longer gives the score on record, since the picture would then be false."""
    rover = Simulator(make_world(episode["task"], episode["seed"]))
    moments = [Moment((rover.x, rover.y), rover.heading, rover.speed, rover.battery)]
    for answer in episode["answers"]:
        if rover.end:
            return None
        rover.move((action := parse_action(answer)) or Action())
        moments.append(Moment((rover.x, rover.y), rover.heading, rover.speed, rover.battery, rover.collided, action))
    outcome = _outcome(rover, episode["cut_short"], moments)
    while not rover.end:
        rover.move(Action())
    if not math.isclose(rover.score(), episode["score"], abs_tol=1e-6):
        return None
    return Trace(rover.world, episode["seed"], moments, episode["score"], outcome)


def _outcome(rover: Simulator, cut_short: str | None, moments: list[Moment]) -> str:
    hits = f", {counted(rover.collisions, 'collision')}" if rover.collisions else ""
    if rover.end == ARRIVED:
        return f"arrived in {counted(rover.steps, 'step')}{hits}"
    if not any(moment.action for moment in moments):
        return "gave no valid action"
    why = _CUT_SHORT[cut_short] if cut_short else "no battery" if rover.end == BATTERY_DEAD else "step limit"
    return f"{why}, {rover.distance:.0f} m off{hits}"


def draw_world(axes: Axes, traces: Sequence[Trace]) -> None:
    """The terrain, posts, start and target of the traces' one world, in a square that holds their paths."""
    world = traces[0].world
    west, south, side = _square(world, traces)
    axes.set(xlim=(west, west + side), ylim=(south, south + side), xticks=[], yticks=[], facecolor=COLOURS["sand"])
    axes.spines[:].set_visible(False)
    corners, colours = [], []
    for i, j in product(_cells(west, side), _cells(south, side)):
        if terrain := world.cell(i, j).terrain:
            x, y = i * CELL - EDGE, j * CELL - EDGE
            corners.append([(x, y), (x + CELL, y), (x + CELL, y + CELL), (x, y + CELL)])
            colours.append(COLOURS[_TERRAIN_COLOURS[terrain]])
    axes.add_collection(PolyCollection(corners, facecolors=colours, linewidths=0), autolim=False)
    if world.posts:
        axes.plot(*zip(*world.posts, strict=True), "o", color=COLOURS["ink"], markersize=3.2, mew=0, zorder=4)
    axes.plot(0, 0, "s", markersize=7, mfc=COLOURS["card"], mec=COLOURS["ink"], zorder=5.5)
    axes.plot(*world.target, "*", markersize=16, mfc=COLOURS["green"], mec=COLOURS["card"], mew=0.7, zorder=5.5)
    left, low = west + 0.04 * side, south + 0.04 * side
    axes.plot([left, left + CELL], [low, low], color=COLOURS["muted"], linewidth=1.2, solid_capstyle="butt")
    axes.text(left, low + 0.015 * side, f"{CELL:.0f} m", size=8)


def draw_path(axes: Axes, trace: Trace, colour: str, width: float = 2.0, *, dashed: bool = False) -> list[Line2D]:
    """Returns the path, its end and its collisions, for an animation to change."""
    places = [moment.place for moment in trace.moments]
    hits = [moment.place for moment in trace.moments if moment.collided]
    style = (0, (2.5, 2)) if dashed else "-"
    return [
        *axes.plot(*columns(places), color=COLOURS[colour], linewidth=width, linestyle=style, zorder=3),
        *axes.plot(*places[-1], "o", color=COLOURS[colour], markersize=2 + 1.8 * width, mew=0, zorder=5),
        *axes.plot(*columns(hits), "x", color=COLOURS["red"], markersize=7, mew=1.6, zorder=6),
    ]


def columns(places: Sequence[Point]) -> tuple[list[float], list[float]]:
    return [x for x, _ in places], [y for _, y in places]


def _square(world: World, traces: Sequence[Trace]) -> tuple[float, float, float]:
    places = [world.target, *world.posts, *(moment.place for trace in traces for moment in trace.moments)]
    ranges = [
        (max(min(along), min(0, target) - _FARTHEST_SHOWN), min(max(along), max(0, target) + _FARTHEST_SHOWN))
        for along, target in zip(columns(places), world.target, strict=True)
    ]
    side = 1.16 * max(high - low for low, high in ranges) + 12
    return (sum(ranges[0]) - side) / 2, (sum(ranges[1]) - side) / 2, side


def _cells(start: float, length: float) -> range:
    return range(int((start + EDGE) / CELL), int((start + length + EDGE) / CELL) + 1)

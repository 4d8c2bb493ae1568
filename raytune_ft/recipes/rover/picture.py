"""The map of a world, with the way that each rover took over it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

from raytune_ft import Replay
from raytune_ft.recipes.rover.actions import Action
from raytune_ft.recipes.rover.simulator import ARRIVED, BATTERY_DEAD, Reading, Simulator
from raytune_ft.recipes.rover.world import CELL, EDGE, Point, World, make_world

_FARTHEST_SHOWN = 60.0  # beyond the start and the target; a lost rover would shrink them to a dot
_CUT_SHORT = {"invalid": "invalid actions", "stalled": "stalled", "max_steps": "step limit"}
_ARROW = ((0.0, 1.0), (2.5, 1.0), (math.pi, 0.4), (-2.5, 1.0), (0.0, 1.0))  # each corner's angle and reach


@dataclass(frozen=True)
class Moment:
    place: Point
    heading: float
    collided: bool
    reading: Reading

    @classmethod
    def of(cls, rover: Simulator) -> Self:
        return cls((rover.x, rover.y), rover.heading, rover.collided, rover.read())


def caption(replay: Replay, parse: Callable[[str], Action | None]) -> str:
    now: Reading = replay.shown[-1].reading
    if replay.frame is not None:
        action = _action_text(parse(replay.answers[replay.frame - 1])) if replay.frame else ""
        return f"Step {replay.frame}, battery {now.battery:.0%}, {now.speed:.1f} m/s\n{action}"
    hits = f", {now.collisions} collision{'s' * (now.collisions > 1)}" if now.collisions else ""
    if now.end == ARRIVED:
        return f"arrived in {now.steps} steps{hits}"
    if not any(turn.valid for turn in replay.turns[1:]):
        return "gave no valid action"
    why = _CUT_SHORT.get(replay.cut_short or "") or ("no battery" if now.end == BATTERY_DEAD else "step limit")
    return f"{why}, {now.distance:.0f} m off{hits}"


def _action_text(action: Action | None) -> str:
    if action is None:
        return "No valid action"
    return f"Thrust {action.thrust:.1f}, steering {action.steering:+.1f}{', braking' if action.brake else ''}"


def draw(axes: Any, replays: list[Replay], colours: dict[str, str]) -> None:
    world = make_world(replays[0].task, replays[0].seed)
    west, south, side = _square(world, replays)
    axes.set(xlim=(west, west + side), ylim=(south, south + side), xticks=[], yticks=[], facecolor=colours["sand"])
    axes.set_aspect("equal")
    axes.spines[:].set_visible(False)
    axes.plot(0, 0, "s", markersize=7, mfc=colours["card"], mec=colours["ink"], zorder=5.5, label="start")
    star = {"markersize": 16, "mfc": colours["green"], "mec": colours["card"], "mew": 0.7}
    axes.plot(*world.target, "*", **star, zorder=5.5, label="target")
    axes.plot(*_columns(world.posts), "o", color=colours["ink"], markersize=3.2, mew=0, zorder=4, label="post")
    for replay in replays:
        style, last = replay.style, replay.shown[-1]
        axes.plot(*_columns(moment.place for moment in replay.shown), **style, zorder=3)
        arrow = [(reach * math.cos(last.heading + at), reach * math.sin(last.heading + at)) for at, reach in _ARROW]
        marker, size = ("o", 2 + 1.8 * style["linewidth"]) if replay.frame is None else (arrow, 15)
        axes.plot(*last.place, marker=marker, markersize=size, mew=0, **style, zorder=5)
        hits = _columns(moment.place for moment in replay.shown if moment.collided)
        axes.plot(*hits, "x", color=colours["red"], markersize=7, mew=1.6, zorder=6, label="collision")
    for i, j in product(_cells(west, side), _cells(south, side)):
        if terrain := world.cell(i, j).terrain:
            x, y, name = i * CELL - EDGE, j * CELL - EDGE, "rock" if terrain == 1 else "crater"
            axes.fill([x, x + CELL, x + CELL, x], [y, y, y + CELL, y + CELL], colours[name], linewidth=0, label=name)
    left, low = west + 0.04 * side, south + 0.04 * side
    axes.plot([left, left + CELL], [low, low], color=colours["muted"], linewidth=1.2, solid_capstyle="butt")
    axes.text(left, low + 0.015 * side, f"{CELL:.0f} m", size=8)


def _columns(places: Iterable[Point]) -> tuple[list[float], list[float]]:
    listed = list(places)
    return [x for x, _ in listed], [y for _, y in listed]


def _square(world: World, replays: list[Replay]) -> tuple[float, float, float]:
    """The west and south edges and the side of a square that holds the paths."""
    places = [world.target, *world.posts, *(moment.place for replay in replays for moment in replay.snapshots)]
    ranges = [
        (max(min(along), min(0, target) - _FARTHEST_SHOWN), min(max(along), max(0, target) + _FARTHEST_SHOWN))
        for along, target in zip(_columns(places), world.target, strict=True)
    ]
    side = 1.16 * max(high - low for low, high in ranges) + 12
    return (sum(ranges[0]) - side) / 2, (sum(ranges[1]) - side) / 2, side


def _cells(start: float, length: float) -> range:
    return range(int((start + EDGE) / CELL), int((start + length + EDGE) / CELL) + 1)

"""One rover episode as a picture or an animation."""

import io
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from PIL import Image

from raytune_ft.report.drawing import COLOURS, house_style, label_text
from raytune_ft.report.rover_map import Moment, Trace, columns, draw_path, draw_world

_FRAME_MILLISECONDS = 140
_LAST_FRAME_MILLISECONDS = 2000


def picture(trace: Trace, driver: str, kind: str) -> bytes:
    """`kind` is png, svg or gif."""
    written = io.BytesIO()
    with house_style():
        figure = Figure(figsize=(5.6, 6.5), facecolor=COLOURS["card"], dpi=100 if kind == "gif" else 160)
        axes = figure.add_axes((0.04, 0.07, 0.92, 0.92 * 5.6 / 6.5))
        draw_world(axes, [trace])
        lines = draw_path(axes, trace, "blue", 2.4)
        title = f"{label_text(driver, 30)} on {trace.world.task.name}, seed {trace.seed}"
        figure.text(0.04, 0.95, label_text(title, 52), size=12, weight="bold", color=COLOURS["ink"])
        status = figure.text(0.04, 0.928, f"Score {trace.score:.3f}: {trace.outcome}", size=10, va="top")
        figure.legend(handles=_legend(), loc="lower center", ncols=6, frameon=False, columnspacing=1, handletextpad=0.4)
        if kind == "gif":
            first, *rest = _frames(figure, trace, lines, status)
            times = [_FRAME_MILLISECONDS] * len(rest) + [_LAST_FRAME_MILLISECONDS]
            first.save(written, "GIF", save_all=True, append_images=rest, duration=times, loop=0)
        else:
            figure.savefig(written, format=kind)
    return written.getvalue()


def _frames(figure: Figure, trace: Trace, lines: list[Line2D], status: Any) -> Iterator[Image.Image]:
    """The world is drawn once, and each frame puts only what moves on top of it."""
    path, rover, hits = lines
    canvas, ending = FigureCanvasAgg(figure), status.get_text()
    canvas.draw()
    colours = _snapshot(canvas).quantize(128, Image.Quantize.FASTOCTREE)  # one palette, so that nothing flickers
    for artist in (*lines, status):
        artist.set_animated(True)
    canvas.draw()
    world = canvas.copy_from_bbox(figure.bbox)
    for step, moment in enumerate(trace.moments):
        so_far = trace.moments[: step + 1]
        path.set_data(*columns([each.place for each in so_far]))
        hits.set_data(*columns([each.place for each in so_far if each.collided]))
        rover.set_data(*columns([moment.place]))
        rover.set(marker=_arrow(moment.heading), markersize=15)
        below = ending if step == len(trace.moments) - 1 else _action_text(moment) if step else ""
        status.set_text(f"Step {step}, battery {moment.battery:.0%}, {moment.speed:.1f} m/s\n{below}")
        canvas.restore_region(world)
        for artist in (*lines, status):
            figure.draw_artist(artist)
        yield _snapshot(canvas).quantize(palette=colours, dither=Image.Dither.NONE)


def _snapshot(canvas: FigureCanvasAgg) -> Image.Image:
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def _arrow(heading: float) -> list[tuple[float, float]]:
    outline = ((0.0, 1.0), (2.5, 1.0), (math.pi, 0.4), (-2.5, 1.0), (0.0, 1.0))  # angle and reach
    return [(reach * math.cos(heading + angle), reach * math.sin(heading + angle)) for angle, reach in outline]


def _action_text(moment: Moment) -> str:
    if (action := moment.action) is None:
        return "No valid action"
    return f"Thrust {action.thrust:.1f}, steering {action.steering:+.1f}{', braking' if action.brake else ''}"


def _legend() -> list[Any]:
    def mark(label: str, shape: str, colour: str, size: float, **more: Any) -> Line2D:
        return Line2D([], [], linestyle="", label=label, marker=shape, color=COLOURS[colour], markersize=size, **more)

    return [
        mark("start", "s", "ink", 6, mfc=COLOURS["card"]),
        mark("target", "*", "green", 10),
        mark("post", "o", "ink", 3.2),
        mark("collision", "x", "red", 6),
        *(Patch(color=COLOURS[terrain], label=terrain) for terrain in ("rock", "crater")),
    ]

"""Pictures of episodes, which their environment draws: a chart for the page, or a file for `play`."""

import io
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from raytune_ft.envs.episodes import Episode
from raytune_ft.envs.interface import Replay
from raytune_ft.envs.settings import EnvSpec
from raytune_ft.report.drawing import COLOURS, Chart, Key, house_style, inline_svg, label_text
from raytune_ft.report.words import counted

_FRAME_MILLISECONDS = 140
_LAST_FRAME_MILLISECONDS = 2000
_MOST_FRAMES = 300
_CUT_SHORT = {"invalid": "invalid actions", "stalled": "stalled", "max_steps": "step limit"}


def caption(world: Episode, replay: Replay) -> str:
    """How the episode ended, or how it stands at its frame: in the environment's words, if it has any."""
    if (own := world.caption(replay)) is not None:
        return own
    if replay.frame is not None:
        return f"Step {replay.frame}" + (f"\n{label_text(replay.answers[replay.frame - 1], 60)}" * bool(replay.frame))
    steps = counted(len(replay.answers), "step")
    if replay.turns[-1].arrived:
        return f"arrived in {steps}"
    return f"{_CUT_SHORT[replay.cut_short]} after {steps}" if replay.cut_short else f"ended after {steps}"


def world_chart(env: EnvSpec, replays: Mapping[str, Replay], colours: Mapping[str, str]) -> Chart:
    """One world with each policy's episode. Those that have no colour are scripted."""
    first, styled, legend = next(iter(replays.values())), [], []
    later_models = sum(label in colours for label in replays)
    with Episode(env, first.task, first.seed) as world:
        for label, replay in replays.items():
            if label in colours:
                # Earlier models are wider and paler, so that each shows where they take the same way.
                later_models -= 1
                style = _style(colours[label], 2.6 + 3 * min(later_models, 3)) | {"alpha": 0.5 if later_models else 1}
            else:
                style = _style("ink", 0.8) | {"linestyle": (0, (2.5, 2))}
            styled.append(replace(replay, style=style))
            remarks = (caption(world, replay), f"{replay.score:.2f}")
            legend.append(Key(label, colours.get(label, "ink"), "line" if label in colours else "dashed", remarks))
        figure = Figure(figsize=(3.9, 4.1), layout="constrained")
        _draw(figure, world, styled, legend_size=7)
    return Chart(_world_name(first), inline_svg(figure.axes[0]), legend=legend)


def picture(env: EnvSpec, replay: Replay, policy: str, kind: str) -> bytes:
    """`kind` is png, svg or gif."""
    written, replay = io.BytesIO(), replace(replay, style=_style("blue", 2.4))
    title = label_text(f"{label_text(policy, 30)} on {_world_name(replay)}", 52)
    with house_style(), Episode(env, replay.task, replay.seed) as world:
        ending = f"Score {replay.score:.3f}: {caption(world, replay)}"
        figure = Figure(figsize=(5.6, 6.5), facecolor=COLOURS["card"], dpi=100 if kind == "gif" else 160)
        figure.set_layout_engine("constrained", rect=(0.03, 0.05, 0.94, 0.82))
        figure.text(0.04, 0.95, title, size=12, weight="bold", color=COLOURS["ink"])
        status = figure.text(0.04, 0.928, ending, size=10, va="top")
        _draw(figure, world, [replay], legend_size=9, legend_at=(0.5, 0.005))
        if kind == "gif":
            first, *rest = _frames(figure, world, replay, status)
            times = [_FRAME_MILLISECONDS] * len(rest) + [_LAST_FRAME_MILLISECONDS]
            first.save(written, "GIF", save_all=True, append_images=rest, duration=times, loop=0)
        else:
            figure.savefig(written, format=kind)
    return written.getvalue()


def _draw(figure: Figure, world: Episode, replays: list[Replay], legend_size: int, legend_at: Any = None) -> None:
    axes = figure.add_subplot()
    world.draw(axes, replays, dict(COLOURS))
    handles, labels = axes.get_legend_handles_labels()
    if named := dict(zip(labels, handles, strict=True)):
        place = {"loc": "lower center", "bbox_to_anchor": legend_at} if legend_at else {"loc": "outside lower center"}
        spacing = {"ncols": 6, "columnspacing": 0.8, "handletextpad": 0.4, "handlelength": 1.4, "markerscale": 0.75}
        figure.legend(named.values(), named, frameon=False, fontsize=legend_size, **place | spacing)


def _frames(figure: Figure, world: Episode, replay: Replay, status: Any) -> Iterator[Image.Image]:
    canvas, ending, [axes, *_] = FigureCanvasAgg(figure), status.get_text(), figure.axes

    def rendered() -> Image.Image:
        canvas.draw()
        return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")

    # The palette, layout and limits of the finished picture serve every frame, so that nothing flickers.
    palette = rendered().quantize(128, Image.Quantize.FASTOCTREE)
    limits, last = {"xlim": axes.get_xlim(), "ylim": axes.get_ylim()}, len(replay.answers)
    figure.set_layout_engine("none")
    for step in [*range(0, last, last // _MOST_FRAMES + 1), last]:
        axes.clear()
        world.draw(axes, [frame := replace(replay, frame=step)], dict(COLOURS))
        axes.set(**limits)
        text = caption(world, frame)
        status.set_text("\n".join([*text.splitlines()[:1], ending]) if step == last else text)
        yield rendered().quantize(palette=palette, dither=Image.Dither.NONE)


def _style(colour: str, width: float) -> dict[str, Any]:
    return {"color": COLOURS[colour], "linewidth": width, "linestyle": "-", "alpha": 1}


def _world_name(replay: Replay) -> str:
    return f"seed {replay.seed}" if replay.task == "default" else f"{replay.task}, seed {replay.seed}"

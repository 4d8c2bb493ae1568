"""The charts of held-out episodes: each model's score, and the rover's paths."""

import math

import numpy as np
from matplotlib.figure import Figure

from raytune_ft.report.drawing import COLOURS, Chart, Key, inline_svg, label_text, new_axes
from raytune_ft.report.drivers import Results, scripted_of
from raytune_ft.report.gains import episode_scores
from raytune_ft.report.rover_map import Trace, draw_path, draw_world, replay

_BETWEEN = ("orange", "teal", "red")
_MOST_DOTS = 60


def score_chart(models: Results) -> Chart:
    colours, drivers = _colours(models), models | scripted_of(models)
    axes = new_axes("episode score", height=0.7 + 0.36 * len(drivers), left=0.33)
    axes.grid(axis="y", visible=False)
    axes.grid(axis="x")
    for at, (label, result) in enumerate(drivers.items()):
        axes.barh(at, result["score"], height=0.62, color=COLOURS[colours.get(label, "faint")])
        scores = episode_scores(result)
        scores = scores[:: math.ceil(len(scores) / _MOST_DOTS)]
        heights = at + np.linspace(-0.17, 0.17, len(scores))  # so that equal scores stay apart
        axes.plot(scores, heights, "o", markersize=3.4, mfc=COLOURS["ink"], mec=COLOURS["card"], mew=0.5, clip_on=False)
    axes.axvline(0, color=COLOURS["faint"], linewidth=0.8)
    axes.set_yticks(range(len(drivers)), [label_text(label, 17) for label in drivers])
    axes.invert_yaxis()
    return Chart("Episode score", inline_svg(axes), "A bar is the mean, and a dot one episode.")


def rover_maps(models: Results) -> tuple[list[Chart], int]:
    """One map for each world, with every driver's path; and how many paths could not be replayed."""
    kept = {label: result["replays"]["policy"] for label, result in models.items() if "replays" in result}
    for label in scripted_of(models):
        kept[label] = next((one["replays"]["scripted"] for one in reversed(models.values()) if "replays" in one), [])
    worlds: dict[tuple[int, str], dict[str, Trace]] = {}
    lost = 0
    for label, episodes in kept.items():
        for episode in episodes:
            if trace := replay(episode):
                worlds.setdefault((episode["seed"], episode["task"]), {})[label] = trace
            else:
                lost += 1
    colours = _colours(models)
    return [_map(worlds[world], colours) for world in sorted(worlds, key=lambda world: world[0])], lost


def _map(traces: dict[str, Trace], colours: dict[str, str]) -> Chart:
    axes = Figure(figsize=(3.9, 3.9)).add_axes((0, 0, 1, 1))
    draw_world(axes, list(traces.values()))
    later_models, legend = sum(label in colours for label in traces), []
    for label, trace in traces.items():
        remarks = (trace.outcome, f"{trace.score:.2f}")
        if (
            label in colours
        ):  # earlier models are drawn wider and paler, so that each shows where they take the same way
            later_models -= 1
            for line in draw_path(axes, trace, colours[label], 2.6 + 3 * min(later_models, 3)):
                line.set_alpha(0.5 if later_models else 1)
            legend.append(Key(label, colours[label], "line", remarks))
        else:
            draw_path(axes, trace, "ink", 0.8, dashed=True)
            legend.append(Key(label, "ink", "dashed", remarks))
    return Chart(f"{trace.world.task.name}, seed {trace.seed}", inline_svg(axes), legend=legend)


def _colours(models: Results) -> dict[str, str]:
    first, *between, last = models
    return {first: "purple", last: "blue"} | {label: _BETWEEN[at % len(_BETWEEN)] for at, label in enumerate(between)}

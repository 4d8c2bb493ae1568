"""The charts of held-out episodes: each model's score, and the rover's paths."""

from matplotlib.figure import Figure

from raytune_ft.evaluation.figures import interval
from raytune_ft.report.drawing import COLOURS, Chart, Key, inline_svg, label_text, new_axes
from raytune_ft.report.drivers import Results, scripted_of
from raytune_ft.report.gains import episode_scores
from raytune_ft.report.rover_map import Trace, draw_path, draw_world, replay

_BETWEEN = ("orange", "teal", "red")


def score_chart(models: Results) -> Chart:
    colours, drivers = _colours(models), models | scripted_of(models)
    axes = new_axes("episode score", height=0.7 + 0.36 * len(drivers), left=0.33)
    axes.grid(axis="y", visible=False)
    axes.grid(axis="x")
    for at, (label, result) in enumerate(drivers.items()):
        axes.barh(at, result["score"], height=0.62, color=COLOURS[colours.get(label, "faint")])
        found = interval([(score, 1) for score in episode_scores(result)])
        if found["low"] is not None and found["low"] != found["high"]:
            axes.plot([found["low"], found["high"]], [at, at], "|-", color=COLOURS["ink"], linewidth=1, markersize=5)
    axes.axvline(0, color=COLOURS["faint"], linewidth=0.8)
    axes.set_yticks(range(len(drivers)), [label_text(label, 17) for label in drivers])
    axes.invert_yaxis()
    return Chart("Mean episode score", inline_svg(axes), "The thin lines are 95% intervals.")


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
        remark = f"{trace.score:.2f}: {trace.outcome}"
        if label in colours:  # earlier models are drawn wider, so that each shows where they take the same way
            later_models -= 1
            draw_path(axes, trace, colours[label], 2.2 + 2.4 * min(later_models, 2))
            legend.append(Key(label, colours[label], "line", remark))
        else:
            draw_path(axes, trace, "ink", 0.8, dashed=True)
            legend.append(Key(label, "ink", "dashed", remark))
    return Chart(f"{trace.world.task.name}, seed {trace.seed}", inline_svg(axes), legend=legend)


def _colours(models: Results) -> dict[str, str]:
    first, *between, last = models
    return {first: "purple", last: "blue"} | {label: _BETWEEN[at % len(_BETWEEN)] for at, label in enumerate(between)}

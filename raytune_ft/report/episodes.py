"""The charts of held-out episodes: each model's score, and the environment's pictures."""

import math

import numpy as np
from pydantic import ValidationError

from raytune_ft.core.errors import InputError, RunError
from raytune_ft.envs.episodes import describe, replay
from raytune_ft.envs.interface import Replay
from raytune_ft.envs.settings import EnvSpec
from raytune_ft.report.drawing import COLOURS, Chart, inline_svg, label_text, new_axes
from raytune_ft.report.gains import episode_scores
from raytune_ft.report.pictures import world_chart
from raytune_ft.report.run import Run
from raytune_ft.report.words import Policies, counted, model_after, scripted_of

_BETWEEN = ("orange", "teal", "red")
_MOST_DOTS = 60


def score_chart(models: Policies) -> Chart:
    colours, policies = _colours(models), models | scripted_of(models)
    axes = new_axes("episode score", height=0.7 + 0.36 * len(policies), left=0.33)
    axes.grid(axis="y", visible=False)
    axes.grid(axis="x")
    for at, (label, result) in enumerate(policies.items()):
        axes.barh(at, result["score"], height=0.62, color=COLOURS[colours.get(label, "faint")])
        scores = episode_scores(result)
        scores = scores[:: math.ceil(len(scores) / _MOST_DOTS)]
        heights = at + np.linspace(-0.17, 0.17, len(scores))  # so that equal scores stay apart
        axes.plot(scores, heights, "o", markersize=3.4, mfc=COLOURS["ink"], mec=COLOURS["card"], mew=0.5, clip_on=False)
    axes.axvline(0, color=COLOURS["faint"], linewidth=0.8)
    axes.set_yticks(range(len(policies)), [label_text(label, 17) for label in policies])
    axes.invert_yaxis()
    return Chart("Episode score", inline_svg(axes), "A bar is the mean, and a dot one episode.")


def world_charts(run: Run, models: Policies) -> tuple[list[Chart], list[str]]:
    """One picture for each world, with every policy's episode; and why any are missing."""
    kept = {label: result["replays"]["policy"] for label, result in models.items() if "replays" in result}
    if not kept:
        return [], []
    for label in scripted_of(models):
        kept[label] = next(one["replays"]["scripted"] for one in reversed(models.values()) if "replays" in one)
    stage = [each for each in run.stages.values() if model_after(each.name) in kept][-1]
    try:
        env = EnvSpec.model_validate((stage.settings.get("eval") or {}).get("env"), context={"folder": run.folder})
        if not describe(env).draws:
            raise InputError(f"{env.name} no longer has a `draw` method")
        return _drawn(env, kept, _colours(models))
    except (ValidationError, InputError, RunError) as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ") if isinstance(error, ValidationError) else error
        return [], [f"The episodes of stage {stage.name} could not be drawn: {cause}"]


def _drawn(env: EnvSpec, kept: dict[str, list[dict]], colours: dict[str, str]) -> tuple[list[Chart], list[str]]:
    worlds: dict[tuple[int, str], dict[str, Replay]] = {}
    lost = 0
    for label, records in kept.items():
        for record in records:
            if episode := replay(env, record):
                worlds.setdefault((episode.seed, episode.task), {})[label] = episode
            else:
                lost += 1
    charts = [world_chart(env, worlds[world], colours) for world in sorted(worlds, key=lambda world: world[0])]
    problem = f"{counted(lost, 'episode')} could not be drawn: the environment now plays those answers differently."
    return charts, [problem] * bool(lost)


def _colours(models: Policies) -> dict[str, str]:
    first, *between, last = models
    return {first: "purple", last: "blue"} | {label: _BETWEEN[at % len(_BETWEEN)] for at, label in enumerate(between)}

"""Metrics, settings and verdicts as text, alike on the page and in the terminal."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from raytune_ft.pipeline.sweep.ledger import is_maximized
from raytune_ft.stage.records import EpisodeEvaluation, Outcome, RewardComparison

Policies = dict[str, EpisodeEvaluation]  # by label

_PERCENTAGES = ("valid", "accuracy", "top1", "_share", "failure_frequency")
_METRIC_NAMES = {"score": "episode score", "valid": "valid actions", "arrived": "arrivals", "reward": "weighted reward"}
_VERDICTS = {
    "better": "It is better than the job's own settings",
    "no better": "It is no better than the job's own settings, as far as these scores can tell",
}


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


def spoken_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s" if seconds >= 9.5 else f"{seconds:.1f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def number(name: str, value: Any) -> str:
    if value is None:
        return ""
    if name.endswith(_PERCENTAGES) and not name.startswith("eval.rewards."):
        return f"{value:.1%}"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.1e}" if 0 < abs(value) < 0.001 else f"{value:.3f}"


def task_score(value: float | None, pass_fail: bool) -> str:
    """Whole percentages, but only a perfect score reads 100%, and only none at all 0%."""
    if value is None:
        return "no score"
    if not pass_fail:
        return f"{value:z.3f}"
    return f"{value:.1%}" if 0 < value < 0.01 or 0.99 < value < 1 else f"{value:.0%}"


def task_gain(value: float, pass_fail: bool) -> str:
    return f"{100 * value:+z.1f}" if pass_fail else f"{value:+z.3f}"


def verdict_sentence(found: RewardComparison) -> str:
    """What can be said of the change from the first model to the second."""
    rows = counted(found.rows, "row")
    if found.gain is None or found.interval is None:
        return "No row has both scores, so the rows are too few to tell."
    if not (found.mended or found.broken):
        return f"The same on all {rows}{', which are too few to tell' * (found.verdict == 'unclear')}."
    gain, low, high = (task_gain(value, found.pass_fail) for value in (found.gain, *found.interval))
    change = f"{gain}{' points' * found.pass_fail} (95% interval {low} to {high})"
    if found.verdict == "unclear":
        return f"The rows are too few to tell: on {rows}, {change} could be chance."
    return f"{found.verdict.capitalize()}: {change} on {rows}."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def metric_name(metric: str) -> str:
    name = metric.removeprefix("eval.")
    if name.startswith("rewards."):
        return f"{name.removeprefix('rewards.')} reward"
    return _METRIC_NAMES.get(name, name.replace("_", " ").replace("retain.", "retain "))


def is_episodic(metric: str) -> bool:
    """Whether it comes from episodes, not from validation rows."""
    return metric.rpartition(".")[2] in ("score", "valid", "arrived") and not metric.startswith("eval.rewards.")


def arrivals(evaluation: Mapping[str, Any]) -> str:
    return f"{evaluation['arrived']}/{evaluation['episodes']}"


def policies_by_worlds(stages: Iterable[tuple[str, str | None, Outcome]]) -> list[Policies]:
    """From each stage's name, parent and result. Scores on different worlds can't be compared, so they stand apart."""
    by_worlds: dict[str, Policies] = {}
    for name, parent, result in stages:
        if (after := result.episodes) and result.episodes_before:
            worlds = after.get("scripted") or {task: metrics["episodes"] for task, metrics in after["tasks"].items()}
            models = by_worlds.setdefault(str(worlds), {})
            earlier = models.get(model_after(parent), result.episodes_before)
            if earlier["tasks"] != result.episodes_before["tasks"]:  # one model on one world has one score
                models = by_worlds[f"{worlds} of {name}"] = {}
            models.setdefault(model_after(parent), result.episodes_before)
            models[model_after(name)] = after
    return list(by_worlds.values())


def model_after(stage: str | None) -> str:
    return "base model" if stage in (None, "model") else f"after {stage}"


def scripted_of(models: Policies) -> Policies:
    """The scripted policy on the same worlds, where the environment has one."""
    scripted = [*models.values()][-1].get("scripted")
    return {f"scripted ({scripted['driver']})": scripted} if scripted else {}


def short_names(paths: Sequence[str]) -> list[str]:
    """Each path's end: `learning_rate`, `format.weight`, or as much as tells it from the others."""
    parts = [path.split(".") for path in paths]
    names = []
    for own in parts:
        keep = 2 if own[-1] == "weight" or "lora" in own[-2:] else 1
        while keep < len(own) and sum(other[-keep:] == own[-keep:] for other in parts) > 1:
            keep += 1
        names.append(".".join(own[-keep:]))
    return names


def setting(value: Any) -> str:
    if value is None:
        return "default"
    return f"{value:.3g}" if isinstance(value, float) else value if isinstance(value, str) else json.dumps(value)


def trial_value(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}"


def behind(sweep: Mapping[str, Any], trial: Mapping[str, Any]) -> str:
    """The gap to the best trial on the rows or episodes that rank: at the end, or else at the last rung it reached."""
    rung = None if trial["value"] is not None else max(trial["rungs"], default=None)

    def value(one: Mapping[str, Any]) -> float | None:
        return None if one["state"] == "failed" else one["rungs"].get(rung) if rung else one["value"]

    if (own := value(trial)) is None:
        return ""
    best = max if is_maximized((rung and sweep["rung_metric"]) or sweep["metric"]) else min
    return trial_value(abs(own - best(found for one in sweep["trials"] if (found := value(one)) is not None)))


def fresh_value(sweep: Mapping[str, Any], trial: Mapping[str, Any]) -> str:
    """Only the winner and the job's own settings are measured on fresh data."""
    if (found := sweep["confirmation"]) and trial["number"] == sweep["best"]["number"]:
        return trial_value(found["value"])
    return trial_value(found["own"]["value"]) if found and trial["own_settings"] and found.get("own") else ""


def fresh_data(confirmation: Mapping[str, Any]) -> str:
    return f"{confirmation['count']:,} fresh {confirmation['unit']}"


def sweep_verdict(sweep: Mapping[str, Any]) -> list[str]:
    """Nothing until the winner is confirmed."""
    if not (found := sweep["confirmation"]):
        return []
    which = "every second one, which" if found["unit"].endswith("rows") else "which"
    fresh = f"{sweep['metric']} is {_with_interval(found)} on {fresh_data(found)}, {which} no ranking used"
    before = "" if found.get("before") is None else f" Before the stage it was {trial_value(found['before'])} on them."
    sentences = [f"Trial {sweep['best']['number']} won: its {fresh}.{before}"]
    if found["lead"]:
        theirs = f"they give {trial_value(found['own']['value'])}, and its lead is {_with_interval(found['lead'])}"
        sentences.append(f"{_VERDICTS[found['verdict']]}: {theirs}.")
    elif found["verdict"] == "own settings won":
        sentences.append("These are the job's own settings: the search found nothing better.")
    return sentences


def _with_interval(found: Mapping[str, Any]) -> str:
    if found["low"] is None:
        return f"{trial_value(found['value']) or 'unknown'} (too few for an interval)"
    return f"{found['value']:.4f} (95% interval {found['low']:.4f} to {found['high']:.4f})"

"""Which of a run's models drove the same held-out worlds."""

from collections.abc import Iterable, Mapping
from typing import Any

Results = dict[str, dict[str, Any]]


def drivers_by_worlds(stages: Iterable[tuple[str, str | None, Mapping[str, Any]]]) -> list[Results]:
    """From each stage's name, parent and record. Scores on different worlds can't be compared, so they stand apart."""
    by_worlds: dict[str, Results] = {}
    for name, parent, record in stages:
        if after := record.get("driving"):
            worlds = after.get("scripted") or {task: figures["episodes"] for task, figures in after["tasks"].items()}
            models = by_worlds.setdefault(str(worlds), {})
            models.setdefault(model_after(parent), record["driving_before"])
            models[model_after(name)] = after
    return list(by_worlds.values())


def model_after(stage: str | None) -> str:
    return "base model" if stage in (None, "model") else f"after {stage}"


def scripted_of(models: Results) -> Results:
    """The scripted driver on the same worlds, where the environment has one."""
    scripted = [*models.values()][-1].get("scripted")
    return {f"scripted ({scripted['driver']})": scripted} if scripted else {}

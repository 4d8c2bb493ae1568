"""Episode evaluation: a policy's scores over whole episodes, on worlds that no training row comes from."""

from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from raytune_ft.core.pools import Pool
from raytune_ft.envs.episodes import State
from raytune_ft.envs.seeds import fresh_seeds, held_out_seeds
from raytune_ft.envs.settings import ANSWER_TOKENS, EnvEval
from raytune_ft.rollouts.loop import Sampler, play, scripted
from raytune_ft.rollouts.trajectory import Completion, Trajectory

_REPLAYS_PER_TASK = 2


def answer_tokens(settings: EnvEval) -> int:
    """The limit to make the sampler with."""
    return settings.max_answer_tokens or ANSWER_TOKENS


def evaluate_episodes(
    sampler: Sampler,
    pool: Pool,
    settings: EnvEval,
    fresh: bool = False,
    *,
    replays: bool = False,
    on_turn: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """With `replays`, the result keeps each task's first episodes, if the environment can draw them.

    `on_turn` may raise, to stop a long evaluation.
    """
    [description] = pool.submit("describe", [settings.env]).result()
    driver = description.choose_driver(settings.driver)
    seeds = (fresh_seeds if fresh else held_out_seeds)(settings.episodes)
    starts = [State(task=task, seed=seed, answers=[]) for task in description.tasks for seed in seeds]

    def by_task(policy: Sampler, driver: str | None = None) -> dict[str, list[Trajectory]]:
        episodes = play(policy, pool, settings.env, starts, settings, driver)
        return {task: episodes[at * len(seeds) :][: len(seeds)] for at, task in enumerate(description.tasks)}

    def stoppable(waiting: Sequence[Trajectory]) -> Sequence[Completion | str]:
        on_turn()
        return sampler(waiting)

    rollouts = {"policy": by_task(stoppable)}
    result = _metrics(rollouts["policy"])
    if note := _explain(result["cut_short"], len(starts), settings):
        result["note"] = note
    if driver:
        rollouts["scripted"] = by_task(scripted(), driver)
        result["scripted"] = {"driver": driver} | _metrics(rollouts["scripted"])
    if replays and description.draws:
        result["replays"] = {
            who: [each.replay() for own in tasks.values() for each in own[:_REPLAYS_PER_TASK]]
            for who, tasks in rollouts.items()
        }
    return result


def record_episode(sampler: Sampler | None, pool: Pool, settings: EnvEval, task: str, seed: int) -> dict[str, Any]:
    """One episode's replay, as an evaluation keeps it. Without a sampler, the scripted `settings.driver` plays."""
    start, driver = State(task=task, seed=seed, answers=[]), None if sampler else settings.driver
    [episode] = play(sampler or scripted(), pool, settings.env, [start], settings, driver)
    return episode.replay()


def without_replays(record: dict[str, Any]) -> dict[str, Any]:
    """A stage's record for printing: the answers of whole episodes would bury its metrics."""
    return {
        key: without_replays(value) if isinstance(value, dict) else value
        for key, value in record.items()
        if not (key == "replays" and "tasks" in record)
    }


def _metrics(by_task: dict[str, list[Trajectory]]) -> dict[str, Any]:
    tasks = {task: _summary(own) | {"scores": [each.outcome.score for each in own]} for task, own in by_task.items()}
    return _summary([each for own in by_task.values() for each in own]) | {"tasks": tasks}


def _summary(episodes: list[Trajectory]) -> dict[str, Any]:
    answers, outcomes = sum(len(each.steps) for each in episodes), [each.outcome for each in episodes]
    return {
        "score": fmean(each.score for each in outcomes),
        "valid": sum(each.valid for each in outcomes) / max(answers, 1),
        "arrived": sum(each.arrived for each in outcomes),
        "episodes": len(episodes),
        "answers": answers,
        "cut_short": dict(Counter(each.cut_short for each in outcomes if each.cut_short)),
    }


def _explain(cut_short: dict[str, int], episodes: int, settings: EnvEval) -> str | None:
    if not cut_short:
        return None
    reasons = {
        "invalid": f"after {settings.max_invalid} invalid answers in a row",
        "stalled": f"after {settings.patience} steps without progress",
        "max_steps": f"at step {settings.max_steps}",
    }
    counts = ", ".join(f"{count} {reasons[reason]}" for reason, count in cut_short.items())
    return (
        f"{sum(cut_short.values())} of {episodes} episodes were cut short ({counts}). "
        "They ran to their end with no further action, and were scored as they ended."
    )

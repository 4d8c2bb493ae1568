"""Scores a policy by whole episodes, on worlds that no training row comes from."""

from collections import Counter
from collections.abc import Callable
from statistics import fmean
from typing import Any

from raytune_ft.core.errors import RunError
from raytune_ft.core.pools import Pool
from raytune_ft.envs.episodes import State
from raytune_ft.envs.interface import Messages
from raytune_ft.envs.playing import Played, play
from raytune_ft.envs.seeds import fresh_seeds, held_out_seeds
from raytune_ft.envs.settings import ANSWER_TOKENS, EnvEval

Policy = Callable[[list[Messages]], list[str]]
_REPLAYS_PER_TASK = 2


def policy_of(
    answer: Callable[[Any, int], list[str]], settings: EnvEval, on_turn: Callable[[], None] = lambda: None
) -> Policy:
    """From an Answerer. `on_turn` may raise, to stop a long evaluation."""

    def policy(prompts: list[Messages]) -> list[str]:
        on_turn()
        return answer(prompts, settings.max_answer_tokens or ANSWER_TOKENS)

    return policy


def drive(
    policy: Policy, pool: Pool, settings: EnvEval, fresh: bool = False, *, replays: bool = False
) -> dict[str, Any]:
    """An episode that is cut short still runs to its end and gets its real score, but with no more actions.

    With `replays`, the result keeps the answers of the built-in rover's first episodes, so that they can be drawn.
    """
    [description] = pool.submit("describe", [settings.env]).result()
    driver = description.choose_driver(settings.driver)
    seeds = (fresh_seeds if fresh else held_out_seeds)(settings.episodes)
    worlds = [(task, seed) for task in description.tasks for seed in seeds]
    played = {"policy": _play(policy, pool, settings, worlds)}
    result = _figures(played["policy"])
    if note := _explain(result["cut_short"], len(worlds), settings):
        result["note"] = note
    if driver:
        played["scripted"] = _play(None, pool, settings, worlds, driver)
        result["scripted"] = {"driver": driver} | _figures(played["scripted"])
    if replays and settings.env.use == "rover" and not settings.env.options.get("url"):  # a server has its own worlds
        result["replays"] = {
            who: [_replay(each) for each in drives if each.start["seed"] in seeds[:_REPLAYS_PER_TASK]]
            for who, drives in played.items()
        }
    return result


def drive_once(policy: Policy | None, pool: Pool, settings: EnvEval, task: str, seed: int) -> dict[str, Any]:
    """One episode, as `drive` would play and keep it. Without a policy, the scripted `settings.driver` plays."""
    [played] = _play(policy, pool, settings, [(task, seed)], None if policy else settings.driver)
    return _replay(played)


def without_replays(record: dict[str, Any]) -> dict[str, Any]:
    """A stage's record for printing: the answers of whole episodes would bury its metrics."""
    return {
        key: without_replays(value) if isinstance(value, dict) else value
        for key, value in record.items()
        if not (key == "replays" and "tasks" in record)
    }


def _play(
    policy: Policy | None, pool: Pool, settings: EnvEval, worlds: list[tuple[str, int]], driver: str | None = None
) -> list[Played]:
    def ask(waiting: list[Played]) -> list[str]:
        if policy is None:
            return [each.suggestion or "" for each in waiting]
        answers = policy([each.turns[-1].prompt for each in waiting])
        if len(answers) != len(waiting):
            raise RunError(f"the policy gave {len(answers)} answers to {len(waiting)} prompts")
        return answers

    starts = [State(task=task, seed=seed, answers=[]) for task, seed in worlds]
    return play(ask, lambda requests: pool.submit("advance", requests).result(), settings.env, starts, settings, driver)


def _replay(episode: Played) -> dict[str, Any]:
    return {**episode.start, "answers": episode.answers, "score": episode.score, "cut_short": episode.cut_short}


def _figures(drives: list[Played]) -> dict[str, Any]:
    tasks = dict.fromkeys(each.start["task"] for each in drives)
    by_task = {task: [each for each in drives if each.start["task"] == task] for task in tasks}
    return _summary(drives) | {
        "tasks": {task: _summary(own) | {"scores": [each.score for each in own]} for task, own in by_task.items()}
    }


def _summary(drives: list[Played]) -> dict[str, Any]:
    answers = sum(len(each.answers) for each in drives)
    return {
        "score": fmean(each.score for each in drives),
        "valid": sum(each.valid for each in drives) / max(answers, 1),
        "arrived": sum(each.arrived for each in drives),
        "episodes": len(drives),
        "answers": answers,
        "cut_short": dict(Counter(each.cut_short for each in drives if each.cut_short)),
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

"""Scores a policy by whole episodes, on worlds that no training row comes from."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

from raytune_ft.core.errors import RunError
from raytune_ft.core.pools import Pool
from raytune_ft.envs.episodes import State
from raytune_ft.envs.interface import Messages, Turn
from raytune_ft.envs.seeds import fresh_seeds, held_out_seeds
from raytune_ft.envs.service import Advance, Reached
from raytune_ft.envs.settings import EnvEval

Policy = Callable[[list[Messages]], list[str]]
_REPLAYS_PER_TASK = 2


@dataclass
class _Drive:
    state: State
    valid: int = 0
    invalid_in_a_row: int = 0
    stalled_for: int = 0
    cut_short: str | None = None
    score: float = 0.0
    arrived: bool = False

    def note(self, turn: Turn, settings: EnvEval) -> None:
        steps = len(self.state["answers"])
        if steps and not self.cut_short:
            self.valid += bool(turn.valid)
            self.invalid_in_a_row = 0 if turn.valid else self.invalid_in_a_row + 1
            self.stalled_for = 0 if turn.progressed else self.stalled_for + 1
        if turn.done:
            assert turn.score is not None
            self.score, self.arrived = turn.score, bool(turn.arrived)
        elif self.invalid_in_a_row == settings.max_invalid:
            self.cut_short = "invalid"
        elif self.stalled_for == settings.patience:
            self.cut_short = "stalled"
        elif steps == settings.max_steps:
            self.cut_short = "max_steps"

    def replay(self) -> dict[str, Any]:
        return {**self.state, "score": self.score, "cut_short": self.cut_short}


def policy_of(
    answer: Callable[[Any, int], list[str]], settings: EnvEval, on_turn: Callable[[], None] = lambda: None
) -> Policy:
    """From an Answerer. `on_turn` may raise, to stop a long evaluation."""

    def policy(prompts: list[Messages]) -> list[str]:
        on_turn()
        return answer(prompts, settings.max_answer_tokens)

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
    played = {"policy": _play(partial(_ask_policy, policy), pool, settings, worlds)}
    result = _figures(played["policy"])
    if note := _explain(result["cut_short"], len(worlds), settings):
        result["note"] = note
    if driver:
        played["scripted"] = _play(_ask_driver, pool, settings, worlds, driver)
        result["scripted"] = {"driver": driver} | _figures(played["scripted"])
    if replays and settings.env.use == "rover" and not settings.env.options.get("url"):  # a server has its own worlds
        result["replays"] = {
            who: [each.replay() for each in drives if each.state["seed"] in seeds[:_REPLAYS_PER_TASK]]
            for who, drives in played.items()
        }
    return result


def drive_once(policy: Policy | None, pool: Pool, settings: EnvEval, task: str, seed: int) -> dict[str, Any]:
    """One episode, as `drive` would play and keep it. Without a policy, the scripted `settings.driver` plays."""
    ask = partial(_ask_policy, policy) if policy else _ask_driver
    [played] = _play(ask, pool, settings, [(task, seed)], None if policy else settings.driver)
    return played.replay()


def without_replays(record: dict[str, Any]) -> dict[str, Any]:
    """A stage's record for printing: the answers of whole episodes would bury its figures."""
    return {
        key: without_replays(value) if isinstance(value, dict) else value
        for key, value in record.items()
        if not (key == "replays" and "tasks" in record)
    }


def _ask_policy(policy: Policy, reached: list[Reached]) -> list[str]:
    answers = policy([each.turn.prompt for each in reached])
    if len(answers) != len(reached):
        raise RunError(f"the policy gave {len(answers)} answers to {len(reached)} prompts")
    return answers


def _ask_driver(reached: list[Reached]) -> list[str]:
    return [each.suggestion or "" for each in reached]


def _play(
    ask: Callable[[list[Reached]], list[str]],
    pool: Pool,
    settings: EnvEval,
    worlds: list[tuple[str, int]],
    driver: str | None = None,
) -> list[_Drive]:
    live = drives = [_Drive({"task": task, "seed": seed, "answers": []}) for task, seed in worlds]
    while live:
        requests = [Advance(settings.env, each.state, each.cut_short is not None, driver) for each in live]
        results = list(zip(live, pool.submit("advance", requests).result(), strict=True))
        for each, reached in results:
            each.note(reached.turn, settings)
        live = [each for each, reached in results if not reached.turn.done]
        if waiting := [(each, reached) for each, reached in results if not (reached.turn.done or each.cut_short)]:
            for (each, _), answer in zip(waiting, ask([reached for _, reached in waiting]), strict=True):
                each.state["answers"].append(answer)
    return drives


def _figures(drives: list[_Drive]) -> dict[str, Any]:
    tasks = dict.fromkeys(each.state["task"] for each in drives)
    by_task = {task: [each for each in drives if each.state["task"] == task] for task in tasks}
    return _summary(drives) | {
        "tasks": {task: _summary(own) | {"scores": [each.score for each in own]} for task, own in by_task.items()}
    }


def _summary(drives: list[_Drive]) -> dict[str, Any]:
    answers = sum(len(each.state["answers"]) for each in drives)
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

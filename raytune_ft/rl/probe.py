"""Will GRPO learn here? What the starting model's groups of answers say, and what to change."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch

from raytune_ft.rewards.base import Row
from raytune_ft.rewards.settings import RewardSpec
from raytune_ft.rewards.user_function import Scores
from raytune_ft.rl.scoring import signal_metrics, with_gaps_filled

_MOST_WITHOUT_SIGNAL = 0.5  # of the groups, before it is worth changing something
_NOTABLE_SHARE = 0.2  # of the answers
_GROUPS_EXPLAINED = 8
_ADVICE = {
    "solved": "the model is already right, so there is nothing to gain: use harder prompts",
    "failed": "the model is never right. Show good answers in an sft stage first, add easier prompts or a reward for "
    "partial credit, or raise num_generations",
    "alike": "all the answers are the same text. Raise train.temperature, or shorten the sft stage before it",
    "unknown": "the answers differ, and the rewards don't tell them apart. Check the rewards with `rewards score`; if "
    "the model is never right, show good answers in an sft stage first",
}


@dataclass(frozen=True)
class SampledGroup:
    row: Row
    answers: list[str]
    cut_off: list[bool]
    scores: dict[str, Scores]


# Says whether a group's answers are as good as a known good one. None where no such answer is known.
IsSolved = Callable[[SampledGroup], bool | None]


def summarise(
    groups: Sequence[SampledGroup], rewards: Mapping[str, RewardSpec], train: Any, is_solved: IsSolved
) -> dict[str, Any]:
    """One stage's part of `rewards probe --json`. `train` is the stage's."""
    given = [list(zip(*(group.scores[name] for name in rewards), strict=True)) for group in groups]
    scores = torch.tensor([[[math.nan if one is None else one for one in row] for row in rows] for rows in given])
    each_alone = train.get("multi_objective_aggregation") == "normalize_then_sum"
    weights = torch.tensor([float(reward.weight) for reward in rewards.values()])
    silent = [
        group
        for group, own in zip(groups, scores if each_alone else with_gaps_filled(scores), strict=True)
        if signal_metrics(own[None], weights, list(rewards), "none", each_alone)["no_signal_share"]
    ]
    found: dict[str, Any] = {
        "groups": len(groups),
        "answers_per_group": len(groups[0].answers),
        "no_signal_share": len(silent) / len(groups),
        "cut_off_share": fmean(cut for group in groups for cut in group.cut_off),
        "rewards": {name: _of_one_reward([each.scores[name] for each in groups], rewards[name]) for name in rewards},
    }
    advice = list(_advice(found, silent, rewards, train.get("max_completion_length", 512), is_solved))
    return found | {"verdict": _verdict(len(groups) - len(silent), len(groups)), "advice": advice}


def _of_one_reward(groups: list[Scores], reward: RewardSpec) -> dict[str, float | None]:
    scored = [own for scores in groups if (own := [score for score in scores if score is not None])]
    best = min if reward.weight < 0 else max
    return {
        "mean": fmean(score for own in scored for score in own) if scored else None,
        "best_of_group": fmean(map(best, scored)) if scored else None,
        "no_signal_share": 1 - sum(len(set(own)) > 1 for own in scored) / len(groups),
        "missing_share": 1 - sum(map(len, scored)) / sum(map(len, groups)),
    }


def _verdict(varied: int, groups: int) -> str:
    if not varied:
        return f"GRPO has nothing to learn from: in each of {groups} groups, all answers got the same reward."
    enough = varied / groups >= 1 - _MOST_WITHOUT_SIGNAL
    outlook = "GRPO has something to learn from" if enough else "GRPO would learn slowly"
    return f"{outlook}: in {varied} of {groups} groups, some answers scored better than others."


def _advice(
    found: dict[str, Any],
    silent: list[SampledGroup],
    rewards: Mapping[str, RewardSpec],
    limit: int,
    is_solved: IsSolved,
) -> Iterator[str]:
    if found["cut_off_share"] >= _NOTABLE_SHARE:
        yield (
            f"{found['cut_off_share']:.0%} of the answers were cut off. Raise train.max_completion_length (now "
            f"{limit}), or teach shorter answers in an sft stage first."
        )
    if found["no_signal_share"] > _MOST_WITHOUT_SIGNAL:
        causes = Counter(_cause(group, is_solved(group)) for group in silent[:_GROUPS_EXPLAINED])
        for cause, count in causes.most_common():
            how_many = "the" if len(causes) == 1 else "most" if count > causes.total() / 2 else "some"
            yield f"In {how_many} groups without a signal, {_ADVICE[cause]}."
    for name, own in found["rewards"].items():
        if own["missing_share"] >= _NOTABLE_SHARE:
            yield f"Reward '{name}' gave no score to {own['missing_share']:.0%} of the answers; check its options."
        elif own["no_signal_share"] == 1 > found["no_signal_share"] and rewards[name].weight:
            yield (
                f"Reward '{name}' never told two answers of a group apart (its mean is {own['mean']:.3g}), so for now "
                "it teaches nothing."
            )


def _cause(group: SampledGroup, is_solved: bool | None) -> str:
    if is_solved:
        return "solved"
    if len(set(group.answers)) == 1:
        return "alike"
    return "unknown" if is_solved is None else "failed"

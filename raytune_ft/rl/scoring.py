"""Rewards for a round: scored in complete groups however those are spread over the workers, and their metrics."""

import json
import math
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import nanstd

from raytune_ft.core.errors import InputError, RunError
from raytune_ft.core.files import append_row, read_rows
from raytune_ft.core.pools import InProcessPool
from raytune_ft.envs.settings import EnvSpec
from raytune_ft.models.tokenizers import stop_token_ids
from raytune_ft.rewards.audit import PADDING, good_answer
from raytune_ft.rewards.base import Row
from raytune_ft.rewards.service import score_groups
from raytune_ft.rewards.settings import RewardSpec
from raytune_ft.rewards.user_function import Scores
from raytune_ft.rl.checking import encoder_of
from raytune_ft.rl.diagnostics import ConstantRewards, Finding, finding
from raytune_ft.rl.early_scoring import EarlyScoring
from raytune_ft.rollouts.samplers import answer_text
from raytune_ft.rollouts.trajectory import CONVERSATION, Trajectory
from raytune_ft.training import ranks
from raytune_ft.training.stage import TrainerParts

_JUNK = ["", PADDING * 5]
_EQUAL = 1e-6
_TRL_EPSILON = 1e-4
_BEST_AT_ONCE = ("judge", "reward_model")  # a call takes about as long for one group as for all

OnDone = Callable[..., None]  # of an answer's place in this worker's share, its ids, and its trajectory with tools


@dataclass(frozen=True)
class _Answer:
    row: Row
    text: str
    ids: list[int]
    shown: dict[str, Any] = field(default_factory=dict)  # in samples.jsonl, beside the text


class RoundScorer:
    """TRL asks each worker for one reward after another, on its own answers. The scorers get one call for it all."""

    def __init__(
        self, parts: TrainerParts, rewards: Mapping[str, RewardSpec], env: EnvSpec | None, exempt: Collection[str]
    ) -> None:
        self._context, self.rewards, self._env = parts.context, rewards, env
        self._arguments = parts.arguments
        self._size, self._round = parts.arguments.num_generations, parts.schedule.round
        self.metrics: dict[str, float] = {}  # of the last round
        self._encode = encoder_of(parts.tokenizer)
        self._decode = partial(answer_text, parts.tokenizer, stop_ids=stop_token_ids(parts.model, parts.tokenizer))
        self._completions: list[str] | None = None
        self._scores: dict[str, Scores] = {}
        self._early: EarlyScoring[_Answer, dict[str, Scores]] | None = None
        rounds = parts.schedule.steps // self._round.steps
        self._constant = ConstantRewards(rewards, exempt, rounds, answers=self._round.rows * self._size)
        if self._context.rank == 0:
            self._constant.see_earlier(read_rows(self._context.task.folder.metrics))

    def expect(self, rows: list[str], trainer_state: Any) -> OnDone | None:
        """For a worker that is about to answer these rows. None where scoring can't overlap with generation."""
        is_here = isinstance(self._context.scorers, InProcessPool)
        if is_here or any(reward.use in _BEST_AT_ONCE for reward in self.rewards.values()):
            return None
        early = self._early = EarlyScoring(partial(self._submit, state=_state(trainer_state)), self._size, len(rows))
        first = self._context.rank * len(rows)
        return lambda at, ids, with_tools=None: early.add(first + at, self._answer(rows[at], ids, with_tools))

    def scores(
        self, completions: list[str], completion_ids: list[list[int]], row: list[str], trainer_state: Any, **more: Any
    ) -> dict[str, Scores]:
        if completions is not self._completions:
            share = list(map(self._answer, row, completion_ids, more.get("trajectory", repeat(None))))
            shares, early = zip(*ranks.from_all((share, self._early.results() if self._early else {})), strict=True)
            answers, self._early = [answer for share in shares for answer in share], None
            scored = ranks.on_first(lambda: self._score(answers, early, _state(trainer_state)))
            if isinstance(scored, Exception):
                raise scored
            start = sum(map(len, shares[: self._context.rank]))
            own = self._measured(scored)[start : start + len(completions)]
            self._scores = dict(zip(self.rewards, own.T.tolist(), strict=True))
            self._completions = completions
        return self._scores

    def _answer(self, row: str, ids: list[int], with_tools: Trajectory | None) -> _Answer:
        if with_tools is None or with_tools.conversation is None:
            return _Answer(json.loads(row), self._decode(ids), ids)
        shown = {"messages": with_tools.conversation.turns, "cut_short": with_tools.outcome.cut_short}
        return _Answer(json.loads(row) | with_tools.columns, with_tools.answer, ids, shown)

    def _measured(self, scored: dict[str, Scores]) -> Tensor:
        """Notes the round's metrics, and gives its scores as TRL should have them: [answers, rewards]."""
        given = [
            [math.nan if score is None else score for score in scores] for scores in zip(*scored.values(), strict=True)
        ]
        scores = torch.tensor(given, dtype=torch.float32).view(-1, self._size, len(scored))
        for name, column in zip(scored, scores.flatten(0, 1).T, strict=True):
            if (missing := column.isnan()).any():  # TRL's mean would be of the scores filled in
                self.metrics |= {
                    f"rewards/{name}/mean": column[~missing].mean().item(),
                    f"rewards/{name}/std": nanstd(column).item(),
                    f"rewards/{name}/missing_share": int(missing.sum()) / len(column),
                }
        each_alone = self._arguments.multi_objective_aggregation == "normalize_then_sum"
        if not each_alone:  # which leaves a missing score out by itself
            scores = with_gaps_filled(scores)
        weights = torch.tensor(self._arguments.reward_weights, dtype=torch.float32)
        self.metrics |= signal_metrics(scores, weights, list(scored), self._arguments.scale_rewards, each_alone)
        return scores.flatten(0, 1)

    def _score(self, answers: list[_Answer], early: Any, state: dict[str, Any]) -> dict[str, Scores] | Exception:
        """A failure is handed to every worker, or the others would wait for this one."""
        if failures := [each for each in early if isinstance(each, Exception)]:
            return failures[0]
        groups = [answers[start : start + self._size] for start in range(0, len(answers), self._size)]
        step, known = state["global_step"], {number: one for each in early for number, one in each.items()}
        try:
            others = iter(self._submit([each for at, each in enumerate(groups) if at not in known], state).result())
            scored = [known[at] if at in known else next(others) for at in range(len(groups))]
            self._keep_sample(step + 1, groups[0], scored[0])
            probe = partial(self._probe, answers[0].row, answers[0].text, state)
            self._constant.see(step // self._round.steps + 1, scored, probe)
        except (InputError, RunError) as error:
            return error
        return {name: [score for group in scored for score in group[name]] for name in self.rewards}

    def _submit(self, groups: list[list[_Answer]], state: dict[str, Any]) -> Future[list[dict[str, Scores]]]:
        return score_groups(self._context.scorers, self.rewards, self._env, list(map(_group, groups)), state)

    def _probe(self, row: Row, answer: str, state: dict[str, Any], name: str) -> Finding:
        reward, good = self.rewards[name], good_answer(row, self._env, self.rewards)
        answers = [answer, *_JUNK, good or answer]
        group = (row, answers, list(map(self._encode, answers)))
        found: Finding = "unknown"
        with suppress(RunError):  # on answers that the model never gave
            [scores] = score_groups(self._context.scorers, {name: reward}, self._env, [group], state).result()
            own, *junk, best = scores[name]
            found = finding(reward.weight, own, junk, best)
        if CONVERSATION in row and found == "pays for anything":  # it may be paying for the calls, which stayed
            return "saturated"
        # A reward for an episode's outcome is the same whatever answer is put to it.
        return "sparse" if "episode" in row and found != "saturated" else found

    def _keep_sample(self, step: int, group: list[_Answer], scores: Mapping[str, Any]) -> None:
        answers = [
            {"completion": each.text, "rewards": {name: scores[name][at] for name in scores}} | each.shown
            for at, each in enumerate(group)
        ]
        sample = {"step": step, "prompt": group[0].row["prompt"], "answers": answers}
        append_row(self._context.task.folder.samples, sample)


def _state(trainer_state: Any) -> dict[str, Any]:
    return {key: getattr(trainer_state, key) for key in ("global_step", "max_steps", "epoch")}


def _group(answers: list[_Answer]) -> tuple[Row | list[Row], list[str], list[list[int]]]:
    rows = [each.row for each in answers]
    given = rows[0] if all(row == rows[0] for row in rows) else rows
    return given, [each.text for each in answers], [each.ids for each in answers]


def with_gaps_filled(scores: Tensor) -> Tensor:
    """TRL would count one reward's NaN as 0, and rank the answer by that. Its group's mean moves it neither way.

    `scores` is [groups, answers, rewards]. An answer that no reward scored stays so, and TRL leaves it out.
    """
    usual = scores.nanmean(1, keepdim=True)
    usual = usual.where(~usual.isnan(), scores.nanmean((0, 1), keepdim=True))
    return scores.where(~scores.isnan() | scores.isnan().all(2, keepdim=True), usual)


def signal_metrics(scores: Tensor, weights: Tensor, names: list[str], scale: str, each_alone: bool) -> dict[str, float]:
    """`scores` is [groups, answers, rewards], with NaN where a reward doesn't apply.

    The advantage is a sum of one part for each reward, made here as TRL makes it. A reward's share is its part's size
    over all the parts' sizes. `each_alone` is TRL's `normalize_then_sum`.
    """
    unscored = scores.isnan().all(2, keepdim=True)
    counted = scores if each_alone else scores.nan_to_num().masked_fill(unscored, torch.nan)
    centred = counted - counted.nanmean(1, keepdim=True)
    parts = (weights * centred / (_deviation(centred) + _TRL_EPSILON if each_alone else 1)).nan_to_num()
    silent = parts.sum(2).abs().amax(1) < _EQUAL
    if scale == "group" and not each_alone:
        parts = parts / (_deviation(parts.sum(2, keepdim=True).masked_fill(unscored, torch.nan)) + _TRL_EPSILON)
    metrics = {"no_signal_share": silent.float().mean().item()}
    sizes = parts[~silent].nan_to_num().abs().sum((0, 1))
    if sizes.sum() > 0:
        shares = (sizes / sizes.sum()).tolist()
        metrics |= {f"rewards/{name}/advantage_share": share for name, share in zip(names, shares, strict=True)}
    return metrics


def _deviation(centred: Tensor) -> Tensor:
    count = (~centred.isnan()).sum(1, keepdim=True)
    return (centred.square().nansum(1, keepdim=True) / (count - 1)).sqrt()

"""Scores a round's answers in whole groups, however they are spread over the workers."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from raytune_ft.core.errors import InputError, RunError
from raytune_ft.core.files import append_row, read_rows
from raytune_ft.envs.settings import EnvSpec
from raytune_ft.models.tokenizers import stop_token_ids
from raytune_ft.rewards.audit import PADDING, good_answer
from raytune_ft.rewards.base import Row
from raytune_ft.rewards.service import score_groups
from raytune_ft.rewards.settings import RewardSpec
from raytune_ft.rewards.user_function import Scores
from raytune_ft.rl.answers import answer_text
from raytune_ft.rl.checking import encoder_of
from raytune_ft.rl.constant_rewards import ConstantRewards, Finding, finding
from raytune_ft.training import ranks
from raytune_ft.training.stage import TrainerParts

_JUNK = ["", PADDING * 5]


class RoundScorer:
    """TRL asks each worker for one reward after another, on its own answers. The scorers get one call for it all."""

    def __init__(
        self, parts: TrainerParts, rewards: Mapping[str, RewardSpec], env: EnvSpec | None, exempt: Collection[str]
    ) -> None:
        self._context, self._rewards, self._env = parts.context, rewards, env
        self._size, self._round = parts.arguments.num_generations, parts.schedule.round
        self._encode = encoder_of(parts.tokenizer)
        self._decode = partial(answer_text, parts.tokenizer, stop_ids=stop_token_ids(parts.model, parts.tokenizer))
        self._completions: list[str] | None = None
        self._scores: dict[str, Scores] = {}
        rounds = parts.schedule.steps // self._round.steps
        self._constant = ConstantRewards(rewards, exempt, rounds, answers=self._round.rows * self._size)
        if self._context.rank == 0:
            self._constant.see_earlier(read_rows(self._context.task.folder.metrics))

    def scores(
        self, completions: list[str], completion_ids: list[list[int]], row: list[str], trainer_state: Any, **_: Any
    ) -> dict[str, Scores]:
        if completions is not self._completions:
            shares = ranks.from_all(list(zip(row, map(self._decode, completion_ids), completion_ids, strict=True)))
            state = {key: getattr(trainer_state, key) for key in ("global_step", "max_steps", "epoch")}
            scored = ranks.on_first(lambda: self._score([answer for share in shares for answer in share], state))
            if isinstance(scored, Exception):
                raise scored
            start = sum(map(len, shares[: self._context.rank]))
            self._scores = {name: scores[start : start + len(completions)] for name, scores in scored.items()}
            self._completions = completions
        return self._scores

    def _score(self, answers: list[tuple[str, str, list[int]]], state: dict[str, Any]) -> dict[str, Scores] | Exception:
        """A failure is handed to every worker, or the others would wait for this one."""
        groups = []
        for start in range(0, len(answers), self._size):
            rows, texts, ids = zip(*answers[start : start + self._size], strict=True)
            given = json.loads(rows[0]) if len(set(rows)) == 1 else list(map(json.loads, rows))
            groups.append((given, list(texts), list(ids)))
        step, (first_row, first_answer, _) = state["global_step"], answers[0]
        try:
            scored = score_groups(self._context.scorers, self._rewards, self._env, groups, state).result()
            self._keep_sample(step + 1, json.loads(first_row)["prompt"], groups[0][1], scored[0])
            probe = partial(self._probe, json.loads(first_row), first_answer, state)
            self._constant.see(step // self._round.steps + 1, scored, probe)
        except (InputError, RunError) as error:
            return error
        return {name: [score for group in scored for score in group[name]] for name in self._rewards}

    def _probe(self, row: Row, answer: str, state: dict[str, Any], name: str) -> Finding:
        reward, good = self._rewards[name], good_answer(row, self._env, self._rewards)
        answers = [answer, *_JUNK, good or answer]
        group = (row, answers, list(map(self._encode, answers)))
        found: Finding = "unknown"
        with suppress(RunError):  # on answers that the model never gave
            [scores] = score_groups(self._context.scorers, {name: reward}, self._env, [group], state).result()
            own, *junk, best = scores[name]
            found = finding(reward.weight, own, junk, best)
        # A reward for an episode's outcome is the same whatever answer is put to it.
        return "sparse" if "episode" in row and found != "saturated" else found

    def _keep_sample(self, step: int, prompt: Any, completions: list[str], scores: Mapping[str, Any]) -> None:
        answers = [
            {"completion": text, "rewards": {name: scores[name][at] for name in scores}}
            for at, text in enumerate(completions)
        ]
        append_row(self._context.task.folder.samples, {"step": step, "prompt": prompt, "answers": answers})

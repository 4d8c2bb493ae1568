"""A stage's task scores: greedy answers to its validation rows, scored by its held-out rewards."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

from raytune_ft.core.errors import InputError, RunError
from raytune_ft.core.files import write_atomically
from raytune_ft.data.prepare import Prepared
from raytune_ft.data.prompt_rows import PromptEncoder
from raytune_ft.evaluation.answers import (
    Answer,
    ScoredAnswer,
    answer_rows,
    check_rewards,
    fitted_to,
    prompt_of,
    score_answers,
)
from raytune_ft.evaluation.settings import ROW_ANSWER_TOKENS
from raytune_ft.rollouts.samplers import ModelSampler
from raytune_ft.stage.base import StageContext
from raytune_ft.stage.folder import FORMAT
from raytune_ft.stage.records import jsonable
from raytune_ft.training import ranks
from raytune_ft.training.evaluation_cache import EvaluationCache
from raytune_ft.training.stage import TrainingStage

_ROWS_TRIED = 3


class TaskScores:
    def __init__(self, stage: TrainingStage, prepared: Prepared, tokenizer: Any, context: StageContext) -> None:
        self._stage, self._tokenizer, self._context = stage, tokenizer, context
        self._rows = prepared.prompt_rows()
        if not self._rows:
            raise InputError(
                "eval.rewards scores answers to prompts, and the validation rows are plain text. Give them a `prompt` "
                "and an `answer` beside their text, or leave it out and go by the loss"
            )
        self._rewards = fitted_to(stage.held_out_rewards, self._rows, stage.kind)
        self._encode = PromptEncoder(tokenizer, stage.rendering_for(context.task))
        self.answer_tokens = stage.answer_limit or self._usual_limit()

    def _usual_limit(self) -> int:
        """Long enough for any reference answer."""
        if self._stage.data_kind == "mcq":
            return 1
        references = self._encode.renderer.encode([row.reference or "" for row in self._rows])
        return max(ROW_ANSWER_TOKENS, max(map(len, references)) * 3 // 2)

    def check(self) -> Iterator[str]:
        """Tries `eval.rewards` without a model: raises InputError, or gives warnings."""
        rewards, env = {name: self._rewards[name] for name in self._stage.eval_rewards}, self._stage.reward_env
        rows = self._rows[:_ROWS_TRIED]
        texts = [row.reference or "I think the answer is 42." for row in rows]
        tried = {name: reward for name, reward in rewards.items() if reward.use != "reward_model"}  # it needs weights
        answers = list(map(Answer, texts, self._encode.renderer.encode(texts)))
        try:
            with redirect_stdout(sys.stderr):  # a user's reward may print
                check_rewards(rewards, env, self._rows)
                scored = score_answers(self._context.scorers, tried, env, rows, answers)
        except (InputError, RunError) as error:
            raise InputError(f"eval.rewards: {error}") from error
        for name in tried:
            if all(each.reference is not None and each.rewards[name] == 0 for each in scored):
                yield (
                    f"eval.rewards.{name} gives 0 to the rows' own answers, such as {texts[0]!r:.60}. If it reads "
                    "another column than it should, set its `column`"
                )
        references = self._encode.renderer.encode([row.reference or "" for row in self._rows])
        if too_long := sum(len(ids) > self.answer_tokens for ids in references):
            yield (
                f"{too_long:,} of the {len(references):,} held-out rows have answers of over {self.answer_tokens} "
                "tokens, at which the model's are cut off; raise eval.max_answer_tokens"
            )

    def evaluate(
        self, model: Any, shares: int, cache: EvaluationCache, on_batch: Callable[[], None]
    ) -> list[ScoredAnswer]:
        """Every rank calls it, answers and scores one of `shares` parts of the rows, and gets them all."""
        context, mine = self._context, slice(self._context.rank % shares, None, shares)
        agent = self._stage.agent(self._tokenizer, context)
        if agent and shares == 1:  # every worker has every row, and no tool may be called twice
            agent.on_first = ranks.on_first

        def answers() -> list[dict[str, Any]]:
            sampler = ModelSampler(model, self._tokenizer, self.answer_tokens, fast=context.task.fast)
            own = answer_rows(sampler, self._rows[mine], self._encode, agent, lambda _: on_batch())
            return ranks.interleaved([vars(each) for each in own], shares)

        found = answers() if agent else cache.get(["answers", self._prompts(), self.answer_tokens], answers)
        own = [Answer(**each) for each in found[mine]]
        scored = score_answers(context.scorers, self._rewards, self._stage.reward_env, self._rows[mine], own)
        return ranks.interleaved(scored, shares)

    def keep_prompts(self) -> None:
        """For the export of this stage's model."""
        if not self._stage.agent(self._tokenizer, self._context):
            record = {"format": FORMAT, "rows": list(map(asdict, self._rows)), "ids": self._prompts()}
            write_atomically(self._context.task.folder.prompts, json.dumps(jsonable(record)))

    def _prompts(self) -> list[Any]:
        return [prompt_of(row, self._encode) for row in self._rows]

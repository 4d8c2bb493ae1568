"""Tries a grpo stage's rewards before anything is trained: on every row, in one real call, and against cheats."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from itertools import islice
from typing import TYPE_CHECKING, Any

from raytune_ft.core.errors import InputError, RunError
from raytune_ft.core.pools import InProcessPool, Pool
from raytune_ft.envs.service import Simulators
from raytune_ft.envs.settings import EnvData
from raytune_ft.rewards.audit import ROWS, WORLDS, Audit, Encode, NoGoodAnswer, audit, audit_episodes, good_answer
from raytune_ft.rewards.base import Row
from raytune_ft.rewards.env_return import check_state
from raytune_ft.rewards.service import row_checker, score_groups
from raytune_ft.stage.base import StageContext

if TYPE_CHECKING:
    from raytune_ft.algorithms.grpo import GrpoStage

_SOME_OUTCOME = {"episode": {"score": 0.0, "arrived": False, "steps": 1}}
_SOME_ANSWER = "I think the answer is 42."


def check_rewards(stage: GrpoStage, context: StageContext) -> str:
    """Raises InputError, or says how the audit went. A reward model's weights aren't loaded."""
    encode = _encoder(context)
    with redirect_stdout(sys.stderr):  # a user's reward may print
        check = row_checker(stage.rewards, stage.env)
        for given in (stage.data, stage.validation):
            for number, (where, row) in enumerate(_rows_to_check(stage, given, context)):
                try:
                    if stage.whole_episodes and stage.env:
                        check_state(row, stage.env)
                        row |= _SOME_OUTCOME
                    check(row)
                    if stage.own_states:  # those rows have no other columns
                        check({key: row[key] for key in ("prompt", "state") if key in row})
                    if number == 0:
                        _call_once(stage, row, context.scorers, encode)
                except (InputError, RunError) as error:
                    raise InputError(f"{where}: {error}" if where else str(error)) from error
        if stage.has_reward_model and stage.audit:
            return "when the stage starts, since it needs the reward model's weights"
        return require_audit(stage, context, encode)


def require_audit(stage: GrpoStage, context: StageContext, encode: Encode | None = None) -> str:
    if not stage.audit:
        return "off"
    if context.task.folder.last_step():
        return "not repeated for a stage that has begun"
    try:
        result = audit_stage(stage, context.scorers, context.task.seed, encode=encode or _encoder(context))
    except NoGoodAnswer:
        return "not run, since no good answer is known; a `completion` column gives one"
    except RunError as error:
        raise InputError(f"in the audit, on an empty, lazy or gaming answer: {error}") from error
    if not result.passed:
        names = ", ".join(f"'{name}'" for name, reward in stage.rewards.items() if reward.weight)
        raise InputError(
            f"the rewards ({names}) fail the audit, so they would teach something other than the task: against a good "
            f"answer, {result.failures}. `raytune-ft rewards audit JOB` shows the scores. Add a reward that tells "
            "them apart, or raise its weight. If these answers are as good as any, write `audit: false` in the stage"
        )
    return f"passed on {result.rows} rows"


def audit_stage(
    stage: GrpoStage,
    scorers: Pool,
    seed: int,
    rows: Iterator[Row] | None = None,
    count: int | None = None,
    encode: Encode | None = None,
) -> Audit:
    rows = rows or _training_rows(stage, seed)
    if stage.whole_episodes is None or stage.env is None:
        return audit(scorers, stage.rewards, stage.env, list(islice(rows, count or ROWS)), encode, stage.generations)
    worlds = list(islice(rows, count or WORLDS))
    return audit_episodes(scorers, stage.rewards, stage.env, worlds, stage.whole_episodes, encode)


def _call_once(stage: GrpoStage, row: Row, scorers: Pool, encode: Encode) -> None:
    """With a group of the size that training gives it."""
    rewards = {name: reward for name, reward in stage.rewards.items() if reward.use != "reward_model"}
    answers = [good_answer(row, stage.env, rewards) or _SOME_ANSWER, *[_SOME_ANSWER] * (stage.generations - 1)]
    score_groups(scorers, rewards, stage.env, [(row, answers, list(map(encode, answers)))]).result()


def _rows_to_check(stage: GrpoStage, given: object, context: StageContext) -> Iterator[tuple[str, Row]]:
    """All of a file's, since any may lack a column. An environment's are all alike."""
    if isinstance(given, EnvData):
        yield "", stage.env_rows(given.model_copy(update={"episodes": 1}), context, held_out=False)[0]
    elif isinstance(given, Sequence):
        yield from stage.file_rows(given)


def _training_rows(stage: GrpoStage, seed: int) -> Iterator[Row]:
    if isinstance(stage.data, EnvData):
        return iter(stage.env_rows_from(InProcessPool(Simulators), stage.data, seed))
    return (row for _, row in stage.file_rows(stage.data))


def _encoder(context: StageContext) -> Encode:
    from raytune_ft.models.tokenizers import load_tokenizer

    return encoder_of(load_tokenizer(context.task.source))


def encoder_of(tokenizer: Any) -> Encode:
    """Gives ids as a sampled answer has them: never none, since it ends with a token."""
    return lambda text: [*tokenizer.encode(text, add_special_tokens=False, verbose=False), tokenizer.eos_token_id or 0]

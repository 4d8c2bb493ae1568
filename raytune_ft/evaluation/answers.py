"""Generated answers to rows, and their rewards. Training, `eval`, `compare` and `predict` all take this one path."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

from raytune_ft.core.errors import InputError
from raytune_ft.core.files import atomic_file, read_rows
from raytune_ft.core.pools import Pool
from raytune_ft.data.columns import BadRow
from raytune_ft.data.prompt_rows import PromptRow
from raytune_ft.envs.settings import EnvSpec
from raytune_ft.evaluation.metrics import RowMetrics
from raytune_ft.rewards.exact_answer import ExactAnswer
from raytune_ft.rewards.label import Label
from raytune_ft.rewards.reference import ReferenceReward
from raytune_ft.rewards.service import row_checker, score_groups
from raytune_ft.rewards.settings import RewardSpec, for_rows
from raytune_ft.rollouts.loop import Sampler, answer
from raytune_ft.rollouts.trajectory import Prompt, Trajectory
from raytune_ft.stage.records import jsonable
from raytune_ft.tools.agent import Agent
from raytune_ft.tools.metrics import tool_metrics

Encode = Callable[[PromptRow], list[int]]
Rewards = Mapping[str, RewardSpec]
ROWS_AT_ONCE = 256
_COMPARING = (ExactAnswer, ReferenceReward)


@dataclass(frozen=True)
class Answer:
    text: str
    ids: list[int] | None = None  # as they were sampled; a server gives none
    cut_off: bool = False  # it reached a limit before it ended
    # The rest is filled in for a conversation with tools.
    columns: dict[str, Any] = field(default_factory=dict)  # what rewards get beside the row's own
    metrics: RowMetrics = field(default_factory=dict)
    messages: list[dict[str, Any]] = field(default_factory=list)  # all that followed the prompt


@dataclass(frozen=True)
class ScoredAnswer:
    """A line of a stage's answer files, and of the file that `eval --out` writes."""

    where: str
    prompt: Any
    reference: str | None
    answer: str
    cut_off: bool
    rewards: dict[str, float | None]  # unweighted; None where a reward gave no score
    labels: dict[str, tuple[str, str | None]]  # for each `label` reward, the row's label and the one that was given
    row: dict[str, Any]
    metrics: RowMetrics = field(default_factory=dict)
    messages: list[dict[str, Any]] = field(default_factory=list)

    @property
    def row_metrics(self) -> RowMetrics:
        metrics: RowMetrics = {
            f"rewards.{name}": (score, 1) for name, score in self.rewards.items() if score is not None
        }
        return metrics | {"cut_off_share": (float(self.cut_off), 1)} | self.metrics


def answer_rows(
    sampler: Sampler,
    rows: Sequence[PromptRow],
    encode: Encode | None = None,
    agent: Agent | None = None,
    on_batch: Callable[[int], None] = lambda answered: None,
) -> list[Answer]:
    """Without `encode`, the sampler gets each row's text or messages, as a server needs them.

    `agent` holds a conversation with tools over each row. `on_batch` may raise, to stop the work.
    """
    answers: list[Answer] = []
    for start in range(0, len(rows), ROWS_AT_ONCE):
        on_batch(start)
        some = rows[start : start + ROWS_AT_ONCE]
        if agent:
            talks = agent.converse(sampler, [row.columns for row in some], on_turn=partial(on_batch, start))
            answers += map(_after_conversation, talks)
        else:
            answers += map(_in_one_turn, some, answer(sampler, [prompt_of(row, encode) for row in some]))
    return answers


def prompt_of(row: PromptRow, encode: Encode | None) -> Prompt:
    try:
        return encode(row) if encode else row.prompt.content
    except BadRow as fault:
        raise InputError(f"{row.where}: {fault}") from None


def _in_one_turn(row: PromptRow, trajectory: Trajectory) -> Answer:
    """The answer of a multiple-choice model is one digit, which no end of turn follows."""
    completion = trajectory.steps[0].completion
    return Answer(completion.text, completion.ids or None, completion.cut_off and row.question is None)


def _after_conversation(trajectory: Trajectory) -> Answer:
    assert trajectory.conversation
    found, metrics = tool_metrics([trajectory]), {}
    for name, value in found.items():
        if name.endswith(("_frequency", "/turns")):  # failures are counted for each call, and the rest for each row
            weight = found[name.replace("/failure_", "/call_")] if name.endswith("/failure_frequency") else 1
            metrics[name] = (value * weight, weight)
    return Answer(
        text=trajectory.answer,
        ids=trajectory.completion_ids or None,
        cut_off=trajectory.outcome.cut_short is not None,
        columns=trajectory.columns,
        metrics=metrics,
        messages=trajectory.conversation.turns,
    )


def fitted_to(rewards: Rewards, rows: Sequence[PromptRow], kind: str) -> dict[str, RewardSpec]:
    """Settles what built-in rewards take from the rows as a whole: the labels, and the column that holds the answer.

    A file's own `answer` is taken for the final answer of its completion. One that is longer than that can't be, and
    is some other text, such as a help desk's reply beside the category that the model is to give. A `grpo` stage, by
    `kind`, has trained on its rewards as they are.
    """
    columns = [row.columns for row in rows]
    lengths = [
        len(own["answer"]) - len(row.reference)
        for row, own in zip(rows, columns, strict=True)
        if row.reference is not None and own["reference"] == row.reference and isinstance(own["answer"], str)
    ]
    fitted = dict(rewards)
    for name, spec in rewards.items() if sum(lengths) > 0 and kind != "grpo" else ():
        reward = spec.checked
        if isinstance(reward, _COMPARING) and reward.column == type(reward).model_fields["column"].default:
            fitted[name] = spec.model_copy(update={"column": "reference"})
    return for_rows(fitted, (own for row, own in zip(rows, columns, strict=True) if row.has_reference_in(None)))


def _applying(rewards: Rewards, row: PromptRow) -> tuple[str, ...]:
    """A reward that compares with a reference gives no score where the row has only a wrong answer."""
    if row.wrong_column is None:
        return tuple(rewards)
    return tuple(
        name
        for name, spec in rewards.items()
        if not isinstance(spec.checked, _COMPARING) or row.has_reference_in(spec.checked.column)
    )


def check_rewards(rewards: Rewards, env: EnvSpec | None, rows: Iterable[PromptRow]) -> None:
    """Raises InputError for the first row that a reward could not score, before any answer is paid for."""
    checker = cache(lambda names: row_checker({name: rewards[name] for name in names}, env))
    checker(tuple(rewards))  # a reward that can't be loaded is no row's fault
    for row in rows:
        try:
            checker(_applying(rewards, row))(row.columns)
        except InputError as error:
            raise InputError(f"{row.where}: {error}") from error


def score_answers(
    scorers: Pool, rewards: Rewards, env: EnvSpec | None, rows: Sequence[PromptRow], answers: Sequence[Answer]
) -> list[ScoredAnswer]:
    """Each answer is a group of its own, so that its score doesn't depend on the other rows."""
    groups = [
        (row.columns | each.columns, [each.text], None if each.ids is None else [each.ids])
        for row, each in zip(rows, answers, strict=True)
    ]
    places = defaultdict(list)
    scores: dict[int, dict[str, Any]] = {}
    for place, row in enumerate(rows):
        places[_applying(rewards, row)].append(place)
    for names, some in places.items():
        found = score_groups(scorers, {name: rewards[name] for name in names}, env, [groups[at] for at in some])
        scores.update(zip(some, found.result(), strict=True))
    labelling = {name: spec.checked for name, spec in rewards.items() if isinstance(spec.checked, Label)}
    return [
        ScoredAnswer(
            where=row.where.rpartition("/")[2],
            prompt=row.prompt.content,
            reference=row.reference,
            answer=each.text,
            cut_off=each.cut_off,
            rewards={name: scores[place].get(name, [None])[0] for name in rewards},
            labels={
                name: (reward.expected_label(row.columns), reward.given_label(each.text))
                for name, reward in labelling.items()
                if name in scores[place]
            },
            row=row.values,
            metrics=each.metrics,
            messages=each.messages,
        )
        for place, (row, each) in enumerate(zip(rows, answers, strict=True))
    ]


def answer_warnings(before: Sequence[ScoredAnswer], after: Sequence[ScoredAnswer], when: str) -> Iterator[str]:
    """Of answers that were cut off, and of scores that are missing. `when` names the earlier model."""
    rows = f"of {len(after):,} held-out answers"
    cut_off = [sum(each.cut_off for each in answers) for answers in (after, before)]
    if cut_off[0]:
        yield (
            f"{cut_off[0]:,} {rows} were cut off at their limit ({cut_off[1]:,} {when}). "
            "Such answers are scored as they stand. The limit is eval.max_answer_tokens or, in a grpo stage, "
            "train.max_completion_length"
        )
    for name in after[0].rewards:
        if any(missing := [sum(each.rewards[name] is None for each in answers) for answers in (after, before)]):
            yield f"reward '{name}' gave no score to {missing[0]:,} {rows} ({missing[1]:,} {when}); its mean omits them"


def write_answers(file: Path, answers: Iterable[ScoredAnswer]) -> None:
    write_rows(file, map(asdict, answers))


def write_rows(file: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with atomic_file(file) as partial, partial.open("w", encoding="utf-8", errors="backslashreplace") as opened:
        opened.writelines(json.dumps(jsonable(row), ensure_ascii=False) + "\n" for row in rows)


def read_answers(file: Path) -> list[ScoredAnswer]:
    """Empty where there is no such file."""
    try:
        return [ScoredAnswer(**row) for row in read_rows(file)]
    except (ValueError, TypeError) as error:
        raise InputError(f"{file} is damaged: {error}") from None

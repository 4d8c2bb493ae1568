"""What `eval --data` and `compare` do: find the rows and rewards, have models answer, and sum up their scores."""

import gc
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raytune_ft.core.errors import InputError
from raytune_ft.core.pools import InProcessPool
from raytune_ft.data.columns import BadRow
from raytune_ft.data.intake import BAD_ROW
from raytune_ft.data.prompt_rows import PromptRow, each_prompt_row
from raytune_ft.data.sources import Source
from raytune_ft.envs.settings import EnvSpec
from raytune_ft.evaluation.answers import (
    Rewards,
    ScoredAnswer,
    check_rewards,
    fitted_to,
    score_answers,
    write_answers,
    write_rows,
)
from raytune_ft.evaluation.comparison import compare_answers, is_pass_fail, mean_interval, mean_of, pass_at
from raytune_ft.evaluation.metrics import means
from raytune_ft.evaluation.settings import parsed_rewards, stored_rewards
from raytune_ft.pipeline import inference
from raytune_ft.pipeline.answering import (
    answer_limit,
    answerer,
    kind_of,
    newest_with_prompts,
    rendering_of,
    tools_as_trained,
)
from raytune_ft.pipeline.executor import Watcher
from raytune_ft.pipeline.inference import Candidate, Request, Sampling
from raytune_ft.pipeline.scoring import StageRecord, ValidationRows
from raytune_ft.pipeline.stage_paths import rewards_in_run
from raytune_ft.pipeline.trust import harmless_rewards, untrusted
from raytune_ft.rewards.service import Scorers
from raytune_ft.stage.origin import newest_first
from raytune_ft.tools.settings import ToolSpec


@dataclass(frozen=True)
class Task:
    """Rows to answer, and the rewards that score the answers."""

    rows: list[PromptRow]
    counts: dict[str, Any]
    rewards: Rewards
    env: EnvSpec | None
    trained: StageRecord
    tools: Sequence[ToolSpec]
    max_tokens: int
    watcher: Watcher

    def answered_by(self, model: Candidate, temperature: float = 0.0, samples: int = 1) -> list[ScoredAnswer]:
        rows = [row for row in self.rows for _ in range(samples)]
        gc.collect()  # an earlier model's memory
        reach = (model.endpoint, model.llama_cpp, model.trust_remote_code)
        with answerer(
            model.name, None, *reach, self.max_tokens, trained=self.trained, tools=self.tools, temperature=temperature
        ) as asked:
            try:
                answers = asked.answers(rows, lambda done: self.watcher.counting("eval", "answering", done, len(rows)))
            finally:
                self.watcher.counted()
        return score_answers(InProcessPool(Scorers), self.rewards, self.env, rows, answers)


def find_task(
    model: Candidate,
    source: Source,
    validation: ValidationRows | None,
    request: Request,
    watcher: Watcher,
    *others: Candidate,
) -> Task:
    """The rows as `model` was asked them in training."""
    origin, fitting = model.origin, validation.record if validation else {}
    trained = fitting if kind_of(fitting) != "sft" else newest_with_prompts(origin, but=["mcq"])
    scored = next(filter(_has_rewards, (trained, *newest_first(origin))), trained)
    rewards, env = _rewards_for(request, scored.get("settings", {}), model.is_trusted, watcher)
    if not rewards:
        raise InputError(f"no stage gave this model rewards to score {source.path} by; name one with --reward")
    rows, counts = (validation.prepared.prompt_rows(), validation.counts) if validation else _read(source, trained)
    if not rows:
        raise InputError(f"{source.path} has no rows with a prompt to answer")
    rewards = rewards_in_run(rewards, *(each.name for each in (*others, model) if not each.endpoint))
    rewards = fitted_to(rewards, rows, trained.get("kind", ""))
    check_rewards(rewards, env, rows)
    if not request.rewards:
        watcher.note(f"scored as in training, by {', '.join(f'{name} ({spec.use})' for name, spec in rewards.items())}")
    tools = request.tools or tools_as_trained(trained, model.is_trusted)
    return Task(rows, counts, rewards, env, trained, tools, request.max_tokens or answer_limit(trained, tools), watcher)


def _rewards_for(
    request: Request, settings: dict[str, Any], trusted: bool, watcher: Watcher
) -> tuple[Rewards, EnvSpec | None]:
    """The caller's, or else those in a stage's stored settings, with the environment that they need."""
    stored, env = stored_rewards(settings)
    allowed, env = (stored, env) if trusted else harmless_rewards(stored, env)
    if request.rewards:
        needs_env = any(reward.needs_env for reward in request.rewards.values())
        return request.rewards, parsed_rewards({}, env)[1] if needs_env else None
    if left_out := [f"the reward {name}" for name in stored if name not in allowed]:
        if not allowed:
            raise untrusted(" and ".join(left_out))
        watcher.note(f"left out: {untrusted(' and '.join(left_out))}")
    return parsed_rewards(allowed, env)


def _has_rewards(stage: StageRecord) -> bool:
    settings = stage.get("settings", {})
    return bool(settings.get("rewards") or (settings.get("eval") or {}).get("rewards"))


def _read(source: Source, trained: StageRecord) -> tuple[list[PromptRow], dict[str, Any]]:
    """Without a tokenizer or a stage to prepare them for. As in training, rows that lack their answer are dropped."""
    rows, dropped = [], Counter[str]()
    for row, found in each_prompt_row(source, kind_of(trained), rendering_of(trained).template):
        if isinstance(found, PromptRow):
            rows.append(found)
        elif isinstance(found, BadRow) and not source.skip_bad_rows:
            raise InputError(f"{row.where}: {found}")
        else:
            dropped[BAD_ROW if isinstance(found, BadRow) else str(found)] += 1
    if labelled := [row for row in rows if row.reference is not None]:
        rows, dropped["empty completion"] = labelled, len(rows) - len(labelled)
    return rows, {"rows": len(rows), "trained_on": 0, "dropped": dict(+dropped), "truncated": {}}


def evaluate_rows(
    model: Candidate,
    source: Source,
    request: Request,
    sampling: Sampling | None,
    as_trained: bool,
    tokenizer: str | None,
    watcher: Watcher,
) -> dict[str, Any]:
    """The loss where the model can give one, and the rewards where there are any."""
    spec, is_gguf = model.spec, model.endpoint is None and inference.is_gguf(model.name)
    validation = ValidationRows.of(spec, [source]) if spec else None
    is_lone_gguf = is_gguf and spec is None  # its loss needs --tokenizer
    has_loss = (
        validation.stage.validation_metrics if validation else is_lone_gguf and (tokenizer or not request.rewards)
    )
    task, needs_answers = None, any(vars(request).values()) or sampling or not has_loss
    if needs_answers or (as_trained and any(map(_has_rewards, newest_first(model.origin)))):
        try:
            task = find_task(model, source, validation, request, watcher)
        except InputError as error:
            if needs_answers:
                raise
            watcher.note(f"the rewards of its training can't score these rows, so only the loss is measured: {error}")
    result: dict[str, Any] = {"loss": None, "accuracy": None}
    if has_loss and is_gguf:
        if not task or not validation or validation.stage.data_kind in ("sft", "mcq"):
            result |= inference.score_gguf_file(model.name, source, tokenizer, model.llama_cpp, model.trust_remote_code)
    elif validation:
        result |= validation.scores()
    if task:
        answers = task.answered_by(model)
        if request.out:
            write_answers(request.out, answers)
        result |= task.counts | _summary(answers) | {"max_tokens": task.max_tokens}
        result |= _pass_at(task, model, sampling) if sampling else {}
    return result


def _summary(answers: list[ScoredAnswer]) -> dict[str, Any]:
    scores = {name: [each.rewards[name] for each in answers] for name in answers[0].rewards}
    return means(each.row_metrics for each in answers) | {
        "rewards": {name: mean_of(own) for name, own in scores.items()},
        "intervals": {name: mean_interval(own) for name, own in scores.items()},
        "pass_fail": {name: is_pass_fail(own) for name, own in scores.items()},
        "missing": {name: own.count(None) for name, own in scores.items()},
        "cut_off": sum(each.cut_off for each in answers),
    }


def _pass_at(task: Task, model: Candidate, sampling: Sampling) -> dict[str, Any]:
    answers, size = task.answered_by(model, sampling.temperature, sampling.samples), sampling.samples
    groups = [answers[start : start + size] for start in range(0, len(answers), size)]
    scores = {name: [[each.rewards[name] for each in group] for group in groups] for name in task.rewards}
    return {
        "pass_at": {name: {str(k): pass_at(k, own) for k in sampling.ks} for name, own in scores.items()},
        "sampled": {
            "samples": size,
            "temperature": sampling.temperature,
            "cut_off": sum(each.cut_off for each in answers),
            "missing": {name: sum(row.count(None) for row in own) for name, own in scores.items()},
        },
    }


def compare_models(
    a: Candidate, b: Candidate, reference: Candidate, source: Source, request: Request, watcher: Watcher
) -> dict[str, Any]:
    """Both are asked as `reference` was in training."""
    validation = ValidationRows.of(spec, [source]) if (spec := reference.spec) else None
    task = find_task(reference, source, validation, request, watcher, a, b)
    first, second = task.answered_by(a), task.answered_by(b)
    if request.out:
        write_rows(request.out, map(_side_by_side, first, second))
    return task.counts | {
        "rewards": {name: found.model_dump() for name, found in compare_answers(first, second).items()},
        "cut_off": [sum(each.cut_off for each in answers) for answers in (first, second)],
        "max_tokens": task.max_tokens,
    }


def _side_by_side(a: ScoredAnswer, b: ScoredAnswer) -> dict[str, Any]:
    shared = {name: getattr(a, name) for name in ("where", "prompt", "reference", "row")}
    own = ("answer", "cut_off", "rewards", "messages")
    return shared | {side: {name: getattr(each, name) for name in own} for side, each in (("a", a), ("b", b))}

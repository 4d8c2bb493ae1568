"""The work of a `generate` stage: it reads the prompts, gets their answers, scores them and writes the rows."""

import json
import sys
from collections import Counter
from contextlib import redirect_stdout
from typing import Any

from raytune_ft.core.digests import digest_of
from raytune_ft.core.errors import InputError, Interrupted, changed_during_run
from raytune_ft.core.files import append_row, write_atomically
from raytune_ft.core.secrets import resolved
from raytune_ft.core.stage_paths import stage_in
from raytune_ft.data.columns import BadRow
from raytune_ft.data.prompt_rows import PromptRow, each_prompt_row
from raytune_ft.evaluation.answers import check_rewards, fitted_to
from raytune_ft.generation.answer_log import Answer, AnswerLog
from raytune_ft.generation.answerers import ModelAnswerer, Sampling, ServerAnswerer, Wanted
from raytune_ft.generation.selection import Selection
from raytune_ft.generation.settings import GenerateSettings
from raytune_ft.models.identity import pin
from raytune_ft.models.new_tokens import missing_tokens
from raytune_ft.rewards.service import score_groups
from raytune_ft.rollouts.endpoint import Endpoint
from raytune_ft.rollouts.trajectory import CONVERSATION
from raytune_ft.stage.base import StageContext
from raytune_ft.stage.records import RowCounts, StageResult
from raytune_ft.stage.references import rows_file
from raytune_ft.tools.agent import Agent
from raytune_ft.training import ranks

_PROMPTS_SCORED_AT_ONCE = 32
_MOST_CUT_OFF = 0.1


class Generation:
    def __init__(self, stage: GenerateSettings, context: StageContext, is_check: bool = False) -> None:
        self._stage, self._context, self._task = stage, context, context.task
        self._answerer = self._make_answerer(is_check)
        self._rows, self._dropped = self._read_prompts()
        self._rewards = fitted_to(stage.rewards, self._rows, stage.kind)

    def check(self) -> dict[str, Any]:
        """Asks the server nothing."""
        stage = self._stage
        with redirect_stdout(sys.stderr):  # a user's code may print
            agent = self._agent()
            check_rewards(self._rewards, None, self._rows)
        count = len(self._rows) * stage.answers
        return {
            "prompts": len(self._rows),
            "answers": f"{count:,}, of up to {count * stage.max_completion_length:,} tokens in all",
            "tools": agent and ", ".join(schema["function"]["name"] for schema in agent.schemas),
            "warnings": [f"{number:,} row(s) dropped: {reason}" for reason, number in self._dropped.items()],
        }

    def run(self) -> dict[str, Any]:
        """Every rank calls it. Rank 0 alone keeps the answers, and scores them."""
        stage, task = self._stage, self._task
        if task.data_fingerprints and task.data_fingerprints != stage.data_fingerprints():
            raise changed_during_run(", ".join(source.path for source in stage.data))
        groups = self._wanted()
        wanted = {one.name: one for group in groups for one in group}
        sampling = digest_of([stage.sampling_identity(), None if stage.model else task.start_key])[:16]
        log = AnswerLog(self._context, sampling, wanted) if self._context.rank == 0 else None
        missing = ranks.on_first(lambda: [name for name in wanted if log and name not in log.answers])
        self._answer([wanted[name] for name in missing], len(wanted), log)
        if log is None:
            return {}
        selection = self._selection(groups, log)
        rows_file(task.folder, "sft").parent.mkdir(exist_ok=True)
        for kind, rows in selection.rows.items():
            lines = "".join(json.dumps(row) + "\n" for row in rows)
            write_atomically(rows_file(task.folder, kind), lines)
        files = {f"{kind}_rows": rows_file(task.folder, kind) for kind, rows in selection.rows.items() if rows}
        return {**self._result(selection, len(wanted), reused=len(wanted) - len(missing)), **files}

    def _make_answerer(self, is_check: bool) -> ModelAnswerer | ServerAnswerer:
        stage = self._stage
        sampling = Sampling(stage.max_completion_length, stage.temperature, stage.top_p)
        if isinstance(stage.model, str):
            given = resolved({"url": stage.url, "api_key": stage.api_key or ""})
            endpoint = Endpoint(given["url"], stage.model, given["api_key"], timeout=stage.timeout)
            return ServerAnswerer(endpoint, sampling, stage.concurrency)
        spec = pin(stage.model or self._task.start)
        is_awaited = is_check and (stage_in(spec.path) or (stage.model is None and self._task.parent))
        answerer = ModelAnswerer(self._task.source if is_awaited else spec, sampling, self._context)
        if not is_awaited and missing_tokens(spec, answerer.tokenizer):
            raise InputError(
                "the model has no embeddings for its new tokens yet; train it first, or name another `model`"
            )
        return answerer

    def _read_prompts(self) -> tuple[list[PromptRow], Counter[str]]:
        rows: list[PromptRow] = []
        dropped: Counter[str] = Counter()
        for source in self._stage.data:
            if source.repeat != 1:
                raise InputError("data.repeat would do nothing: for more answers to each prompt, raise `answers`")
            for row, found in each_prompt_row(source):
                if isinstance(found, PromptRow):
                    rows.append(self._answerer.as_asked(found))
                elif isinstance(found, BadRow) and not source.skip_bad_rows:
                    raise InputError(f"{row.where}: {found}")
                else:
                    dropped["bad row" if isinstance(found, BadRow) else str(found)] += 1
        if not rows:
            raise InputError(f"{', '.join(source.path for source in self._stage.data)}: no prompts to answer")
        return rows, dropped

    def _agent(self) -> Agent | None:
        stage, answerer = self._stage, self._answerer
        if not stage.tools:
            return None
        return Agent(
            stage.tools,
            answerer.tokenizer,
            answerer.rendering,
            hosts=self._context.tools,
            max_tokens=stage.max_completion_length,
            max_rounds=stage.max_tool_calling_iterations,
        )

    def _wanted(self) -> list[list[Wanted]]:
        """Named by content, so that an answer is still found after rows were added or moved."""
        seen: Counter[str] = Counter()
        groups = []
        for row in self._rows:
            asked = row.columns if self._stage.tools else [row.prompt.content, row.prompt.tools]  # tools see the row
            seen[text := json.dumps(asked, default=str)] += 1
            names = (digest_of([self._task.seed, text, seen[text], n])[:24] for n in range(self._stage.answers))
            groups.append([Wanted(name, row) for name in names])
        return groups

    def _answer(self, missing: list[Wanted], total: int, log: AnswerLog | None) -> None:
        context, agent, at_once = self._context, self._agent() if missing else None, self._answerer.at_once
        context.report(phase="answering", total_steps=total)
        for start in range(0, len(missing) + at_once, at_once):
            if log:
                append_row(self._task.folder.metrics, {"step": len(log.answers)})
            if some := missing[start : start + at_once]:
                if ranks.on_first(context.stop_requested):
                    raise Interrupted
                self._answerer.answer(some, agent, log.add if log else lambda *_: None)

    def _selection(self, groups: list[list[Wanted]], log: AnswerLog) -> Selection:
        stage = self._stage
        weights = {name: reward.weight for name, reward in stage.rewards.items()}
        selection = Selection(weights, stage.passes, only_best=bool(weights) and stage.keep != "all")
        self._context.report(phase="scoring")
        for start in range(0, len(groups), _PROMPTS_SCORED_AT_ONCE):
            self._context.stop_if_requested()
            some = [
                (own[0].row, [log.answers[one.name] for one in own])
                for own in groups[start : start + _PROMPTS_SCORED_AT_ONCE]
            ]
            asked = [_for_rewards(row, answers) for row, answers in some]
            scores = (
                score_groups(self._context.scorers, self._rewards, None, asked).result()
                if weights
                else [{}] * len(some)
            )
            for (row, answers), own in zip(some, scores, strict=True):
                selection.add(row.prompt, answers, own)
        return selection

    def _result(self, selection: Selection, answers: int, reused: int) -> StageResult:
        dropped, made = dict(+selection.dropped), {kind: len(rows) for kind, rows in selection.rows.items()}
        reasons = "; ".join(f"{count:,}: {reason}" for reason, count in dropped.items())
        if not made["sft"]:
            raise InputError(
                f"none of the {answers:,} answers could be kept ({reasons}). A change to `rewards`, `min_reward` or "
                "`answers` uses them again; those that were cut off need a higher max_completion_length"
            )
        warnings = []
        if (cut := dropped.get("cut off", 0)) > _MOST_CUT_OFF * answers:
            warnings.append(
                f"{cut:,} of {answers:,} answers were cut off, and so left out; raise max_completion_length"
            )
        self._context.report(warnings=warnings)
        metrics = {"prompts": len(self._rows), "answers": answers, "reused": reused, "rows": made["sft"]}
        metrics |= {"pairs": made["preference"], "thumbs": made["feedback"]}
        return StageResult(
            steps=answers,
            total_steps=answers,
            metrics=metrics | {f"rewards.{name}": mean for name, mean in selection.mean_rewards.items()},
            data=RowCounts(rows=made["sft"], dropped=dropped | {f"prompt: {k}": v for k, v in self._dropped.items()}),
            warnings=warnings,
        )


def _for_rewards(row: PromptRow, answers: list[Answer]) -> Any:
    ids = [answer.ids or [] for answer in answers]
    columns: Any = row.columns
    if answers[0].conversation:
        columns = [row.columns | {CONVERSATION: answer.conversation} for answer in answers]
    return columns, [answer.text for answer in answers], ids if any(ids) else None

"""Rows as prompts to answer, each with its reference answer if it has one. They are read as training reads them."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from raytune_ft.data.columns import BadRow, Dropped, Fields, LabelledFalse, is_filled, plain_name
from raytune_ft.data.feedback import feedback_of, label_column
from raytune_ft.data.long_texts import BoundedRenderer
from raytune_ft.data.mcq import McqEncoder
from raytune_ft.data.messages import Message, encoded
from raytune_ft.data.questions import DIGITS, Counting, Question, question_of, unanswered_question
from raytune_ft.data.rendering_settings import MCQ_TEMPLATE, Rendering
from raytune_ft.data.rows import Row, counting_of, interpreted, rows_and_faults
from raytune_ft.data.shapes import Exchange, Kind, Prompt, mcq_prompt, prompt_of, supervised_of
from raytune_ft.data.sources import Source


@dataclass(frozen=True)
class PromptRow:
    prompt: Prompt
    reference: str | None
    values: dict[str, Any]  # as the file has them
    where: str = ""
    is_choice: bool = False  # the reference is an option's number
    question: Question | None = None  # for an `mcq` stage, whose prompt ends just before the digit
    wrong_column: str | None = None  # it holds an answer with a thumb down, or one that is labelled false

    @property
    def columns(self) -> dict[str, Any]:
        """What a reward is given. The file's own `answer` and `reference` columns keep their names."""
        reference = {} if self.reference is None else {"answer": self.reference, "reference": self.reference}
        own = {plain_name(name): value for name, value in self.values.items() if plain_name(name) in reference}
        digit = reference if self.is_choice else {}  # the file has a letter, or counts otherwise
        return reference | own | self.values | digit | {"prompt": self.prompt.content}

    def has_reference_in(self, column: str | None) -> bool:
        """False where a reward that reads this column, or else the usual ones, would find only the wrong answer."""
        if self.wrong_column is None:
            return True
        wanted = [column] if column else ["answer", "reference"]
        return any(name != self.wrong_column and is_filled(self.values.get(name)) for name in wanted)


class PromptEncoder:
    """The ids that training puts before a row's answer. Raises BadRow where the chat template refuses the row."""

    def __init__(self, tokenizer: Any, rendering: Rendering) -> None:
        self.renderer = BoundedRenderer(tokenizer, rendering, rendering.context_length or sys.maxsize)
        self._mcq = McqEncoder(tokenizer, rendering, self.renderer)
        room = min(rendering.limit - rendering.answer_tokens, rendering.max_prompt_length or rendering.limit)
        self._cut_to = max(1, room) if rendering.overlong == "cut" else None

    def __call__(self, row: PromptRow) -> list[int]:
        if row.question:
            ids = self._mcq.uncut(row.question.question, row.question.options)[0]
        else:
            ids = self.renderer.prompt_ids(row.prompt)
        return self.renderer.cut_start(ids, self._cut_to or len(ids))


def prompt_rows(sources: Sequence[Source], kind: Kind = "sft", template: str = MCQ_TEMPLATE) -> Iterator[PromptRow]:
    """`kind` and `template` are those of the stage that the prompts are for. A bad row is an error, unless skipped."""
    for source in sources:
        counting = counting_of(partial(rows_and_faults, source), source)
        read = partial(prompt_row, kind=kind, template=template, counting=counting)
        for row, found in interpreted(rows_and_faults(source), source, read):
            yield replace(found, where=row.where)


def each_prompt_row(
    source: Source, kind: Kind = "sft", template: str = MCQ_TEMPLATE
) -> Iterator[tuple[Row, PromptRow | BadRow | Dropped]]:
    """Every row of the source, with its prompt or the reason why it has none."""
    counting = counting_of(partial(rows_and_faults, source), source)
    for row in rows_and_faults(source):
        try:
            yield row, replace(prompt_row(row.fields(), kind, template, counting), where=row.where)
        except (BadRow, Dropped) as fault:
            yield row, fault


def prompt_row(fields: Fields, kind: Kind, template: str, counting: Callable[[], Counting]) -> PromptRow:
    found = _prompt_row(fields, kind, template, counting)
    encoded(json.dumps(found.prompt.content, ensure_ascii=False, default=str))  # or the tokenizer would refuse it
    return found


def _prompt_row(fields: Fields, kind: Kind, template: str, counting: Callable[[], Counting]) -> PromptRow:
    values = dict(fields.values)
    if kind == "mcq":
        question = unanswered_question(fields)
        prompt = Prompt(mcq_prompt(template, question.question, question.options), separator=" ", thinking=False)
        reference = DIGITS[question_of(fields, counting).answer] if _is_answered(fields) else None
        return PromptRow(prompt, reference, values, is_choice=True, question=question)
    labelled, is_wrong = None, False
    try:
        if kind == "feedback" and label_column(fields.file):
            feedback = feedback_of(fields, template, counting)
            labelled, is_wrong = _last_turn(feedback), not feedback.label
        elif isinstance(exchange := supervised_of(fields, template, counting), Exchange):
            labelled = _last_turn(exchange)
    except (BadRow, Dropped) as fault:  # one in the prompt itself is raised below
        is_wrong = isinstance(fault, LabelledFalse)
    if labelled and kind != "prompts":
        prompt = labelled[0]
    else:
        prompt = prompt_of(fields, template, "" if kind == "prompts" else "\n")
    if is_wrong:
        column = fields.file.chosen.get(fields.first("completion", "answer", "messages") or "")
        return PromptRow(prompt, None, values, wrong_column=str(column))
    return PromptRow(prompt, labelled[1] if labelled else None, values, is_choice=prompt.thinking is False)


def _is_answered(fields: Fields) -> bool:
    try:
        return is_filled(fields.peek("answer"))
    except BadRow:  # `columns:` names a column that this file lacks
        return False


def _last_turn(exchange: Exchange) -> tuple[Prompt, str] | None:
    """All before the last answer, and that answer. None for a conversation that ends in a question."""
    prompt, completion = exchange.prompt, exchange.completion
    if isinstance(completion, str):
        return prompt, completion
    asked: list[Message] = (
        [{"role": "user", "content": prompt.content}] if isinstance(prompt.content, str) else prompt.content
    )
    if not completion or completion[-1]["role"] != "assistant" or not (before := asked + completion[:-1]):
        return None
    return replace(prompt, content=before), completion[-1]["content"]

"""Turns one row into the examples that a trainer gets, cut to fit."""

import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from typing import Any

import pyarrow as pa

from raytune_ft.core.errors import InputError
from raytune_ft.data.chat import Tokens
from raytune_ft.data.columns import BadRow, Dropped, Fields
from raytune_ft.data.feedback import Feedback, feedback_of
from raytune_ft.data.long_texts import BoundedRenderer
from raytune_ft.data.mcq import McqEncoder
from raytune_ft.data.messages import holds_an_answer
from raytune_ft.data.questions import Counting, Question, question_of
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.shapes import Exchange, Kind, Pair, Prompt, document_of, pair_of, prompt_of, supervised_of

IGNORED = -100
NO_TRAINED_TOKENS = "no trained tokens"
CONTEXT = "the model's context"
_IDS = pa.list_(pa.int32())
SCHEMAS = {
    "cpt": pa.schema({"input_ids": _IDS}),
    "sft": pa.schema({"input_ids": _IDS, "labels": _IDS}),
    "preference": pa.schema({"prompt_ids": _IDS, "chosen_ids": _IDS, "rejected_ids": _IDS}),
    "feedback": pa.schema({"prompt_ids": _IDS, "completion_ids": _IDS, "label": pa.bool_()}),
    "prompts": pa.schema({"prompt_ids": _IDS, "row": pa.string()}),
    "mcq": pa.schema(
        {
            "question": pa.string(),
            "options": pa.list_(pa.string()),
            "answer": pa.int64(),
            "teacher_probs": pa.list_(pa.float64()),
            "shuffleable": pa.bool_(),
        }
    ),
}

Shape = str | Exchange | Pair | Prompt | Question


class TooLong(Dropped):
    def __init__(self, limit: str, needed: int, is_estimate: bool = False) -> None:
        super().__init__(limit, needed, is_estimate)  # all of them, so that it can be pickled
        self.limit, self.needed, self.is_estimate = limit, needed, is_estimate

    def __str__(self) -> str:
        return f"longer than {self.limit}"


@dataclass(frozen=True)
class Example:
    record: dict[str, Any]
    sequences: list[Tokens]


@dataclass
class Findings:
    """What one row adds to the report, if it is kept."""

    truncated: set[str] = field(default_factory=set)
    notes: set[str] = field(default_factory=set)


def shape_of(kind: Kind, fields: Fields, rendering: Rendering, counting: Callable[[], Counting]) -> Shape:
    shape = _shape(kind, fields, rendering, counting)
    idle = "the source's `{}` would have no effect on such rows in this kind of stage; remove it"
    if fields.file.template and "question" not in fields.used:
        raise InputError(idle.format("prompt"))
    if fields.file.system and "system" not in fields.used:
        raise InputError(idle.format("system"))
    return shape


def _shape(kind: Kind, fields: Fields, rendering: Rendering, counting: Callable[[], Counting]) -> Shape:
    match kind:
        case "cpt":
            return document_of(fields)
        case "sft":
            return supervised_of(fields, rendering.template, counting)
        case "mcq":
            return question_of(fields, counting)
        case "preference":
            return pair_of(fields)
        case "feedback":
            return feedback_of(fields, rendering.template, counting)
        case "prompts":
            return prompt_of(fields, rendering.template)


class ExampleMaker:
    def __init__(self, tokenizer: Any, rendering: Rendering) -> None:
        self._renderer, self._rendering = BoundedRenderer(tokenizer, rendering, rendering.limit), rendering
        self._mcq = McqEncoder(tokenizer, rendering, self._renderer)
        self._found = Findings()

    def __call__(self, shape: Shape, values: dict[str, Any]) -> tuple[list[Example], Findings]:
        self._found = Findings()
        self._renderer.notes.clear()
        self._renderer.tokens_left_out = 0
        match shape:
            case str():
                examples = [self._document(shape)]
            case Feedback():
                examples = [self._feedback(shape)]
            case Exchange():
                examples = self._exchange(shape)
            case Pair():
                examples = [self._pair(shape)]
            case Prompt():
                examples = [self._prompt(shape, values)]
            case Question():
                examples = [self._question(shape)]
        self._found.notes |= self._renderer.notes
        return examples, self._found

    def _document(self, text: str) -> Example:
        tokens, limit = self._renderer.document(text), self._rendering.limit
        if len(tokens.ids) < 2:
            raise Dropped(NO_TRAINED_TOKENS)
        if len(tokens.ids) > limit:
            if self._rendering.overlong == "drop" or holds_an_answer(text):
                self._require_fit(0, len(tokens.ids))
            self._found.truncated.add("text lost its end")
        return _labelled(Tokens(tokens.ids[:limit], tokens.trained[:limit]))

    def _exchange(self, exchange: Exchange) -> list[Example]:
        sequences = self._renderer.sequences(exchange.prompt, exchange.completion)
        sequences = [tokens for tokens in sequences if any(tokens.trained[1:])]
        if not sequences:
            raise Dropped(NO_TRAINED_TOKENS)
        longest = max(sequences, key=lambda tokens: len(tokens.ids))
        self._require_fit(max(tokens.trained.index(True) for tokens in sequences), len(longest.ids))
        fitted = [one for tokens in sequences if (one := self._fitted(tokens))]
        if not fitted:
            raise Dropped("completion longer than max_length")
        if len(fitted) < len(sequences):
            self._found.truncated.add("conversation lost turns")
        return [_labelled(tokens) for tokens in fitted]

    def _fitted(self, tokens: Tokens) -> Tokens | None:
        """A conversation first loses whole turns from its end; the one turn that is left loses the prompt's start."""
        start = tokens.trained.index(True)
        ends = [end for end, (now, then) in enumerate(pairwise([*tokens.trained, False]), 1) if now and not then]
        prompt_length = min(start, self._rendering.max_prompt_length or start)
        end = max((end for end in ends if prompt_length + end - start <= self._rendering.limit), default=ends[0])
        prompt = self._fitted_prompt(tokens.ids[:start], end - start)
        if prompt is None:
            return None
        if end < ends[-1]:
            self._found.truncated.add("conversation lost turns")
        return Tokens(prompt + tokens.ids[start:end], [False] * len(prompt) + tokens.trained[start:end])

    def _fitted_prompt(self, prompt: list[int], answer_length: int) -> list[int] | None:
        """None where the answer leaves no room for any of it."""
        if (room := self._rendering.limit - answer_length) < 1:
            return None
        if len(prompt) > (room := min(room, self._rendering.max_prompt_length or room)):
            self._found.truncated.add("prompt lost its start")
        return self._renderer.cut_start(prompt, room)

    def _require_fit(self, prompt_length: int, length: int) -> None:
        """Past this, a row is cut only where the stage asks for that."""
        rendering = self._rendering
        if rendering.overlong == "cut":
            return
        if length > rendering.limit:
            left_out = self._renderer.tokens_left_out
            raise TooLong("max_length" if rendering.max_length else CONTEXT, length + left_out, bool(left_out))
        if prompt_length > (rendering.max_prompt_length or prompt_length):
            raise TooLong("max_prompt_length", prompt_length)

    def _pair(self, pair: Pair) -> Example:
        sides = [self._renderer.sequences(pair.prompt, answer) for answer in (pair.chosen, pair.rejected)]
        if not all(side and any(side[0].trained) for side in sides):
            raise Dropped("empty completion")
        if any(len(side) > 1 for side in sides):
            raise BadRow("the chat template takes one tool call a turn, so it can't write this answer as one")
        prompts = [tokens.ids[: tokens.trained.index(True)] for [tokens] in sides]
        shared = list(os.path.commonprefix(prompts))  # noqa: RUF071 (ids, not paths)
        chosen, rejected = (tokens.ids[len(shared) :] for [tokens] in sides)
        if chosen == rejected:
            raise Dropped("chosen and rejected are the same")
        answer_length = max(len(chosen), len(rejected))
        self._require_fit(len(shared), len(shared) + answer_length)
        prompt = self._fitted_prompt(shared, answer_length)
        if prompt is None:
            raise Dropped("completion longer than max_length")
        shown = [_answered(prompt, chosen, "chosen"), _answered(prompt, rejected, "rejected")]
        return Example({"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}, shown)

    def _feedback(self, feedback: Feedback) -> Example:
        first, *more = (example.sequences[0] for example in self._exchange(feedback))
        if more:
            raise BadRow("the chat template takes one tool call a turn, so it can't write this answer as one")
        prompt, answer = first.ids[: first.trained.index(True)], first.ids[first.trained.index(True) :]
        shown = _answered(prompt, answer, "thumb up" if feedback.label else "thumb down")
        return Example({"prompt_ids": prompt, "completion_ids": answer, "label": feedback.label}, [shown])

    def _prompt(self, prompt: Prompt, values: dict[str, Any]) -> Example:
        ids = self._renderer.prompt_ids(prompt)
        self._require_fit(len(ids), len(ids) + self._rendering.answer_tokens)
        if (fitted := self._fitted_prompt(ids, self._rendering.answer_tokens)) is None:
            raise Dropped("max_completion_length leaves no room for a prompt within max_length")
        ids = fitted
        row = json.dumps(values | {"prompt": prompt.content}, default=str)
        return Example({"prompt_ids": ids, "row": row}, [_answered(ids, [])])

    def _question(self, question: Question) -> Example:
        ids, digits = self._mcq.uncut(question.question, question.options)
        self._require_fit(len(ids), len(ids))
        ids = self._fitted_prompt(ids, 0) or ids
        return Example(asdict(question), [_answered(ids, [digits[question.answer]])])


def _answered(prompt: list[int], answer: list[int], label: str = "") -> Tokens:
    return Tokens(prompt + answer, [False] * len(prompt) + [True] * len(answer), label)


def _labelled(tokens: Tokens) -> Example:
    labels = [token if trained else IGNORED for token, trained in zip(tokens.ids, tokens.trained, strict=True)]
    return Example({"input_ids": tokens.ids, "labels": labels}, [tokens])

"""Turns one row into the examples that a trainer gets, cut to fit."""

import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from typing import Any

import pyarrow as pa

from raytune_ft.data.chat import Tokens
from raytune_ft.data.columns import BadRow, Fields
from raytune_ft.data.mcq import McqEncoder
from raytune_ft.data.questions import Counting, Question, question_of
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.shapes import (
    Dropped,
    Exchange,
    Kind,
    Pair,
    Prompt,
    document_of,
    pair_of,
    prompt_of,
    supervised_of,
)

IGNORED = -100
NO_TRAINED_TOKENS = "no trained tokens"
_IDS = pa.list_(pa.int32())
SCHEMAS = {
    "cpt": pa.schema({"input_ids": _IDS}),
    "sft": pa.schema({"input_ids": _IDS, "labels": _IDS}),
    "preference": pa.schema({"prompt_ids": _IDS, "chosen_ids": _IDS, "rejected_ids": _IDS}),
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
    match kind:
        case "cpt":
            return document_of(fields)
        case "sft":
            return supervised_of(fields, rendering.template, counting)
        case "mcq":
            return question_of(fields, counting)
        case "preference":
            return pair_of(fields)
        case "prompts":
            return prompt_of(fields, rendering.template)


class ExampleMaker:
    def __init__(self, tokenizer: Any, rendering: Rendering) -> None:
        self._mcq = McqEncoder(tokenizer, rendering)
        self._renderer, self._rendering = self._mcq.renderer, rendering
        self._found = Findings()

    def __call__(self, shape: Shape, values: dict[str, Any]) -> tuple[list[Example], Findings]:
        self._found = Findings()
        self._renderer.notes.clear()
        match shape:
            case str():
                examples = [self._document(shape)]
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
        tokens, limit = self._renderer.document(text), self._rendering.max_length
        if len(tokens.ids) < 2:
            raise Dropped(NO_TRAINED_TOKENS)
        if len(tokens.ids) > limit:
            self._cut("text lost its end")
        return _labelled(Tokens(tokens.ids[:limit], tokens.trained[:limit]))

    def _exchange(self, exchange: Exchange) -> list[Example]:
        sequences = self._renderer.sequences(exchange.prompt, exchange.completion)
        sequences = [tokens for tokens in sequences if any(tokens.trained[1:])]
        if not sequences:
            raise Dropped(NO_TRAINED_TOKENS)
        fitted = [one for tokens in sequences if (one := self._fitted(tokens))]
        if not fitted:
            raise Dropped("completion longer than max_length")
        if len(fitted) < len(sequences):
            self._cut("conversation lost turns")
        return [_labelled(tokens) for tokens in fitted]

    def _fitted(self, tokens: Tokens) -> Tokens | None:
        """A conversation first loses whole turns from its end; the one turn that is left loses the prompt's start."""
        start = tokens.trained.index(True)
        ends = [end for end, (now, then) in enumerate(pairwise([*tokens.trained, False]), 1) if now and not then]
        prompt_length = min(start, self._rendering.max_prompt_length or start)
        end = max((end for end in ends if prompt_length + end - start <= self._rendering.max_length), default=ends[0])
        prompt = self._fitted_prompt(tokens.ids[:start], end - start)
        if prompt is None:
            return None
        if end < ends[-1]:
            self._cut("conversation lost turns")
        return Tokens(prompt + tokens.ids[start:end], [False] * len(prompt) + tokens.trained[start:end])

    def _fitted_prompt(self, prompt: list[int], answer_length: int) -> list[int] | None:
        room = self._rendering.max_length - answer_length
        if room < 1 and self._rendering.overlong == "cut":
            return None
        return self._cut_prompt(prompt, min(room, self._rendering.max_prompt_length or room))

    def _cut_prompt(self, prompt: list[int], room: int) -> list[int]:
        if len(prompt) > room:
            by_prompt_limit = room == self._rendering.max_prompt_length
            self._cut("prompt lost its start", "max_prompt_length" if by_prompt_limit else "max_length")
        return self._renderer.cut_start(prompt, room)

    def _cut(self, reason: str, limit: str = "max_length") -> None:
        if self._rendering.overlong == "drop":
            raise Dropped(f"longer than {limit}")
        self._found.truncated.add(reason)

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
        prompt = self._fitted_prompt(shared, max(len(chosen), len(rejected)))
        if prompt is None:
            raise Dropped("completion longer than max_length")
        shown = [_answered(prompt, chosen, "chosen"), _answered(prompt, rejected, "rejected")]
        return Example({"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}, shown)

    def _prompt(self, prompt: Prompt, values: dict[str, Any]) -> Example:
        ids = self._renderer.prompt_ids(prompt)
        ids = self._cut_prompt(ids, self._rendering.max_prompt_length or len(ids))
        row = json.dumps(values | {"prompt": prompt.content}, default=str)
        return Example({"prompt_ids": ids, "row": row}, [_answered(ids, [])])

    def _question(self, question: Question) -> Example:
        ids, digits = self._mcq.uncut(question.question, question.options)
        ids = self._cut_prompt(ids, self._mcq.max_length)
        return Example(asdict(question), [_answered(ids, [digits[question.answer]])])


def _answered(prompt: list[int], answer: list[int], label: str = "") -> Tokens:
    return Tokens(prompt + answer, [False] * len(prompt) + [True] * len(answer), label)


def _labelled(tokens: Tokens) -> Example:
    labels = [token if trained else IGNORED for token, trained in zip(tokens.ids, tokens.trained, strict=True)]
    return Example({"input_ids": tokens.ids, "labels": labels}, [tokens])

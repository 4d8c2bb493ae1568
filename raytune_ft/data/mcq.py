"""A multiple-choice question as the prompt whose next token is the answer's digit."""

import random
from collections.abc import Mapping
from functools import partial
from typing import Any

from raytune_ft.core.digests import digest_of
from raytune_ft.core.errors import InputError
from raytune_ft.data.chat import Renderer
from raytune_ft.data.questions import DIGITS
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.shapes import Prompt, mcq_prompt
from raytune_ft.data.template import PROBE


class McqEncoder:
    """Training and evaluation both go through this, so they see the same prompt."""

    def __init__(self, tokenizer: Any, rendering: Rendering, renderer: Renderer | None = None) -> None:
        self.renderer = renderer or Renderer(tokenizer, rendering)
        self.max_length = min(rendering.limit, rendering.max_prompt_length or rendering.limit)
        self._rendering = rendering
        self._digits_after: dict[str, tuple[list[int], list[int]]] = {}

    def __call__(self, row: Mapping[str, Any], epoch: int | None = None) -> dict[str, Any]:
        """Options stand in the file's order where `epoch` is None, and else in one drawn from seed, epoch and row."""
        order = list(range(len(row["options"])))
        if epoch is not None and row["shuffleable"]:
            draw = digest_of([self._rendering.seed, int(epoch), row["question"], list(row["options"])])
            random.Random(draw).shuffle(order)
        ids, option_ids = self.uncut(row["question"], [row["options"][place] for place in order])
        teacher = row.get("teacher_probs")
        return {
            "input_ids": self.renderer.cut_start(ids, self.max_length) if self._rendering.overlong == "cut" else ids,
            "option_ids": option_ids,
            "answer": order.index(row["answer"]),
            "teacher_probs": None if teacher is None else [teacher[place] for place in order],
        }

    def uncut(self, question: str, options: list[str]) -> tuple[list[int], list[int]]:
        marked = partial(self.renderer.control.in_content, role="user")  # the template may hold real control tokens
        text = mcq_prompt(self._rendering.template, marked(question), list(map(marked, options))).rstrip(" ")
        [[(given, _), (turn, _)]], plain = self.renderer.pieces(Prompt(text, separator=" ", thinking=False), PROBE)
        # The template may put something before an answer, such as an empty thought.
        written = given + turn.partition(PROBE)[0]
        prompt = written.rstrip(" ")
        lead, digits = self._digits(written[-32:])
        return self.renderer.tokens([(prompt, False)], plain).ids + lead, digits[: len(options)]

    def _digits(self, ending: str) -> tuple[list[int], list[int]]:
        """Where a space and a digit are two tokens, the space joins the prompt."""
        if ending not in self._digits_after:
            before, follow = ending.rstrip(" "), self.renderer.continuation
            space = ending[len(before) :]
            spelled = [follow(before, space + digit) for digit in DIGITS]
            if not _differ_in_last_token(spelled):  # some digits merge with the space and some don't
                spelled = [follow(before, space) + follow("\n", digit) for digit in DIGITS]
            if not _differ_in_last_token(spelled):
                raise InputError("this tokenizer has no token of its own for each digit, which mcq needs")
            self._digits_after[ending] = spelled[0][:-1], [ids[-1] for ids in spelled]
        return self._digits_after[ending]


def _differ_in_last_token(spelled: list[list[int]]) -> bool:
    return len({tuple(ids[:-1]) for ids in spelled}) == 1 and len({tuple(ids) for ids in spelled}) == len(spelled)

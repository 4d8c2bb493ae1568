"""Speculative decoding: draft tokens, verify those of all rows in one pass, and accept what the model agrees with."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from raytune_ft.core.errors import RunError
from raytune_ft.speed.sampling.cache import ROOT, Path
from raytune_ft.speed.sampling.choice import NOT_A_NUMBER, Chooser, Draw
from raytune_ft.speed.sampling.forward import TreeModel
from raytune_ft.speed.sampling.options import Options
from raytune_ft.speed.sampling.speculative import Drafter, as_text

_LONGEST_DRAFT = 64


@dataclass
class _Row:
    index: int
    text: str
    """The prompt and the answer so far, as the drafter reads them."""
    path: Path = field(default_factory=lambda: ROOT)
    answer: list[int] = field(default_factory=list)
    draft: list[int] = field(default_factory=list)
    done: bool = False


class Decoding:
    """One batch, from prompts to answers."""

    def __init__(
        self,
        tree: TreeModel,
        drafter: Drafter,
        prompts: Sequence[Sequence[int]],
        options: Options,
        eos: Collection[int],
    ) -> None:
        self._tree, self._drafter, self._options, self._eos = tree, drafter, options, eos
        self._rows = [_Row(index, as_text(prompt), tree.cache.find(prompt)) for index, prompt in enumerate(prompts)]
        self._chooser = Chooser(options, len(prompts), tree.device)
        step_floats = len(prompts) * tree.model.config.get_text_config().vocab_size
        self._steps_ahead = max(1, tree.costs.scratch_floats // step_floats)

    def run(self) -> list[list[int]]:
        active = self._rows
        while active:
            # Finished rows stay in the cache: the next prompts may start as they do.
            self._tree.cache.retain(row.path for row in self._rows)
            active = sorted(active, key=lambda row: row.text)  # rows that share most become neighbours
            self._draft(active)
            chosen = self._verify(active)
            added = [self._accept(row, chosen) for row in active]
            self._drafter.learn([(row.text, count) for row, count in zip(active, added, strict=True)])
            active = [row for row in active if not row.done]
        self._chooser.finish(max(len(row.answer) for row in self._rows))
        return [row.answer for row in self._rows]

    def _draft(self, rows: list[_Row]) -> None:
        slowest = min(len(row.answer) for row in rows)
        self._chooser.passed(slowest)
        drafts: dict[tuple[str, int], list[int]] = {(row.text, len(row.answer)): [] for row in rows}
        for text, step in drafts:
            # A drafted token costs one token. If it is right it saves that token, and perhaps its row's share of a
            # pass: the passes go on until the last row is done, and a row that is ahead is less likely to be that one.
            saving = 1 + self._tree.costs.pass_overhead / len(drafts) / (2 + step - slowest)
            # Noise is kept from the slowest row's step on, so no row may run too far ahead of it.
            end = min(self._options.max_new_tokens, (step if self._options.greedy else slowest) + self._steps_ahead)
            for token in self._drafter.draft(text, min(end - step - 1, _LONGEST_DRAFT), 1 / saving):
                if token in self._eos:
                    break
                drafts[text, step].append(token)
        for row in rows:
            row.draft = drafts[row.text, len(row.answer)]

    def _verify(self, rows: list[_Row]) -> dict[tuple[int, int], int]:
        """The token that each (row, step) gets if the row's draft is right up to that step."""
        askers = defaultdict(list)
        for row in rows:
            row.path = self._tree.cache.extend(row.path, [*map(ord, row.text[len(row.path) :]), *row.draft])
            for step, slot in enumerate(row.path[len(row.text) - 1 :].tolist(), start=len(row.answer)):
                askers[slot].append((row.index, step))
        chosen = {}
        for slots, logits in self._tree.logits([row.path for row in rows], [len(row.draft) + 1 for row in rows]):
            draws = [Draw(row, step, source) for source, slot in enumerate(slots) for row, step in askers[slot]]
            for draw, token in zip(draws, self._chooser.choose(logits, draws), strict=True):
                chosen[draw.row, draw.step] = token
        return chosen

    def _accept(self, row: _Row, chosen: dict[tuple[int, int], int]) -> int:
        """Adds the chosen tokens up to the first that differs from the draft, and says how many they are."""
        before = len(row.answer)
        for drafted in [*row.draft, None]:
            token = chosen[row.index, len(row.answer)]
            if token == NOT_A_NUMBER:
                raise RunError(
                    "the model's logits are NaN, so it can't generate. "
                    "If it was being trained, lower the learning rate; if it runs in fp16, try bf16 or fp32."
                )
            row.answer.append(token)
            if token != drafted:
                break
        row.text += as_text(row.answer[before:])
        row.path = row.path[: len(row.text) - 1]
        row.done = token in self._eos or len(row.answer) == self._options.max_new_tokens
        return len(row.answer) - before

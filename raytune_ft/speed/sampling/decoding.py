"""Continuous batching with speculative decoding: a step admits waiting requests, drafts tokens and verifies them."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from raytune_ft.speed.sampling.cache import ROOT, Path
from raytune_ft.speed.sampling.choice import choose, to_device
from raytune_ft.speed.sampling.forward import TreeModel
from raytune_ft.speed.sampling.requests import Request
from raytune_ft.speed.sampling.speculative import Drafter, as_text

_LONGEST_DRAFT = 64
_LEAST_WORTH = 0.5  # of a draft token, in tokens
_LEAST_KEPT = 8
_HORIZON = 256  # tokens that a row is expected to add; most answers end long before their limit


@dataclass
class _Row:
    request: Request
    text: str
    """The prompt and the answer so far, as the drafter reads them."""
    path: Path
    draft: list[int] = field(default_factory=list)


class Decoding:
    """The running batch. It has at most `rows` rows, and about `room` tokens in its cache."""

    def __init__(self, tree: TreeModel, rows: int, room: int) -> None:
        self.tree, self.drafter = tree, Drafter()
        self._most_rows, self._room = rows, room
        self.waiting: deque[Request] = deque()
        self._rows: list[_Row] = []
        # Finished rows stay in the cache, newest first, since a conversation's next turn starts with its last.
        # There is a place for each request that was ever open at one time.
        self._kept: list[Path] = []
        self._most_kept = _LEAST_KEPT

    def __len__(self) -> int:
        return len(self._rows) + len(self.waiting)

    def drop(self, request: Request) -> None:
        if request in self.waiting:
            self.waiting.remove(request)
        self._rows = [row for row in self._rows if row.request is not request]

    def clear(self) -> None:
        self._rows, self.waiting = [], deque()

    def forget(self) -> None:
        """Drops all that was computed from the weights. Running requests are admitted again."""
        self.waiting.extendleft(row.request for row in self._rows)
        self._rows, self._kept = [], []
        self.tree.forget()

    def step(self) -> list[Request]:
        self._evict()
        if self.waiting and len(self._rows) < self._most_rows:
            self._admit()
        rows = sorted(self._rows, key=lambda row: row.text)  # rows that share most become neighbours
        self._draft(rows)
        if self.tree.cache.free < sum(len(row.draft) + 1 for row in rows):
            self._free_the_rest()
        chosen = self._verify(rows)
        self.drafter.learn([self._accept(row, chosen) for row in rows])
        self._kept[:0] = [row.path for row in rows if row.request.done]
        self._rows = [row for row in rows if not row.request.done]
        return [row.request for row in rows]

    def next_logits(self, sequences: Sequence[Sequence[int]]) -> torch.Tensor:
        """The logits after each sequence. The cache keeps them for the next call, which may extend them."""
        cache = self.tree.cache
        paths = [cache.extend(ROOT, sequence) for sequence in sequences]
        self._kept = paths
        self._free_the_rest()
        ordered = [paths[place] for place in sorted(range(len(paths)), key=lambda place: list(sequences[place]))]
        slots, logits = zip(*self.tree.logits(ordered, [1] * len(paths)), strict=True)
        places = {slot: place for place, slot in enumerate(slot for some in slots for slot in some)}
        return torch.cat(logits)[to_device([places[path[-1]] for path in paths], self.tree.device)]

    def _free_the_rest(self) -> None:
        self.tree.cache.retain([*self._kept, *(row.path for row in self._rows)])

    def _evict(self) -> None:
        """Where answers outgrow the cache, finished rows leave it. Then the shortest wait, to be run again later."""
        if len(self.tree.cache) > self._room:
            self._free_the_rest()
        while len(self.tree.cache) > self._room:
            if self._kept:
                self._kept.pop()
            elif len(self._rows) > 1 and not any(row.request.noise for row in self._rows):
                self._rows.sort(key=lambda row: -len(row.path))
                self.waiting.appendleft(self._rows.pop().request)
            else:
                return
            self._free_the_rest()

    def _admit(self) -> None:
        """Fills the free rows, keeps the finished ones that there is room for, and reserves the batch's cache."""
        cache = self.tree.cache
        self._most_kept = max(self._most_kept, len(self))
        held = cache.marks(row.path for row in self._rows)
        needed = int(held.sum()) + sum(_expected_length(row.request) - len(row.path) for row in self._rows)
        while self.waiting:
            request = self.waiting[0]
            tokens = request.prompt + request.ids
            more = _expected_length(request) - int(held[cache.find(tokens)].sum())
            full = len(self._rows) >= self._most_rows or needed + more > self._room
            if self._rows and full and request.noise is None:  # rows that share their noise must start together
                break
            self._rows.append(_Row(self.waiting.popleft(), as_text(tokens), cache.extend(ROOT, tokens)))
            held, needed = cache.marks([self._rows[-1].path], held), needed + more
        kept: list[Path] = []
        for path in self._kept:
            more = len(path) - int(held[path].sum())
            if more and needed + more <= self._room and len(kept) < self._most_kept:
                kept.append(path)
                held[path], needed = True, needed + more
        self._kept = kept
        self._free_the_rest()
        cache.reserve(min(needed, self._room))

    def _draft(self, rows: list[_Row]) -> None:
        """Gives the rows the draft tokens that are worth their place in the pass."""
        alike = defaultdict(list)
        for row in rows:
            row.draft = []
            alike[row.text, len(row.request.ids), row.request.options, row.request.noise].append(row)
        slowest = min(len(row.request.ids) for row in rows)
        offers = [
            (worth, token, same)
            for same in alike.values()
            for token, worth in self._offers(same[0], slowest, len(alike))
        ]
        offers.sort(key=lambda offer: -offer[0])  # a row's own stay in their order
        # Kernels work on tiles of tokens. What is left of the last is free, and one more must save what it costs.
        tile = self.tree.costs.tile
        taken = -len(alike) % tile
        while sum(worth for worth, _, _ in offers[taken : taken + tile]) >= tile:
            taken += tile
        for _, token, same in offers[:taken]:
            for row in same:
                row.draft.append(token)
        for noise in {row.request.noise for row in rows if row.request.noise}:
            noise.passed(slowest)

    def _offers(self, row: _Row, slowest: int, rows: int) -> Iterator[tuple[int, float]]:
        """The row's draft tokens, each with the work that it is expected to save, in tokens."""
        request, costs, step = row.request, self.tree.costs, len(row.request.ids)
        # A token that is right saves itself, and perhaps its row's share of a pass: the passes go on until the last
        # row is done, and a row that is ahead is less likely to be that one.
        saving = 1 + costs.pass_overhead / rows / (2 + step - slowest)
        # A step's logits take room, and so does shared noise, which is kept from the slowest row's step on.
        batch, first = (request.noise.rows, slowest) if request.noise else (len(self._rows), step)
        end = min(request.options.max_new_tokens, first + costs.scratch_floats // (batch * self.tree.vocabulary))
        for token, odds in self.drafter.draft(row.text, min(end - step - 1, _LONGEST_DRAFT), _LEAST_WORTH / saving):
            if token in request.stop_ids:
                return
            yield token, odds * saving

    def _verify(self, rows: list[_Row]) -> dict[tuple[Request, int], int]:
        """The token that each request gets at each place in its draft, if the draft is right up to there."""
        askers = defaultdict(list)
        for row in rows:
            row.path = self.tree.cache.extend(row.path, [*map(ord, row.text[len(row.path) :]), *row.draft])
            for ahead, slot in enumerate(row.path[len(row.text) - 1 :].tolist()):
                askers[slot].append((row.request, ahead))
        asked, tokens = [], []
        for slots, logits in self.tree.logits([row.path for row in rows], [len(row.draft) + 1 for row in rows]):
            draws = [
                request.draw(source, ahead) for source, slot in enumerate(slots) for request, ahead in askers[slot]
            ]
            asked += [asker for slot in slots for asker in askers[slot]]
            tokens.append(choose(logits, draws))
        return dict(zip(asked, torch.cat(tokens).tolist(), strict=True))  # the step's one wait for the device

    def _accept(self, row: _Row, chosen: dict[tuple[Request, int], int]) -> tuple[str, int]:
        """Adds the chosen tokens up to the first that differs from the draft. Gives the text, and how much is new."""
        request, before = row.request, len(row.request.ids)
        for ahead, drafted in enumerate([*row.draft, None]):
            request.add(chosen[request, ahead])
            if request.ids[-1] != drafted:
                break
        row.text += as_text(request.ids[before:])
        row.path = row.path[: len(row.text) - 1]
        return row.text, len(request.ids) - before


def _expected_length(request: Request) -> int:
    return min(request.longest, len(request.prompt) + len(request.ids) + _HORIZON)

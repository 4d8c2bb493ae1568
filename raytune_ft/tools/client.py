"""The client of the tool actors: it keeps each conversation with one actor, and polls them without blocking."""

import uuid
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from raytune_ft.core.pools import ActorLost, StatefulPool
from raytune_ft.tools.service import Exchange, Open, Request

_POLL_SECONDS = 0.02  # tools that answer within it keep their conversations in one batch


@dataclass
class _Line:
    """To one actor. It carries one exchange at a time."""

    unsent: dict[str, Request] = field(default_factory=dict)
    awaited: dict[str, int] = field(default_factory=dict)  # conversations' keys, and their numbers
    sent: list[str] = field(default_factory=list)
    pending: Future[list[Any]] | None = None


class ToolClient:
    def __init__(self, hosts: StatefulPool) -> None:
        self._hosts, self._name, self._opened = hosts, uuid.uuid4().hex, count()
        self._lines = [_Line() for _ in range(hosts.size)]
        self._places: dict[int, tuple[str, int]] = {}  # each conversation's key and actor

    def send(self, number: int, request: Request) -> None:
        if isinstance(request, Open):
            serial = next(self._opened)
            self._places[number] = f"{self._name}-{serial}", serial % len(self._lines)
        key, actor = self._places[number]
        self._lines[actor].unsent[key], self._lines[actor].awaited[key] = request, number

    def forget(self, number: int) -> None:
        del self._places[number]

    def replies(self, block: bool) -> dict[int, Any]:
        """Those that have come, by conversation. `block` waits for a moment, and may still give none."""
        for actor, line in enumerate(self._lines):
            if line.awaited and line.pending is None:
                earlier = [key for key in line.awaited if key not in line.unsent]
                poll = Exchange(line.unsent, earlier, seconds=_POLL_SECONDS if block or line.unsent else 0)
                line.sent, line.unsent = list(line.awaited), {}
                line.pending = self._hosts.submit_to(actor, "exchange", [poll])
        if block:
            wait([line.pending for line in self._lines if line.pending], 2 * _POLL_SECONDS)
        found: dict[int, Any] = {}
        for line in self._lines:
            if line.pending and line.pending.done():
                try:
                    [replies] = line.pending.result()
                except ActorLost as error:
                    replies = dict.fromkeys(line.sent, error)
                line.pending = None
                found |= {line.awaited.pop(key): reply for key, reply in replies.items()}
        return found

    def close(self) -> None:
        """Frees what the actors still hold, after a failure or a request to stop."""
        for actor in {actor for _, actor in self._places.values()}:
            keys = [key for key, own in self._places.values() if own == actor]
            self._hosts.submit_to(actor, "exchange", [Exchange(abandoned=keys)])

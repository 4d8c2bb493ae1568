"""A `generate` stage's answers on disk. Each is written as it comes, and none that the run has is asked for again."""

import base64
import json
import threading
from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any

from raytune_ft.core.files import append_row, read_rows, write_atomically
from raytune_ft.rollouts.trajectory import Conversation, ToolCall, Trajectory
from raytune_ft.stage.base import StageContext
from raytune_ft.stage.folder import FORMAT, check_format


@dataclass(frozen=True)
class Answer:
    text: str
    cut_off: bool = False
    ids: list[int] | None = None  # a server gives none
    conversation: Conversation | None = None
    awaits_tool: bool = False  # a server called one of the row's tools, and the stage has none to run

    @classmethod
    def of_conversation(cls, done: Trajectory) -> "Answer":
        return cls(done.answer, bool(done.outcome.cut_short), done.completion_ids or None, done.conversation)


class AnswerLog:
    """`sampling` is a digest of all that decides the answers but their prompts. Threads can share one log.

    A stage gets a new folder when its rewards, its data or `keep` change, so it also takes what other stages have.
    """

    def __init__(self, context: StageContext, sampling: str, wanted: Collection[str]) -> None:
        own, storage = context.task.folder.path, context.storage
        self._file, self._lock = own / f"sampled-{sampling}.jsonl", threading.Lock()
        for other in storage.children(own.parent):
            if other != own:
                storage.pull(other, lambda name: str(name) == self._file.name)
        files = [*own.parent.glob(f"*/{self._file.name}"), self._file]
        rows = {row["id"]: row for file in files for row in read_rows(file) if row["id"] in wanted}
        for row in rows.values():
            check_format(row, self._file)
        # Written anew, since a crash can leave half a line.
        write_atomically(self._file, "".join(json.dumps(row) + "\n" for row in rows.values()))
        self.answers = {name: _answer(row) for name, row in rows.items()}

    def add(self, name: str, answer: Answer) -> None:
        row: dict[str, Any] = {"format": FORMAT, "id": name} | asdict(answer)
        if answer.conversation and (state := answer.conversation.state):
            attributes = {key: base64.b64encode(value).decode() for key, value in state[1].items()}
            row["conversation"]["state"] = [state[0], attributes]
        with self._lock:
            append_row(self._file, row)
            self.answers[name] = answer


def _answer(row: dict[str, Any]) -> Answer:
    if talk := row["conversation"]:
        state = talk["state"] and (talk["state"][0], {k: base64.b64decode(v) for k, v in talk["state"][1].items()})
        talk = Conversation(**talk | {"calls": [ToolCall(**call) for call in talk["calls"]], "state": state})
    return Answer(row["text"], row["cut_off"], row["ids"], talk, row.get("awaits_tool", False))

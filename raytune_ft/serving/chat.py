"""A conversation with a model: answers are streamed, or with tools made by the rollout loop that training uses."""

import asyncio
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path

from raytune_ft.core.errors import InputError
from raytune_ft.evaluation.prompting import Messages
from raytune_ft.rollouts.trajectory import Trajectory
from raytune_ft.serving.completions import ChatCompletion
from raytune_ft.serving.engines import Engine
from raytune_ft.serving.protocol import ApiError, ChatRequest
from raytune_ft.stage.origin import newest_first, read_origin
from raytune_ft.tools.agent import Agent
from raytune_ft.tools.settings import ToolSpec

_NEW = "/new"
_CUT_OFF = "The answer was cut off, by --max-tokens or by the end of the model's context."


@dataclass(frozen=True)
class Chat:
    engine: Engine
    write: Callable[[str], None]  # the model's words
    note: Callable[[str], None]
    system: str | None = None
    history: bool = True
    max_tokens: int = 1024
    temperature: float = 0

    def run(self, lines: Iterator[str], tools: Sequence[ToolSpec] = ()) -> None:
        agent = self._agent(tools) if tools else None
        for first in (line for line in lines if line != _NEW):
            later = takewhile(_NEW.__ne__, lines if self.history else islice(lines, 0))
            if agent:
                self._converse_with_tools(agent, first, later)
            else:
                self._converse(first, later)

    @property
    def _opening(self) -> Messages:
        return [] if self.system is None else [{"role": "system", "content": self.system}]

    def _converse(self, said: str | None, later: Iterator[str]) -> None:
        turns: Messages = []
        while said is not None:
            asked = [*turns, {"role": "user", "content": said}]
            try:
                asked, completion = self._fitted(asked)
            except (ApiError, InputError) as error:
                self.note(f"Not answered: {error}.")
            else:
                turns = [*asked, {"role": "assistant", "content": asyncio.run(self._stream(completion))}]
            said = next(later, None)

    def _fitted(self, turns: Messages) -> tuple[Messages, ChatCompletion]:
        """Leaves out the oldest exchanges, until the answer has its room or half of the context."""
        request = ChatRequest.model_validate({"messages": self._opening + turns, "temperature": self.temperature})
        most = self.engine.context - min(self.max_tokens, self.engine.context // 2)
        if len(turns) == 1 or len(self.engine.encode(request.conversation)) <= most:
            return turns, ChatCompletion(self.engine, request, self.max_tokens)
        self.note("The oldest exchange is left out, to fit the model's context.")
        return self._fitted(turns[2:])

    async def _stream(self, completion: ChatCompletion) -> str:
        async with aclosing(completion.deltas()) as deltas:
            async for chunk in deltas:
                self.write(chunk["delta"].get("content", ""))
        self.write("\n")
        if completion.choices[0].finish_reason == "length":
            self.note(_CUT_OFF)
        return completion.choices[0].content

    def _agent(self, tools: Sequence[ToolSpec]) -> Agent:
        limits = {
            "context_length": self.engine.context,
            "answer_tokens": min(self.max_tokens, self.engine.context // 2),
        }
        rendering = self.engine.prompting.rendering.model_copy(update=limits)
        return Agent(tools, self.engine.tokenizer, rendering, max_tokens=self.max_tokens)

    def _converse_with_tools(self, agent: Agent, first: str, later: Iterator[str]) -> None:
        shown = 0

        def asked(text: str) -> Messages | str:
            messages = [*self._opening, {"role": "user", "content": text}]
            return self.engine.prompting.complete(self.engine.tokenizer, messages)

        def reply(so_far: Trajectory) -> str | None:
            nonlocal shown
            for call in so_far.calls[shown:]:
                self.note(f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)}) → {call.result}")
            shown = len(so_far.calls)
            self.write(f"{so_far.answer}\n")
            if so_far.outcome.cut_short:
                self.note(_CUT_OFF)
            return next(later, None)

        agent.converse(self.engine.sampler, [{"prompt": asked(first)}], user=reply)


def was_trained_on_a_table(folder: Path | None) -> bool:
    """Whether its last stage made each prompt from a row's columns, so that it has seen no second turn."""
    stage = next(iter(newest_first(read_origin(folder) if folder else {})), {})
    sources = stage.get("settings", {}).get("data")
    return isinstance(sources, list) and all(source.get("prompt") for source in sources)

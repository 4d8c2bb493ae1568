"""Chat completions from an engine: stop strings, tool calls, finish reasons and usage."""

import asyncio
import json
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from raytune_ft.data.tool_calls import CallFormat
from raytune_ft.serving.engines import Engine, Progress
from raytune_ft.serving.protocol import ApiError, ChatRequest
from raytune_ft.speed.sampling.options import Options


@dataclass
class Choice:
    index: int
    content: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    finish_reason: str | None = None
    tokens: int = 0


class ChatCompletion:
    """Making one tokenises the prompt, and refuses one that doesn't fit. `deltas` fills in its choices."""

    def __init__(self, engine: Engine, request: ChatRequest, max_tokens: int) -> None:
        self._engine, self._request, self._tools = engine, request, request.offered_tools
        self._prompt = engine.encode(request.conversation, self._tools)
        if not self._prompt:
            raise ApiError(400, "the messages are empty, so there is nothing to continue", "messages")
        if (room := engine.context - len(self._prompt)) < 1:
            too_long = f"the prompt has {len(self._prompt):,} tokens, and the model's context holds {engine.context:,}"
            raise ApiError(400, too_long, "messages", "context_length_exceeded")
        limit = min(request.max_completion_tokens or request.max_tokens or max_tokens, room)
        self._options = Options(limit, request.temperature, request.top_p, request.top_k, request.min_p)
        self._seed = secrets.randbits(63) if request.seed is None else request.seed
        self.choices = [Choice(index) for index in range(request.n)]

    @property
    def usage(self) -> dict[str, int]:
        asked, written = len(self._prompt), sum(choice.tokens for choice in self.choices)
        return {"prompt_tokens": asked, "completion_tokens": written, "total_tokens": asked + written}

    async def deltas(self) -> AsyncGenerator[dict[str, Any], None]:
        """The choices of a stream's chunks, as they come. Closing the generator drops the work."""
        found: asyncio.Queue[Any] = asyncio.Queue()
        tasks = [asyncio.create_task(self._write(choice, found)) for choice in self.choices]
        try:
            for task in tasks:
                task.add_done_callback(found.put_nowait)
            for _ in tasks:
                while isinstance(item := await found.get(), dict):
                    yield item
                item.result()
        finally:
            for task in tasks:
                task.cancel()

    async def _write(self, choice: Choice, found: asyncio.Queue[Any]) -> None:
        def send(**delta: Any) -> None:
            found.put_nowait({"index": choice.index, "delta": delta, "finish_reason": choice.finish_reason})

        def extend_to(text: str) -> None:
            if len(text) > len(choice.content):
                send(content=text[len(choice.content) :])
                choice.content = text

        send(role="assistant", content="")
        now, stop, stops = Progress(), None, self._request.stop
        growing = self._engine.generate(self._prompt, self._options, self._seed + choice.index, bool(self._tools))
        async with aclosing(growing):
            async for now in growing:
                if (stop := _first_stop(now.text, stops)) is not None:
                    break
                if not self._tools:  # only the finished answer shows whether it is a call
                    extend_to(_settled(now.text, stops))
        text, is_cut_off = now.text[:stop], now.cut_off and stop is None
        if self._tools and stop is None and not is_cut_off:
            text, choice.tool_calls = self._with_calls(now)
        extend_to(text)
        if choice.tool_calls:
            send(tool_calls=[{"index": index} | call for index, call in enumerate(choice.tool_calls)])
        choice.finish_reason = "tool_calls" if choice.tool_calls else "length" if is_cut_off else "stop"
        choice.tokens = now.tokens
        send()

    def _with_calls(self, answer: Progress) -> tuple[str, list[dict[str, Any]]]:
        """The content and the calls, parsed as in training. A malformed call stays text."""
        form = CallFormat(self._engine.tokenizer, self._engine.prompting.rendering)
        message = form.parse(self._prompt, answer.ids, self._tools)
        if not (message and message.get("tool_calls")):
            return answer.text, []
        calls = [
            {
                "id": f"call_{secrets.token_hex(12)}",
                "type": "function",
                "function": {"name": function["name"], "arguments": json.dumps(function["arguments"])},
            }
            for function in (call["function"] for call in message["tool_calls"])
        ]
        return message["content"], calls if self._request.parallel_tool_calls else calls[:1]


def _first_stop(text: str, stops: list[str]) -> int | None:
    """Where the stop string starts that was complete first, however many tokens came in one pass."""
    found = [(start + len(stop), start) for stop in stops if (start := text.find(stop)) >= 0]
    return min(found)[1] if found else None


def _settled(text: str, stops: list[str]) -> str:
    """Without an end that may yet become a stop string, or that is the first bytes of a character."""
    text = text.rstrip("\ufffd")
    starts = range(max(0, len(text) - max(map(len, stops), default=0)), len(text))
    return text[: next((at for at in starts if any(stop.startswith(text[at:]) for stop in stops)), len(text))]

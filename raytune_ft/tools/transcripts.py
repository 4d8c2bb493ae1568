"""How a conversation with tools reaches the model: as tokens that only ever grow, or as messages for an endpoint."""

import json
from dataclasses import replace
from typing import Any

from raytune_ft.core.errors import RunError
from raytune_ft.data.chat import render_prompt
from raytune_ft.data.messages import Message
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.tool_calls import CallFormat, as_call
from raytune_ft.rollouts.trajectory import Completion, ToolCall, Trajectory
from raytune_ft.tools.service import cut_to

Calls = list[dict[str, Any]]
_ANSWER_TOKENS = 16  # that results are cut to leave room for
_SHORTEST_CUT = 32  # characters


class TokenTranscript:
    """Each prompt is the last one, the sampled tokens, and the results. So what is trained is what was sampled."""

    def __init__(self, tokenizer: Any, rendering: Rendering, max_tokens: int) -> None:
        self._tokenizer, self._rendering, self._max_tokens = tokenizer, rendering, max_tokens
        self._format = CallFormat(tokenizer, rendering)

    def begin(self, own: Trajectory) -> None:
        rendering = self._rendering
        ids = render_prompt(self._tokenizer, own.messages, rendering, own.tools)
        room = min(rendering.limit - max(1, rendering.answer_tokens), rendering.max_prompt_length or len(ids))
        if len(ids) > room and rendering.overlong != "cut":
            raise RunError(
                f"a prompt has {len(ids):,} tokens with its tools and what `reset` added, and there is room for "
                f"{room:,}. Raise max_prompt_length or max_length, or give the stage `overlong: cut`."
            )
        own.prompt = self._format.renderer.cut_start(ids, room)
        own.room = min(self._max_tokens, rendering.limit - len(own.prompt))

    def last_turn(self, own: Trajectory) -> tuple[Completion, Message | None]:
        """The message is None for a malformed call."""
        completion = own.steps[-1].completion
        if len(completion.ids) > (own.room or 0):  # a sampler with one limit for its whole batch
            ids, logprobs = completion.ids[: own.room], completion.logprobs and completion.logprobs[: own.room]
            text = self._tokenizer.decode(ids, skip_special_tokens=True)
            completion = replace(completion, text=text, ids=ids, logprobs=logprobs, cut_off=True)
            own.steps[-1] = replace(own.steps[-1], completion=completion)
        return completion, self._format.parse(completion.prompt_ids, completion.ids, own.tools)

    def go_on(self, own: Trajectory, calls: Calls, results: list[ToolCall]) -> tuple[list[ToolCall], bool]:
        """Gives the results as the model is shown them, and whether any token is left for its next turn."""
        completion = own.steps[-1].completion
        room = (own.room or 0) - len(completion.ids)
        shown, characters = results, max(len(each.result) for each in results)
        while True:
            between = self._format.result_ids(result_messages(calls, shown), own.tools)
            characters = min(characters * 3 // 4, characters * max(room, 0) // len(between))
            if len(between) + _ANSWER_TOKENS <= room or characters < _SHORTEST_CUT:
                break
            shown = [cut_to(each, characters) for each in results]
        own.prompt, own.room = completion.prompt_ids + completion.ids + between, room - len(between)
        return shown, own.room > 0


class MessageTranscript:
    """The server writes and parses the calls, and its sampler limits each turn."""

    def begin(self, own: Trajectory) -> None:
        own.prompt = _for_a_server(own.messages)

    def last_turn(self, own: Trajectory) -> tuple[Completion, Message | None]:
        completion = own.steps[-1].completion
        message: Message = {"role": "assistant", "content": completion.text}
        try:
            calls = [as_call(call) for call in completion.tool_calls or ()]
        except ValueError:
            return completion, None
        calls = [{"id": f"call_{len(own.steps)}_{number}"} | call for number, call in enumerate(calls)]
        return completion, message | ({"tool_calls": calls} if calls else {})

    def go_on(self, own: Trajectory, calls: Calls, results: list[ToolCall]) -> tuple[list[ToolCall], bool]:
        own.prompt = _for_a_server(own.messages + result_messages(calls, results))
        return results, True


def result_messages(calls: Calls, results: list[ToolCall]) -> list[Message]:
    """A malformed call has a result, but no entry in `calls`."""
    ids = [{"tool_call_id": call["id"]} if "id" in call else {} for call in calls] or [{}]
    return [
        {"role": "tool", "name": result.name, "content": result.result} | link
        for result, link in zip(results, ids, strict=True)
    ]


def _for_a_server(messages: list[Message]) -> list[Message]:
    """OpenAI's API wants arguments as JSON text, and refuses a result that answers no call."""

    def written(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": text}}

    def sent(message: Message) -> Message:
        if message["role"] == "tool" and "tool_call_id" not in message:
            return {"role": "user", "content": message["content"]}
        return (
            message | {"tool_calls": list(map(written, message["tool_calls"]))} if "tool_calls" in message else message
        )

    return list(map(sent, messages))

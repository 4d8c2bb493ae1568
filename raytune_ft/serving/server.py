"""The HTTP server: OpenAI's /v1/chat/completions and /v1/models, and who may call them."""

import asyncio
import os
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING, Any

import uvicorn
from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from raytune_ft.core.credentials import is_loopback
from raytune_ft.core.errors import InputError, first_line
from raytune_ft.core.masking import masked
from raytune_ft.serving.protocol import ApiError, ChatRequest, event

if TYPE_CHECKING:
    from raytune_ft.serving.completions import ChatCompletion
    from raytune_ft.serving.engines import Engine

KEY_VARIABLE = "RAYTUNE_FT_SERVE_KEY"
_BYTES_PER_TOKEN, _SPARE_BYTES = 24, 1 << 16  # of a request; far more than any prompt that fits needs
_GRACE_SECONDS = 5


def key_for(host: str) -> str:
    """Empty where none is set, which only loopback allows."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not key and not is_loopback(url_of(host, 0)):
        raise InputError(f"--host {host} lets other machines in, so it needs a key: set {KEY_VARIABLE}")
    return key


def url_of(host: str, port: int, path: str = "/v1") -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{port}{path}"


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"can't listen on {host}, port {port}: {error.strerror}; try another --port") from None
    # asyncio leaves this unset on a socket that it is handed, and each reply then waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def make_server(engine: "Engine", name: str, key: str, max_tokens: int, warn: Callable[[str], None]) -> uvicorn.Server:
    """`max_tokens` is for requests that set no limit. `warn` is told of each failure that is the server's own."""
    from raytune_ft.serving.completions import ChatCompletion

    async def admit(request: Request) -> None:
        _admit(request, key)

    def as_api_error(error: Exception) -> ApiError:
        if isinstance(error, ApiError):
            return error
        if isinstance(error, HTTPException):
            return ApiError(error.status_code, f"{error.detail}; this server has /v1/chat/completions and /v1/models")
        if isinstance(error, InputError | ClientDisconnect):
            return ApiError(400, str(error))
        warn(f"a request failed: {type(error).__name__}: {error}")
        return ApiError(500, masked(first_line(error)))

    async def refuse(_: Request, error: Exception) -> Response:
        failure = as_api_error(error)
        return JSONResponse(failure.body, failure.status)

    app = FastAPI(
        openapi_url=None, dependencies=[Depends(admit)], exception_handlers={ApiError: refuse, HTTPException: refuse}
    )
    model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "raytune-ft"}

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [model]}

    @app.get("/v1/models/{asked:path}")
    async def one_model(asked: str) -> dict[str, Any]:
        if asked != name:
            raise ApiError(404, f"this server has only the model '{name}'", "model", "model_not_found")
        return model

    @app.post("/v1/chat/completions")
    async def complete(request: Request) -> Response:
        try:
            asked = ChatRequest.parse(await _body(request, _SPARE_BYTES + _BYTES_PER_TOKEN * engine.context))
            completion = await asyncio.to_thread(ChatCompletion, engine, asked, max_tokens)
            head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": name}
            if asked.stream:
                events = _events(completion, head, asked.stream_options.include_usage, as_api_error)
                return StreamingResponse(events, media_type="text/event-stream")
            return JSONResponse(await _while_connected(request, _whole(completion, head)))
        except Exception as error:
            return await refuse(request, error)

    config = uvicorn.Config(app, log_level="critical", lifespan="off", timeout_graceful_shutdown=_GRACE_SECONDS)
    return uvicorn.Server(config)


def _admit(request: Request, key: str) -> None:
    if key:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode("latin-1"), key.encode()):
            raise ApiError(401, f"the API key is not the server's {KEY_VARIABLE}", code="invalid_api_key")
        return
    # A web page from anywhere can make its reader's browser call loopback.
    host = f"http://{request.headers.get('host', 'localhost')}"
    with suppress(ValueError):
        if is_loopback(host) and is_loopback(request.headers.get("origin", host)):
            return
    raise ApiError(403, f"a request under another host's name, or from its web page, needs a key: set {KEY_VARIABLE}")


async def _body(request: Request, limit: int) -> bytes:
    """Refuses one over the limit before reading the rest of it."""
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > limit:
            too_long = f"the request is over {limit:,} bytes, which is more than the model's context holds"
            raise ApiError(413, too_long, "messages", "context_length_exceeded")
    return bytes(body)


async def _while_connected(request: Request, work: Any) -> Any:
    """Cancels the work of a client that leaves. Once the body is read, that is all that is left to receive."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


async def _whole(completion: "ChatCompletion", head: dict[str, Any]) -> dict[str, Any]:
    async with aclosing(completion.deltas()) as deltas:
        async for _ in deltas:
            pass
    choices = []
    for choice in completion.choices:
        calls = {"content": choice.content or None, "tool_calls": choice.tool_calls} if choice.tool_calls else {}
        message = {"role": "assistant", "content": choice.content} | calls
        choices.append({"index": choice.index, "message": message, "finish_reason": choice.finish_reason})
    return head | {"object": "chat.completion", "choices": choices, "usage": completion.usage}


async def _events(
    completion: "ChatCompletion", head: dict[str, Any], with_usage: bool, as_api_error: Callable[[Exception], ApiError]
) -> AsyncIterator[str]:
    head = head | {"object": "chat.completion.chunk"}
    try:
        async with aclosing(completion.deltas()) as deltas:
            async for delta in deltas:
                yield event(head | {"choices": [delta]})
    except Exception as error:  # the status has been sent
        yield event(as_api_error(error).body)
        return
    if with_usage:
        yield event(head | {"choices": [], "usage": completion.usage})
    yield "data: [DONE]\n\n"

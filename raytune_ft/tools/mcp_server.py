"""The tools of an MCP server, over streamable HTTP. Each conversation has a session of its own."""

import asyncio
import ssl
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from functools import cache
from typing import Any, ClassVar, Self
from urllib.parse import urlsplit

from pydantic import model_validator

from raytune_ft.core.credentials import is_encrypted_or_local, is_loopback
from raytune_ft.core.errors import InputError, did_you_mean, first_line
from raytune_ft.core.extras import require
from raytune_ft.core.pools import ActorLost
from raytune_ft.core.secrets import resolved, without_secrets
from raytune_ft.core.settings import error_at
from raytune_ft.core.threads import event_loop
from raytune_ft.tools.base import Schema, TimedOut, ToolOptions, Toolset

_CONNECT_SECONDS = 15
_SESSION_GONE = (-32000, 32600)  # the client library's codes for a closed connection and an unknown session


class McpServer(ToolOptions):
    only_how_it_runs: ClassVar[set[str]] = {"api_key"}

    url: str
    api_key: str | None = None  # sent as a bearer token
    only: tuple[str, ...] = ()  # the tools to offer; by default all

    @model_validator(mode="after")
    def _can_be_reached(self) -> Self:
        if urlsplit(self.url).scheme not in ("http", "https"):
            raise error_at("url", "should look like http://127.0.0.1:8000/mcp")
        if self.api_key and not is_encrypted_or_local(self.url):
            raise error_at("api_key", "plain HTTP would show it to the network; use https, or 127.0.0.1")
        return self

    def by_content(self) -> dict[str, str]:
        return {"url": without_secrets(self.url)}

    def toolset(self, seconds: float) -> Toolset:
        require("mcp", extra="mcp", wanted_for="an MCP server")
        session = _Session(self, seconds, [])
        try:
            schemas = {schema["function"]["name"]: schema for schema in session.listed()}
        finally:
            session.close()
        for name in self.only:
            if name not in schemas:
                raise InputError(f"{self.url} has no tool '{name}'; {did_you_mean(name, schemas)}")
        session.schemas = [schemas[name] for name in self.only or schemas]
        return session


class _Session(Toolset):
    """It connects when it is first used."""

    def __init__(self, server: McpServer, seconds: float, schemas: list[Schema]) -> None:
        self._server, self._seconds, self.schemas = server, seconds, schemas
        self._client: Future[Any] = Future()
        self._closing = asyncio.Event()
        self._connection: Future[None] | None = None

    def open(self, row: dict[str, Any]) -> Toolset:
        return _Session(self._server, self._seconds, self.schemas)

    def listed(self) -> list[Schema]:
        from mcp.types import PaginatedRequestParams

        async def all_pages(client: Any) -> list[Any]:
            pages = [await client.list_tools()]
            while pages[-1].nextCursor:
                pages.append(await client.list_tools(params=PaginatedRequestParams(cursor=pages[-1].nextCursor)))
            return [tool for page in pages for tool in page.tools]

        functions = [
            {"name": tool.name, "description": tool.description or "", "parameters": tool.inputSchema}
            for tool in self._required(all_pages)
        ]
        return [{"type": "function", "function": function} for function in functions]

    def call(self, name: str, arguments: dict[str, Any]) -> str:
        try:
            result = self._ask(lambda client: client.call_tool(name, arguments), self._seconds)
        except TimedOut:
            self._required(lambda client: client.send_ping())  # a server that died in mid-call looks the same
            raise
        text = "\n".join(getattr(part, "text", f"[{part.type}]") for part in result.content)
        if result.isError:
            raise RuntimeError(text)
        return text or str(result.structuredContent or "")

    def close(self) -> None:
        event_loop().call_soon_threadsafe(self._closing.set)
        if self._connection:
            wait([self._connection], _CONNECT_SECONDS if self._client.done() else 0)
            self._connection.cancel()

    def _required(self, request: Callable[[Any], Coroutine[Any, Any, Any]]) -> Any:
        try:
            return self._ask(request, _CONNECT_SECONDS)
        except TimedOut:
            raise self._lost(None) from None

    def _ask(self, request: Callable[[Any], Coroutine[Any, Any, Any]], seconds: float) -> Any:
        from mcp import McpError

        if self._connection is None:
            url, key = resolved(self._server.url), resolved(self._server.api_key)
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            self._connection = asyncio.run_coroutine_threadsafe(self._stay_connected(url, headers), event_loop())
        wait([self._client, self._connection], _CONNECT_SECONDS, "FIRST_COMPLETED")
        if self._connection.done() or not self._client.done():
            raise self._lost(self._connection.exception() if self._connection.done() else None)
        answer = asyncio.run_coroutine_threadsafe(request(self._client.result()), event_loop())
        wait([answer, self._connection], seconds, "FIRST_COMPLETED")
        if answer.cancel():
            raise self._lost(self._connection.exception()) if self._connection.done() else TimedOut
        error = answer.exception()
        is_tools_own = isinstance(error, McpError) and error.error.code not in _SESSION_GONE
        if error and not (is_tools_own or isinstance(error, RuntimeError)):  # that is a result unlike its schema
            raise self._lost(error)
        return answer.result()

    async def _stay_connected(self, url: str, headers: dict[str, str]) -> None:
        """The client library must be entered and left in one task."""
        import httpx
        from mcp import ClientSession
        from mcp.client.streamable_http import streamable_http_client

        timeout = httpx.Timeout(_CONNECT_SECONDS, read=None)
        http = httpx.AsyncClient(headers=headers, timeout=timeout, verify=_trusted(), trust_env=not is_loopback(url))
        async with (
            http,
            streamable_http_client(url, http_client=http) as (read, write, _),
            ClientSession(read, write) as client,
        ):
            await client.initialize()
            self._client.set_result(client)
            await self._closing.wait()

    def _lost(self, error: BaseException | None) -> ActorLost:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        cause = first_line(error) if error else f"no answer in {_CONNECT_SECONDS} s"
        return ActorLost(f"the MCP server at {self._server.url} can't be reached ({cause})")


@cache
def _trusted() -> ssl.SSLContext:
    return ssl.create_default_context()

"""The client for servers that speak OpenAI's chat API: vLLM, llama-server, Ollama or a hosted model."""

import json
import logging
import os
import ssl
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import SplitResult, urlsplit

import openai

from raytune_ft.core.credentials import is_encrypted_or_local, is_loopback
from raytune_ft.core.errors import InputError, RunError, first_line
from raytune_ft.core.threads import map_at_once
from raytune_ft.envs.interface import Messages
from raytune_ft.rollouts.trajectory import Completion, Trajectory, as_messages

logger = logging.getLogger(__name__)

KEY_VARIABLE = "RAYTUNE_FT_ENDPOINT_KEY"
_OPENAI_HOST, _OPENAI_VARIABLE = "api.openai.com", "OPENAI_API_KEY"
_HEADERS = ("host", "accept", "accept-encoding", "connection", "content-length", "content-type", "user-agent")
_OPTIONAL = ("max_tokens", "temperature", "top_p", "n", "seed")  # reasoning models refuse some, each in its own way
_CONCURRENCY = 8


@dataclass(frozen=True)
class Reply:
    text: str
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # as OpenAI writes them
    cut_off: bool = False  # by the limit on tokens


class Endpoint:
    """Threads can share one. It retries what may pass; then a dead server is a RunError, and a refusal an InputError.

    `key` is a job's `api_key`, which may be empty. None, as for --endpoint, stands for RAYTUNE_FT_ENDPOINT_KEY.
    OPENAI_API_KEY takes its place for OpenAI, and goes to no other server.
    """

    def __init__(self, url: str, model: str, key: str | None = None, *, timeout: float = 120, retries: int = 4) -> None:
        try:
            address = urlsplit(url)
            usable = address.scheme in ("http", "https") and address.hostname and address.port != 0
        except ValueError:
            usable = False
        if not usable or address.username is not None or address.query:
            where = KEY_VARIABLE if key is None else "`api_key`"
            raise InputError(f"an endpoint looks like http://HOST:PORT/v1, with any key in {where}")
        path = address.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self.url, self._model = f"{address.scheme}://{address.netloc}{path}", model
        self._key_source, self._key = _key_for(address, key)
        self._refused: set[str] = set()
        http = openai.DefaultHttpxClient(
            verify=ssl.create_default_context(),  # the system's certificates
            trust_env=not is_loopback(self.url),  # no proxy for this machine
            follow_redirects=False,  # they lead to an address that the user did not name
            event_hooks={"request": [] if address.hostname == _OPENAI_HOST else [self._set_headers]},
        )
        self._client = openai.OpenAI(
            base_url=self.url, api_key=self._key or "none", timeout=timeout, max_retries=retries, http_client=http
        )

    def complete(
        self,
        messages: Messages,
        max_tokens: int,
        *,
        temperature: float = 0,
        top_p: float = 1,
        n: int = 1,
        tools: Sequence[dict[str, Any]] | None = None,
        seed: int | None = None,
    ) -> list[Reply]:
        """Always `n` replies: a server that gives fewer is asked again."""
        body = {"model": self._model, "messages": messages, "temperature": temperature, "max_tokens": max_tokens}
        body |= ({"top_p": top_p} if top_p < 1 else {}) | ({"tools": list(tools)} if tools else {})
        replies: list[Reply] = []
        while missing := n - len(replies):
            more = ({"n": missing} if missing > 1 else {}) | ({} if seed is None else {"seed": seed + len(replies)})
            replies += self._replies(self._post(body | more))[:missing]
        return replies

    def _post(self, body: dict[str, Any]) -> str:
        sent = {name: value for name, value in body.items() if name not in self._refused}
        if "max_tokens" not in sent:
            sent["max_completion_tokens"] = body["max_tokens"]
        try:
            # In ASCII, so that any text can be sent, and read as text, since the client's own parsing checks nothing.
            return self._client.post("/chat/completions", cast_to=str, content=json.dumps(sent).encode())
        except openai.APIConnectionError as error:
            cause = first_line(error.__cause__ or error)
        except openai.APIStatusError as error:
            if name := _refused_parameter(error, sent):
                if name not in {*self._refused, "max_tokens", "n"}:
                    logger.warning("%s takes no %s of %s, so it uses its own", self._model, name, sent[name])
                self._refused.add(name)
                return self._post(body)
            cause = f"status {error.status_code}: {self._excerpt(error.response.text)}"
            if error.status_code in (401, 403):
                cause += f"; {'check' if self._key else 'put its key in'} {self._key_source}"
            if error.status_code < 500 and error.status_code not in (408, 409, 429):
                raise InputError(f"{self.url} refused model '{self._model}' with {cause}") from None
        raise RunError(f"{self.url} gave no answer in {self._client.max_retries + 1} tries ({cause})")

    def _replies(self, text: str) -> list[Reply]:
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            replies = [
                # A model that spent its tokens on thinking has no content.
                Reply(said.get("content") or "", said.get("tool_calls") or [], each.get("finish_reason") == "length")
                for each in json.loads(text)["choices"]
                for said in [each["message"]]
            ]
            if replies and all(isinstance(reply.text, str) for reply in replies):
                return replies
        raise RunError(f"{self.url} did not reply with a chat completion: {self._excerpt(text)}")

    def _set_headers(self, request: Any) -> None:
        """The client adds what OPENAI_ORG_ID, OPENAI_CUSTOM_HEADERS and the like hold, which is meant for OpenAI."""
        for name in [name for name in request.headers if name not in _HEADERS]:
            del request.headers[name]
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"

    def _excerpt(self, body: str) -> str:
        text = " ".join(body.split())
        return (text.replace(self._key, "…") if self._key else text)[:300]


class EndpointSampler:
    def __init__(self, url: str, model: str, max_new_tokens: int, temperature: float = 0, top_p: float = 1) -> None:
        self._endpoint, self._max_new_tokens = Endpoint(url, model), max_new_tokens
        self._temperature, self._top_p = temperature, top_p

    def __call__(self, waiting: Sequence[Trajectory]) -> list[Completion]:
        return map_at_once(self._answer, waiting, _CONCURRENCY, finish_started=False)

    def _answer(self, trajectory: Trajectory) -> Completion:
        messages = as_messages(trajectory.prompt)
        [reply] = self._endpoint.complete(
            messages, self._max_new_tokens, temperature=self._temperature, top_p=self._top_p, tools=trajectory.tools
        )
        return Completion(reply.text, cut_off=reply.cut_off, tool_calls=reply.tool_calls)


def _refused_parameter(error: openai.APIStatusError, sent: dict[str, Any]) -> str | None:
    """One that the model doesn't support. A value that is merely out of range is the user's to mend."""
    message = error.message.lower()
    if error.status_code != 400 or not any(words in message for words in ("support", "deprecated", "only one")):
        return None
    named = (name for name in _OPTIONAL if error.param == name or f"'{name}'" in message or f"`{name}`" in message)
    return next((name for name in named if name in sent), None)


def _key_for(address: SplitResult, given: str | None) -> tuple[str, str]:
    """Where the key that is meant for this server comes from, and its value."""
    if not given and address.hostname == _OPENAI_HOST:
        source, key = _OPENAI_VARIABLE, os.environ.get(_OPENAI_VARIABLE, "")
    elif given is None:
        source, key = KEY_VARIABLE, os.environ.get(KEY_VARIABLE, "")
    else:
        source, key = "`api_key`", given
    key = key.strip()
    if key and not is_encrypted_or_local(address.geturl()):
        raise InputError(
            f"{source} is set, and plain HTTP would show it to the network. Use https://{address.netloc}, "
            f"forward the server's port to 127.0.0.1, or unset {source} if the server needs no key."
        )
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{source} holds a line break or another character that no key has")
    return source, key

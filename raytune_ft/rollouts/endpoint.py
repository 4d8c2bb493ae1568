"""Sampling from a server that speaks OpenAI's chat API: vLLM, llama-server, Ollama or a hosted model."""

import json
import os
import ssl
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import SplitResult, urlsplit

import httpx
import tenacity

from raytune_ft.core.credentials import is_encrypted_or_local, is_loopback
from raytune_ft.core.errors import InputError, RunError, first_line
from raytune_ft.core.threads import map_at_once
from raytune_ft.rollouts.trajectory import Trajectory, as_messages

KEY_VARIABLE = "RAYTUNE_FT_ENDPOINT_KEY"
_OPENAI_HOST, _OPENAI_VARIABLE = "api.openai.com", "OPENAI_API_KEY"
_RETRIED_STATUSES = {408, 429, 500, 502, 503, 504}
_LONGEST_WAIT_SECONDS = 60
_CONCURRENCY = 8


class EndpointSampler:
    """Greedy. The key, if one is needed, comes from RAYTUNE_FT_ENDPOINT_KEY or, for OpenAI alone, OPENAI_API_KEY."""

    def __init__(
        self, url: str, model: str, max_new_tokens: int, *, timeout: float = 120, retries: int = 4, backoff: float = 1
    ) -> None:
        try:
            address = urlsplit(url)
            usable = address.scheme in ("http", "https") and address.hostname and address.port != 0
        except ValueError:
            usable = False
        if not usable or address.username is not None or address.query:
            raise InputError(f"an endpoint looks like http://HOST:PORT/v1, with any key in {KEY_VARIABLE}")
        path = address.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self._url, self._model = f"{address.scheme}://{address.netloc}{path}", model
        self._max_new_tokens, self._timeout, self._tries, self._backoff = max_new_tokens, timeout, retries + 1, backoff
        self._variable, self._key = _key_for(address)
        self._certificates = ssl.create_default_context()  # the system's

    def __call__(self, waiting: Sequence[Trajectory]) -> list[str]:
        key = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        with httpx.Client(
            headers={"Content-Type": "application/json"} | key,
            timeout=self._timeout,
            verify=self._certificates,
            trust_env=not is_loopback(self._url),  # no proxy for this machine
            follow_redirects=False,  # they lead to an address that the user did not name
        ) as client:
            return map_at_once(partial(self._answer, client), waiting, _CONCURRENCY, finish_started=False)

    def _answer(self, client: httpx.Client, trajectory: Trajectory) -> str:
        messages = as_messages(trajectory.prompt)
        body = {"model": self._model, "messages": messages, "temperature": 0, "max_tokens": self._max_new_tokens}
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(httpx.HTTPError),
            stop=tenacity.stop_after_attempt(self._tries),
            wait=self._wait,
            reraise=True,
        )
        try:
            reply = retrying(self._post, client, body)
        except httpx.HTTPError as error:
            raise RunError(f"{self._url} gave no answer in {self._tries} tries ({first_line(error)})") from None
        with suppress(ValueError, LookupError, TypeError):
            content = reply.json()["choices"][0]["message"]["content"]
            if content is None or isinstance(content, str):
                return content or ""  # a model that spent its tokens on thinking has said nothing
        raise RunError(f"{self._url} did not reply with a chat completion: {self._excerpt(reply.content)}")

    def _post(self, client: httpx.Client, body: dict[str, Any]) -> httpx.Response:
        reply = client.post(f"{self._url}/chat/completions", content=json.dumps(body))
        if reply.is_success:
            return reply
        cause = f"status {reply.status_code}: {self._excerpt(reply.content)}"
        if reply.status_code in _RETRIED_STATUSES:
            raise httpx.HTTPStatusError(cause, request=reply.request, response=reply)
        if reply.status_code in (401, 403):
            cause += f"; {'check' if self._key else 'put its key in'} {self._variable}"
        raise InputError(f"{self._url} refused model '{self._model}' with {cause}")

    def _wait(self, state: tenacity.RetryCallState) -> float:
        error = state.outcome and state.outcome.exception()
        asked = error.response.headers.get("Retry-After", "") if isinstance(error, httpx.HTTPStatusError) else ""
        backoff = tenacity.wait_exponential(self._backoff)(state)
        return min(max(backoff, int(asked) if asked.isdecimal() else 0), _LONGEST_WAIT_SECONDS)

    def _excerpt(self, body: bytes) -> str:
        text = " ".join(body.decode(errors="replace").split())
        return (text.replace(self._key, "…") if self._key else text)[:300]


def _key_for(address: SplitResult) -> tuple[str, str]:
    """The variable that is meant for this server, and its value."""
    variable = _OPENAI_VARIABLE if address.hostname == _OPENAI_HOST else KEY_VARIABLE
    key = os.environ.get(variable, "").strip()
    if key and not is_encrypted_or_local(address.geturl()):
        raise InputError(
            f"{variable} is set, and plain HTTP would show it to the network. Use https://{address.netloc}, "
            f"forward the server's port to 127.0.0.1, or unset {variable} if the server needs no key."
        )
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{variable} holds a line break or another character that no key has")
    return variable, key

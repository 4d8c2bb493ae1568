"""Answers from a server that speaks OpenAI's chat API: vLLM, llama-server, Ollama or a hosted model."""

import json
import os
import time
import urllib.error
import urllib.request
from functools import partial
from http.client import HTTPException
from typing import Any
from urllib.parse import SplitResult, urlsplit

from raytune_ft.core.errors import InputError, RunError
from raytune_ft.core.network import is_encrypted_or_local, is_loopback
from raytune_ft.core.threads import map_at_once

KEY_VARIABLE = "RAYTUNE_FT_ENDPOINT_KEY"
_OPENAI_HOST, _OPENAI_VARIABLE = "api.openai.com", "OPENAI_API_KEY"
_PASSING_TROUBLE = {408, 429, 500, 502, 503, 504}
_LONGEST_WAIT_SECONDS = 60


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *arguments: Any) -> None:
        """A redirect would carry the key to an address that the user did not name."""


class EndpointAnswerer:
    """Greedy. The key, if one is needed, comes from RAYTUNE_FT_ENDPOINT_KEY or, for OpenAI alone, OPENAI_API_KEY."""

    def __init__(
        self, url: str, model: str, *, timeout: float = 120, retries: int = 4, backoff: float = 1, concurrency: int = 8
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
        self._timeout, self._retries, self._backoff, self._concurrency = timeout, retries, backoff, concurrency
        self._variable, self._key = _key_for(address)
        proxies = urllib.request.ProxyHandler({} if is_loopback(url) else None)
        self._opener = urllib.request.build_opener(_NoRedirects, proxies)

    def __call__(self, prompts: list[Any], max_new_tokens: int) -> list[str]:
        answer = partial(self._answer, max_new_tokens=max_new_tokens)
        return map_at_once(answer, prompts, self._concurrency, finish_started=False)

    def _answer(self, prompt: Any, max_new_tokens: int) -> str:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        text = self._post({"model": self._model, "messages": messages, "temperature": 0, "max_tokens": max_new_tokens})
        try:
            content = json.loads(text)["choices"][0]["message"]["content"]
            if content is None or isinstance(content, str):
                return content or ""  # a model that spent its tokens on thinking has said nothing
        except (ValueError, LookupError, TypeError):
            pass
        raise RunError(f"{self._url} did not reply with a chat completion: {self._excerpt(text)}")

    def _post(self, body: dict[str, Any]) -> bytes:
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        request = urllib.request.Request(f"{self._url}/chat/completions", json.dumps(body).encode(), headers)
        for attempt in range(self._retries + 1):
            wait = self._backoff * 2**attempt
            try:
                with self._opener.open(request, timeout=self._timeout) as reply:
                    return reply.read()
            except urllib.error.HTTPError as error:
                with error:
                    cause = f"status {error.code}: {self._excerpt(error.read())}"
                if error.code not in _PASSING_TROUBLE:
                    hint = (
                        f"; {'check' if self._key else 'put its key in'} {self._variable}"
                        if error.code in (401, 403)
                        else ""
                    )
                    raise InputError(f"{self._url} refused model '{self._model}' with {cause}{hint}") from None
                if (asked := error.headers.get("Retry-After", "")).isdecimal():
                    wait = max(wait, int(asked))
            except (OSError, HTTPException) as error:
                cause = str(getattr(error, "reason", error))
            if attempt < self._retries:
                time.sleep(min(wait, _LONGEST_WAIT_SECONDS))
        raise RunError(f"{self._url} gave no answer in {self._retries + 1} tries ({cause})")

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

"""Inference engines: they write many answers at once, a few tokens at a time. One is ours, and one llama.cpp's."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from raytune_ft.core.errors import InputError
from raytune_ft.data.chat import is_templated, render_prompt
from raytune_ft.evaluation.prompting import Messages, Prompting
from raytune_ft.export.served import GgufSampler
from raytune_ft.models.identity import context_length
from raytune_ft.models.tokenizers import load_tokenizer
from raytune_ft.pipeline import inference
from raytune_ft.rollouts.samplers import answer_text
from raytune_ft.speed.sampling.options import Options
from raytune_ft.stage.model_settings import ModelSpec

Tools = list[dict[str, Any]] | None
_Update = tuple[list[int], bool] | Exception | None  # the ids so far and whether they were cut off; None ends it
_UNSTATED_CONTEXT = 32768


@dataclass(frozen=True)
class Progress:
    """An answer so far."""

    text: str = ""
    tokens: int = 0
    ids: list[int] = field(default_factory=list)  # only where `with_ids` was asked for
    cut_off: bool = False


class Engine(ABC):
    sampler: Any  # for the rollout loop; it takes token ids
    context: int

    def __init__(self, spec: ModelSpec | None) -> None:
        self._spec = spec

    @cached_property
    def tokenizer(self) -> Any:
        if self._spec is None:
            raise InputError("tools need the model's own tokenizer, and no merged/ folder lies beside this GGUF file")
        return load_tokenizer(self._spec)

    @cached_property
    def prompting(self) -> Prompting:
        return Prompting.of(self._spec.folder if self._spec else None, self.tokenizer)

    def encode(self, messages: Messages, tools: Tools = None) -> list[int]:
        """As in training. A lone question is asked as `generate` asks it, but can't bring turns of its own."""
        tokenizer, prompting, question = self.tokenizer, self.prompting, _lone_question(messages)
        is_plain = question and not tools and not is_templated(tokenizer, question, prompting.rendering)
        prompt = prompting.complete(tokenizer, question if is_plain else messages)
        return render_prompt(tokenizer, prompt, prompting.rendering, tools)

    @abstractmethod
    def generate(
        self, prompt: list[int], options: Options, seed: int, with_ids: bool
    ) -> AsyncGenerator[Progress, None]:
        """The answer as it grows. Closing the generator drops the work."""


class ModelEngine(Engine):
    """Continuous batching on our sampler. One thread runs the model, and takes and drops requests between passes."""

    def __init__(self, sampler: Any, spec: ModelSpec, thread: ThreadPoolExecutor) -> None:
        super().__init__(spec)
        self.sampler, self.context = sampler, context_length(spec) or _UNSTATED_CONTEXT
        _ = self.prompting  # loaded now, so that no request waits for it
        self._thread, self._is_stepping = thread, False
        self._listeners: dict[Any, Callable[[_Update], Any]] = {}  # by request

    async def generate(
        self, prompt: list[int], options: Options, seed: int, with_ids: bool
    ) -> AsyncGenerator[Progress, None]:
        updates: asyncio.Queue[_Update] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def tell(update: _Update) -> None:
            loop.call_soon_threadsafe(updates.put_nowait, update)

        try:
            await asyncio.wrap_future(self._thread.submit(self._add, prompt, options, seed, tell))
            told = 0
            while (update := await updates.get()) is not None:
                if isinstance(update, Exception):
                    raise update
                ids, cut_off = update
                while told < len(ids):  # a pass may give many, and a stop string ends the answer among them
                    told += 1
                    text = answer_text(self.tokenizer, ids[:told], self.sampler.stop_ids)
                    yield Progress(text, told, ids[:told], cut_off and told == len(ids))
        finally:
            self._thread.submit(self._drop, tell)

    def _add(self, prompt: list[int], options: Options, seed: int, tell: Callable[..., Any]) -> None:
        self._listeners[self.sampler.submit(prompt, seed, **asdict(options))] = tell
        if not self._is_stepping:
            self._is_stepping = True
            self._thread.submit(self._step)

    def _drop(self, tell: Callable[..., Any]) -> None:
        for request in [request for request, listener in self._listeners.items() if listener is tell]:
            self.sampler.cancel(request)
            del self._listeners[request]

    def _step(self) -> None:
        try:
            for request in self.sampler.step() if self._listeners else ():
                self._listeners[request]((list(request.ids), request.cut_off))
                if request.done:
                    self._listeners.pop(request)(None)
        except Exception as error:  # such as running out of memory: these requests fail, and later ones are served
            while self._listeners:
                request, tell = self._listeners.popitem()
                self.sampler.cancel(request)
                tell(error)
        finally:
            self._is_stepping = bool(self._listeners)
        if self._is_stepping:
            self._thread.submit(self._step)


class GgufEngine(Engine):
    """llama-server does the batching. `spec` is the merged model beside the file, which only tools need."""

    def __init__(self, sampler: GgufSampler, spec: ModelSpec | None) -> None:
        super().__init__(spec)
        self.sampler, self.context = sampler, sampler.server.context

    def encode(self, messages: Messages, tools: Tools = None) -> list[int]:
        if tools:
            return super().encode(messages, tools)
        return self.sampler.encode(_lone_question(messages) or messages)

    async def generate(
        self, prompt: list[int], options: Options, seed: int, with_ids: bool
    ) -> AsyncGenerator[Progress, None]:
        now = Progress()
        # Its stream leaves out the tokens that hold only a part of a character.
        async with aclosing(self.sampler.server.parts(prompt, options, seed, stream=not with_ids)) as parts:
            async for part in parts:
                tokens, ids = part["tokens_predicted"], part["tokens"]
                now = Progress(now.text + part["content"], tokens, ids, part.get("stop_type") == "limit")
                yield now


@contextmanager
def open_engine(
    model: str, llama_cpp: Path | None, trust_remote_code: bool, max_tokens: int, temperature: float = 0.0
) -> Iterator[Engine]:
    """`max_tokens` and `temperature` are those of its `sampler`."""
    spec = inference.local_spec(model, trust_remote_code)
    with inference.answering(model, None, llama_cpp, trust_remote_code, max_tokens, temperature) as sampler:
        if isinstance(sampler, GgufSampler):
            yield GgufEngine(sampler, spec)
            return
        assert spec is not None
        thread = ThreadPoolExecutor(1, thread_name_prefix="model")
        try:
            yield ModelEngine(sampler, spec, thread)
        finally:
            thread.shutdown(cancel_futures=True)


def _lone_question(messages: Messages) -> str:
    is_lone = len(messages) == 1 and messages[0]["role"] == "user" and isinstance(messages[0]["content"], str)
    return messages[0]["content"] if is_lone else ""

"""A model as `predict` asks it. It is small enough to send to a worker, which then loads the model."""

import os
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Self

from raytune_ft.core.digests import file_digest
from raytune_ft.core.errors import InputError
from raytune_ft.data.columns import BadRow, Dropped
from raytune_ft.data.prompt_rows import PromptRow, each_prompt_row
from raytune_ft.data.rows import Row
from raytune_ft.data.sources import Source
from raytune_ft.evaluation.answers import ROWS_AT_ONCE, prompt_of
from raytune_ft.models.identity import fingerprint
from raytune_ft.pipeline import inference
from raytune_ft.pipeline.answering import (
    Answerer,
    answerer,
    kind_of,
    newest_with_prompts,
    rendering_of,
    tools_as_trained,
)

Answers = list[dict[str, Any]]  # for each row: `text`, `cut_off`, and with top-k `top`


@dataclass(frozen=True)
class Predictor:
    model: str
    stage: str | None = None
    endpoint: str | None = None
    llama_cpp: Path | None = None
    trust_remote_code: bool = False
    max_tokens: int | None = None
    top_k: int | None = None

    @classmethod
    def of(
        cls,
        model: str,
        stage: str | None,
        endpoint: str | None,
        llama_cpp: str | os.PathLike[str] | None,
        trust_remote_code: bool,
        max_tokens: int | None,
        top_k: int | None,
    ) -> Self:
        """With absolute paths, since a worker has another working directory."""
        for flag, value in (("--max-tokens", max_tokens), ("--top-k", top_k)):
            if value is not None and value < 1:
                raise InputError(f"{flag} should be at least 1")
        if top_k and (endpoint or inference.is_gguf(model)):
            raise InputError("--top-k needs a model folder or a hub name; a server doesn't search for answers")
        if endpoint is None and (local := Path(model).expanduser()).exists():
            model = str(local.resolve())
        programs = Path(llama_cpp).resolve() if llama_cpp else None
        return cls(model, stage, endpoint, programs, trust_remote_code, max_tokens, top_k)

    def source(self, data: str, settings: inference.Overrides, as_trained: bool, note: Callable[[str], None]) -> Source:
        trained = inference.model_folder(self.candidate.name) if as_trained and self.endpoint is None else None
        return inference.source_as_trained(trained, data, settings, note)

    @property
    def candidate(self) -> inference.Candidate:
        name = inference.model_of_stage(self.model, self.stage, self.endpoint)
        return inference.Candidate(name, self.endpoint, self.llama_cpp, self.trust_remote_code)

    def key(self) -> list[Any]:
        """All that decides its answers, with weights by their content. A server is known by its address alone."""
        name, spec = self.candidate.name, self.candidate.spec
        gguf = not self.endpoint and inference.is_gguf(name) and file_digest(inference.gguf_file(name))
        model = [self.endpoint and [self.endpoint, name], gguf, spec and fingerprint(spec)]
        tools = tools_as_trained(newest_with_prompts(self.candidate.origin), self.candidate.is_trusted)
        return [*model, self.max_tokens, self.top_k, *(tool.fingerprint() for tool in tools)]

    def rows(self, source: Source) -> Iterator[tuple[Row, PromptRow | BadRow | Dropped]]:
        trained = newest_with_prompts(self.candidate.origin)
        return each_prompt_row(source, kind_of(trained), rendering_of(trained).template)

    def batches(self, source: Source, skip: int) -> Iterator[list[PromptRow]]:
        """The same batches as `eval` makes, on one worker or many, and after a resume."""
        rows = (found for _, found in self.rows(source) if isinstance(found, PromptRow))
        following = islice(rows, skip * ROWS_AT_ONCE, None)
        while batch := list(islice(following, ROWS_AT_ONCE)):
            yield batch

    @contextmanager
    def loaded(self) -> Iterator[Callable[[list[PromptRow]], Answers]]:
        arguments = self.model, self.stage, self.endpoint, self.llama_cpp, self.trust_remote_code, self.max_tokens
        with answerer(*arguments) as asked:
            if self.top_k and asked.agent:
                raise InputError("--top-k is for answers of one turn, and this model was trained to call tools")
            yield lambda rows: self._answers(asked, rows)

    def _answers(self, asked: Answerer, rows: list[PromptRow]) -> Answers:
        answers: Answers = [{"text": each.text, "cut_off": each.cut_off} for each in asked.answers(rows)]
        if self.top_k:
            prompts = [prompt_of(row, asked.encode) for row in rows]
            likeliest = asked.sampler.top_answers(prompts, self.top_k)  # type: ignore[attr-defined]
            for answer, top in zip(answers, likeliest, strict=True):
                answer["top"] = [{"answer": each.text, "probability": probability} for each, probability in top]
        return answers


def answer_here(predictor: Predictor, source: Source, skip: int) -> Generator[Answers, None, None]:
    """The answers to each batch after the first `skip`."""
    with predictor.loaded() as answer:
        yield from map(answer, predictor.batches(source, skip))

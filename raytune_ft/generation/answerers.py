"""The two ways in which a `generate` stage gets its answers: from a model in the workers, or from a server."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from raytune_ft.core.errors import InputError
from raytune_ft.core.threads import map_at_once
from raytune_ft.data.chat import Renderer
from raytune_ft.data.columns import BadRow
from raytune_ft.data.prompt_rows import PromptRow
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.evaluation.prompting import Prompting
from raytune_ft.generation.answer_log import Answer
from raytune_ft.models.devices import Device
from raytune_ft.models.identity import context_length
from raytune_ft.models.loading import load_model
from raytune_ft.models.tokenizers import load_tokenizer
from raytune_ft.rollouts.endpoint import Endpoint
from raytune_ft.rollouts.samplers import ModelSampler
from raytune_ft.rollouts.trajectory import Completion, Trajectory, as_messages
from raytune_ft.stage.base import StageContext
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.tools.agent import Agent
from raytune_ft.training import ranks

Keep = Callable[[str, Answer], None]
_ANSWERS_A_WORKER = 128  # between two writes, so the most that a crash can lose


@dataclass(frozen=True)
class Wanted:
    """One answer to get. Its name is a digest of its prompt and of its number among that prompt's answers."""

    name: str
    row: PromptRow

    @property
    def seed(self) -> int:
        return int(self.name[:7], 16)


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    top_p: float


class ModelAnswerer:
    """Prompts the model as it was trained. Every rank calls `answer`, and samples its share."""

    def __init__(self, spec: ModelSpec, sampling: Sampling, context: StageContext) -> None:
        self._spec, self._sampling, self._context = spec, sampling, context
        self.tokenizer = load_tokenizer(spec)
        self._prompting = Prompting.of(spec.folder, self.tokenizer)
        self.rendering = self._prompting.rendering.model_copy(update={"context_length": context_length(spec)})
        self._renderer = Renderer(self.tokenizer, self.rendering)
        self.at_once = _ANSWERS_A_WORKER * context.task.workers

    def as_asked(self, row: PromptRow) -> PromptRow:
        """With the system prompt of its training, which the rows that are made then hold too."""
        content = self._prompting.complete(self.tokenizer, row.prompt.content)
        row = replace(row, prompt=replace(row.prompt, content=content))
        try:
            self._renderer.prompt_ids(row.prompt)
        except BadRow as fault:
            raise InputError(f"{row.where}: {fault}") from None
        return row

    def answer(self, wanted: Sequence[Wanted], agent: Agent | None, keep: Keep) -> None:
        own = wanted[self._context.rank :: self._context.task.workers]
        with Device(self._context.device).autocast():
            answers = self._answers(own, agent) if own else []
        for share in ranks.from_all([(one.name, answer) for one, answer in zip(own, answers, strict=True)]):
            for name, answer in share:
                keep(name, answer)

    def _answers(self, wanted: Sequence[Wanted], agent: Agent | None) -> list[Answer]:
        if agent:
            return _conversations(agent, self._sampler, wanted)
        prompts = [self._renderer.prompt_ids(one.row.prompt) for one in wanted]
        completions = self._sampler.complete(prompts, [one.seed for one in wanted])
        return [Answer(each.text, each.cut_off, each.ids) for each in completions]

    @cached_property
    def _sampler(self) -> ModelSampler:
        model = load_model(self._spec, Device(self._context.device))
        return ModelSampler(model, self.tokenizer, fast=self._context.task.fast, **vars(self._sampling))


class ServerAnswerer:
    """Asks for one answer a request, so that a failure loses none that was paid for."""

    tokenizer = None
    rendering = Rendering()

    def __init__(self, endpoint: Endpoint, sampling: Sampling, concurrency: int) -> None:
        self._endpoint, self._sampling, self._concurrency = endpoint, sampling, concurrency
        self.at_once = 4 * concurrency

    def as_asked(self, row: PromptRow) -> PromptRow:
        return row

    def answer(self, wanted: Sequence[Wanted], agent: Agent | None, keep: Keep) -> None:
        def ask(one: Wanted) -> None:
            try:
                said = self._complete(one.row.prompt.content, one.row.prompt.tools, one.seed)
            except InputError as error:
                raise InputError(f"{one.row.where}: {error}") from error
            keep(one.name, Answer(said.text, said.cut_off, awaits_tool=bool(said.tool_calls)))

        if agent is None:
            map_at_once(ask, wanted, self._concurrency)
            return
        for start in range(0, len(wanted), self._concurrency):
            some = wanted[start : start + self._concurrency]
            for one, answer in zip(some, _conversations(agent, self._turns, some), strict=True):
                keep(one.name, answer)

    def _turns(self, waiting: Sequence[Trajectory]) -> list[Completion]:
        return map_at_once(lambda one: self._complete(one.prompt, one.tools, one.seed), waiting, self._concurrency)

    def _complete(self, prompt: Any, tools: Any, seed: int | None) -> Completion:
        sampling = self._sampling
        options = {"temperature": sampling.temperature, "top_p": sampling.top_p}
        seed = seed and seed % 2**31  # some servers take no more
        [reply] = self._endpoint.complete(
            as_messages(prompt), sampling.max_new_tokens, n=1, tools=tools, seed=seed, **options
        )
        return Completion(reply.text, cut_off=reply.cut_off, tool_calls=reply.tool_calls)


def _conversations(agent: Agent, sampler: Any, wanted: Sequence[Wanted]) -> list[Answer]:
    done = agent.converse(sampler, [one.row.columns for one in wanted], seeds=[one.seed for one in wanted])
    return list(map(Answer.of_conversation, done))

"""Asks any model rows in the way that its training did, so that `run`, `eval`, `compare` and `predict` agree."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from raytune_ft.config.kinds import STAGES, class_of
from raytune_ft.core.errors import InputError
from raytune_ft.data.prompt_rows import PromptEncoder, PromptRow
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.shapes import Kind
from raytune_ft.evaluation.answers import Answer, answer_rows
from raytune_ft.evaluation.settings import ROW_ANSWER_TOKENS
from raytune_ft.models.devices import Device
from raytune_ft.models.tokenizers import load_tokenizer
from raytune_ft.pipeline import inference
from raytune_ft.pipeline.scoring import StageRecord, for_model
from raytune_ft.pipeline.trust import is_trusted, untrusted
from raytune_ft.rollouts.loop import Sampler
from raytune_ft.stage.origin import newest_first, read_origin
from raytune_ft.tools.agent import Agent
from raytune_ft.tools.settings import ToolSpec

_TRL_ANSWER_TOKENS = 512


@dataclass(frozen=True)
class Answerer:
    kind: Kind  # with `template`, how to read rows for it
    template: str
    max_tokens: int
    sampler: Sampler
    encode: PromptEncoder | None  # None for a server, which tokenises by itself
    agent: Agent | None = None

    def answers(self, rows: Sequence[PromptRow], on_batch: Callable[[int], None] = lambda done: None) -> list[Answer]:
        return answer_rows(self.sampler, rows, self.encode, self.agent, on_batch)


@contextmanager
def answerer(
    model: str,
    stage: str | None = None,
    endpoint: str | None = None,
    llama_cpp: Path | None = None,
    trust_remote_code: bool = False,
    max_tokens: int | None = None,
    *,
    trained: StageRecord | None = None,
    tools: Sequence[ToolSpec] | None = None,
    temperature: float = 0.0,
) -> Iterator[Answerer]:
    """`trained` is the stage whose way of asking counts: by default, the model's newest that had prompts.

    The model gets that stage's tools too, unless others are given.
    """
    model = inference.model_of_stage(model, stage, endpoint)
    spec = None if endpoint else inference.local_spec(model, trust_remote_code)
    origin = read_origin(spec.folder) if spec and spec.folder else {}
    trained = newest_with_prompts(origin) if trained is None else trained
    if tools is None:
        tools = tools_as_trained(trained, is_trusted(spec.folder if spec else None, trust_remote_code))
    rendering, limit = rendering_of(trained), max_tokens or answer_limit(trained, tools)
    tokenizer = encode = agent = None
    if spec:
        tokenizer = load_tokenizer(spec)
        rendering = for_model(spec, tokenizer, rendering, trained)
        encode = PromptEncoder(tokenizer, rendering)
    if tools:
        if not (spec or endpoint):
            raise InputError(f"tools need the tokenizer of {model}, and no merged/ folder lies beside it")
        rounds = _train_setting(trained, "max_tool_calling_iterations")
        agent = Agent(tools, tokenizer, rendering, max_tokens=limit, max_rounds=rounds)
    with ExitStack() as stack:
        sampler = stack.enter_context(
            inference.answering(model, endpoint, llama_cpp, trust_remote_code, limit, temperature)
        )
        if spec and not origin.get("needs_dtype"):
            stack.enter_context(Device.best().autocast())
        yield Answerer(kind_of(trained), rendering.template, limit, sampler, encode, agent)


def newest_with_prompts(origin: dict[str, Any], but: Sequence[str] = ()) -> StageRecord:
    return next((stage for stage in newest_first(origin) if stage["kind"] not in ("cpt", *but)), {})


def kind_of(trained: StageRecord) -> Kind:
    """Pairs and feedback have the prompts of SFT rows. A kind of stage from a user's file is not run to ask it."""
    kind: Any = getattr(class_of(trained["kind"]), "data_kind", None) if trained.get("kind") in STAGES else None
    return kind if kind in ("mcq", "prompts") else "sft"


def tools_as_trained(trained: StageRecord, trusted: bool) -> list[ToolSpec]:
    if (stored := trained.get("settings", {}).get("tools", ())) and not trusted:
        raise untrusted("the tools that it answers with")
    try:
        return [ToolSpec.model_validate(tool) for tool in stored]
    except ValidationError as error:
        cause = error.errors()[0]["msg"]
        raise InputError(f"a tool of the model's training can't be loaded ({cause}); name it with --tools") from None


def answer_limit(trained: StageRecord, tools: Sequence[ToolSpec]) -> int:
    if recorded := trained.get("answer_tokens"):
        return recorded
    usual = _TRL_ANSWER_TOKENS if tools else ROW_ANSWER_TOKENS
    return 1 if kind_of(trained) == "mcq" else _sampled_tokens(trained) or usual


def rendering_of(trained: StageRecord) -> Rendering:
    return Rendering.as_trained({"stage": trained}).model_copy(update={"answer_tokens": _sampled_tokens(trained)})


def _sampled_tokens(trained: StageRecord) -> int:
    is_sampled = kind_of(trained) == "prompts"
    return (_train_setting(trained, "max_completion_length") or _TRL_ANSWER_TOKENS) if is_sampled else 0


def _train_setting(trained: StageRecord, name: str) -> Any:
    return trained.get("settings", {}).get("train", {}).get(name)

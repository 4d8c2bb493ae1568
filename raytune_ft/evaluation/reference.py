"""The reference that a merged, rounded or quantised model is compared with: the trained model on trial prompts."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from raytune_ft.core.errors import InputError
from raytune_ft.core.files import read_json
from raytune_ft.data.mcq import McqEncoder
from raytune_ft.data.prepare import detect_kind, prepare
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.sources import Source
from raytune_ft.evaluation.agreement import Answered, Effect, agreement, answer_logprobs, effect_in
from raytune_ft.evaluation.prompting import Prompting
from raytune_ft.models.devices import Device
from raytune_ft.models.loading import load_model
from raytune_ft.models.tokenizers import load_config, load_tokenizer
from raytune_ft.speed.sampling.generator import Generator
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.stage.origin import read_origin

_BUILT_IN = (
    "Explain in two sentences why the sky is blue.",
    "Write a Python function that reverses a list.",
    "What is 17 times 23? Show the steps.",
    "Translate into French: the train leaves at eight.",
    "Name three things to check when a GPU runs out of memory.",
    "Write the first lines of a story about a lighthouse.",
    "Give a JSON object with the name and the capital of a country.",
    "¿Cuál es el río más largo de Europa?",
)
_TEXT_TOKENS = 64
_PROMPT_TOKENS = 2048
_NOISE_OF_16_BITS = 0.02  # KL: a smaller effect can't be measured in 16-bit arithmetic
ANSWER_TOKENS = 48
LEAST_KEPT_QUANTISED = 0.8


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    messages: list[dict[str, Any]] | None = None


@dataclass
class Reference:
    """The trained model's greedy answers, and its log-probabilities along them. One model is in memory at a time."""

    tokenizer: Any
    prompts: list[Prompt]
    stop_ids: list[int]
    device: Device
    on_step: Callable[[], None] = lambda: None

    def run_trained(self, spec: ModelSpec, base: ModelSpec | None = None, *, fast: bool = True) -> None:
        """`base` is what a fully trained model started from. An adapter knows its own."""
        positions = getattr(load_config(spec).get_text_config(), "max_position_embeddings", None) or 2 * _PROMPT_TOKENS
        length = min(ANSWER_TOKENS, positions // 2)
        prompts = [prompt.ids[-min(_PROMPT_TOKENS, positions - length - 1) :] for prompt in self.prompts]
        model = load_model(spec, self.device)
        answers = Generator(model, self.stop_ids, self.tokenizer.pad_token_id, fast).generate(prompts, length)
        self.rows = [Answered(prompt, answer) for prompt, answer in zip(prompts, answers, strict=True)]
        self.spec, self.trained, self.base = spec, self.logprobs(model), None
        is_exact, self.is_adapter = model.dtype == torch.float32, hasattr(model, "disable_adapter")
        if self.is_adapter:
            with model.disable_adapter():
                self.base = self.logprobs(model)
        del model
        self.free_memory()
        if base and not self.is_adapter:
            self.base = self.logprobs(load_model(base, self.device))
            self.free_memory()
        self.base_kl = 0.0 if self.base is None else agreement(self.trained, self.base).kl
        self.is_too_slight = not is_exact and 0 < self.base_kl < _NOISE_OF_16_BITS

    def logprobs(self, model: Any) -> torch.Tensor:
        return answer_logprobs(model, self.rows, self.on_step)

    def effect_in(
        self, other: torch.Tensor, narrowed: Callable[[torch.Tensor], torch.Tensor] = lambda logprobs: logprobs
    ) -> Effect | None:
        """None where it can't be measured."""
        if self.base is None or self.is_too_slight:
            return None
        return effect_in(other, narrowed(self.trained), narrowed(self.base))

    def effect_survives_in(self, other: ModelSpec) -> bool:
        """For a quantised model that is to stand in for the trained one."""
        effect = self.effect_in(self.logprobs(load_model(other, self.device)))
        self.free_memory()
        return not (effect.is_below(LEAST_KEPT_QUANTISED) or effect.is_doubtful if effect else self.is_too_slight)

    def free_memory(self) -> None:
        gc.collect()
        if self.device.kind == "cuda":
            torch.cuda.empty_cache()


def trial_prompts(model: ModelSpec, count: int, data: tuple[Source, ...] | None) -> tuple[list[Prompt], str]:
    """The prompts as training would write them, and a word for where they come from."""
    tokenizer = load_tokenizer(model)
    prompting = Prompting.of(model.folder, tokenizer)
    if data:
        sources = tuple(source.model_copy(update={"limit": source.limit or 16 * count}) for source in data)
        as_trained = Rendering.as_trained(read_origin(model.folder) if model.folder else {})
        kind, rendering = detect_kind(sources), prompting.for_rows(tokenizer, as_trained)
        rows = islice(prepare("sft" if kind == "cpt" else kind, sources, tokenizer, rendering).train, count)
        if kind == "mcq":
            return [Prompt(McqEncoder(tokenizer, rendering)(row)["input_ids"]) for row in rows], "given"
        return [Prompt(_start_of(row)) for row in rows], "given"
    if model.folder and (saved := read_json(model.folder / "prompts.json")) and saved.get("prompts"):
        prompts = [Prompt(each["ids"], each.get("messages")) for each in saved["prompts"] if each["ids"]]
        if not prompts:
            raise InputError(f"{model.folder / 'prompts.json'} holds only empty prompts")
        count = min(count, len(prompts))
        spread = [prompts[index * len(prompts) // count] for index in range(count)]
        return spread, "held-out" if saved.get("held_out") else "training"
    return [Prompt(prompting.prompt_ids(tokenizer, text)) for text in _BUILT_IN[:count]], "built-in"


def _start_of(row: dict[str, Any]) -> list[int]:
    if "prompt_ids" in row:
        return row["prompt_ids"]
    first_trained = next((at for at, label in enumerate(row.get("labels", ())) if label >= 0), 0)
    return row["input_ids"][: first_trained if first_trained > 1 else min(_TEXT_TOKENS, len(row["input_ids"]) // 2 + 1)]

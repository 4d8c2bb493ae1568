"""The prompts that an export is tried on."""

from itertools import islice
from typing import Any

from raytune_ft.core.errors import InputError
from raytune_ft.core.files import read_json
from raytune_ft.data.mcq import McqEncoder
from raytune_ft.data.prepare import detect_kind, prepare
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.sources import Source
from raytune_ft.evaluation.prompting import Prompting
from raytune_ft.export.verification import Prompt
from raytune_ft.models.tokenizers import load_tokenizer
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

"""How the trained model was prompted: the chat template to ship with it, and the prompts to try it on."""

import json
from itertools import islice
from typing import Any

from raytune_ft.core.errors import InputError
from raytune_ft.core.files import read_json
from raytune_ft.data.chat import render_prompt
from raytune_ft.data.mcq import McqEncoder
from raytune_ft.data.prepare import detect_kind, prepare
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.sources import Source
from raytune_ft.data.turns import PLAIN_TEMPLATE
from raytune_ft.evaluation.verification import Prompt
from raytune_ft.models.gguf.vocabulary import automatic_start
from raytune_ft.models.settings import ModelSpec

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


def trial_prompts(
    model: ModelSpec, tokenizer: Any, count: int, data: tuple[Source, ...] | None
) -> tuple[list[Prompt], str]:
    """The prompts, and a word for where they come from."""
    if data:
        sources = tuple(source.model_copy(update={"limit": source.limit or 16 * count}) for source in data)
        kind, rendering = detect_kind(sources), Rendering()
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
    return [Prompt(render_prompt(tokenizer, text, Rendering())) for text in _BUILT_IN[:count]], "built-in"


def ship_training_template(tokenizer: Any, settings: dict[str, Any], prompts: list[Prompt]) -> bool:
    """Makes the tokenizer's chat template write what training did. Returns whether the model was trained to chat."""
    if tokenizer.chat_template and settings.get("chat") is not False:
        options = (settings.get("template_options") or {}).items()
        fixed = "".join(f"{{%- set {name} = {_jinja(value)} %}}" for name, value in options)
        if fixed and not tokenizer.get_chat_template().startswith(fixed):
            tokenizer.chat_template = fixed + tokenizer.get_chat_template()
        return True
    if any(tokenizer.decode(prompt.ids).endswith("\n\nAssistant:") for prompt in prompts):
        tokenizer.chat_template = ("{{ bos_token }}" if automatic_start(tokenizer) else "") + PLAIN_TEMPLATE
        return True
    return False


def _jinja(value: Any) -> str:
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _start_of(row: dict[str, Any]) -> list[int]:
    if "prompt_ids" in row:
        return row["prompt_ids"]
    first_trained = next((at for at, label in enumerate(row.get("labels", ())) if label >= 0), 0)
    return row["input_ids"][: first_trained if first_trained > 1 else min(_TEXT_TOKENS, len(row["input_ids"]) // 2 + 1)]

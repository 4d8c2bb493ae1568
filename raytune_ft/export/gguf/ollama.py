"""An Ollama Modelfile that prompts and samples as the trained model did."""

import json
from typing import Any

from raytune_ft.export.gguf.vocabulary import runtime_adds_bos
from raytune_ft.export.gguf.writer import sampling_of
from raytune_ft.models.turns import automatic_start, chat_frame


def modelfile(
    gguf_name: str, template: str, tokenizer: Any, generation_config: dict[str, Any], system_prompt: str | None = None
) -> str:
    lines = [f"FROM ./{gguf_name}", f'TEMPLATE """{template}"""']
    # The template falls back on it too, so one that a Modelfile can't quote is not lost.
    if system_prompt and '"""' not in system_prompt and system_prompt == system_prompt.strip().strip('"'):
        lines.append(f'SYSTEM """{system_prompt}"""')
    stops = [tokenizer.decode([number]) for number in generation_config["eos_token_id"]]
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop and stop.isprintable() and '"' not in stop]
    lines += [f"PARAMETER {name} {value:g}" for name, value in sampling_of(generation_config).items()]
    return "\n".join(lines) + "\n"


def bare_template(before: str = "", after: str = "") -> str:
    return _text(before) + "{{ .Prompt }}" + _text(after)


def go_template(tokenizer: Any) -> str | None:
    """The chat template in Ollama's template language, with its default system prompt; None where it is too free."""
    if (frame := chat_frame(tokenizer)) is None:
        return None
    bos = tokenizer.decode(automatic_start(tokenizer)) if runtime_adds_bos(tokenizer) else ""
    opening = _text(frame.opening.removeprefix(bos))
    if frame.around_system:
        before, after = _text(frame.around_system[0].removeprefix(bos)), _text(frame.around_system[1])
        opening = "{{ if .System }}" + before + "{{ .System }}" + after + "{{ else }}" + opening + "{{ end }}"
    before, after = map(_text, frame.around_answer)
    return (
        opening
        + '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}{{ else if eq .Role "assistant" }}'
        + (before + "{{ .Content }}" + after)
        + "{{ end }}{{ end }}"
        + _text(frame.closing)
    )


def _text(literal: str) -> str:
    """Braces and quotes would be read as part of the template or the Modelfile, unless they are in a Go string."""
    return "{{ " + json.dumps(literal, ensure_ascii=False) + " }}" if set(literal) & set('{"\r') else literal

"""An Ollama Modelfile that prompts and samples as the trained model did."""

import json
from typing import Any

from raytune_ft.models.gguf.vocabulary import automatic_start, runtime_adds_bos
from raytune_ft.models.turns import chat_frame

NO_TEMPLATE = "{{ .Prompt }}"


def modelfile(gguf_name: str, template: str | None, tokenizer: Any, generation_config: dict[str, Any]) -> str:
    lines = [f"FROM ./{gguf_name}"]
    if template:
        lines.append(f'TEMPLATE """{template}"""')
    stops = [tokenizer.decode([number]) for number in generation_config["eos_token_id"]]
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop and stop.isprintable() and '"' not in stop]
    # Ollama's own defaults sample, and penalise the repeats that structured answers are made of.
    sampling = {"temperature": 0, "repeat_penalty": generation_config.get("repetition_penalty") or 1}
    if generation_config.get("do_sample"):
        defaults = {"temperature": 1, "top_p": 1, "top_k": 50, "min_p": 0}
        # Not `or`: a top_k of 0 switches it off.
        sampling |= defaults | {
            key: generation_config[key] for key in defaults if generation_config.get(key) is not None
        }
    lines += [f"PARAMETER {name} {float(value):g}" for name, value in sampling.items()]
    return "\n".join(lines) + "\n"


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

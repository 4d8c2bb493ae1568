"""The sampling that a GGUF file and its Modelfile both ask for."""

from typing import Any

_WHEN_SAMPLING = {"temperature": 1, "top_p": 1, "top_k": 50, "min_p": 0}  # Transformers' defaults


def sampling_of(generation_config: dict[str, Any]) -> dict[str, float]:
    """Left to themselves, llama.cpp and Ollama sample, and Ollama penalises the repeats of structured answers."""
    sampling = {"temperature": 0, "repeat_penalty": generation_config.get("repetition_penalty") or 1}
    if generation_config.get("do_sample"):
        # Not `or`: a top_k of 0 switches it off.
        given = {key: generation_config[key] for key in _WHEN_SAMPLING if generation_config.get(key) is not None}
        sampling |= _WHEN_SAMPLING | given
    return {name: int(value) if name == "top_k" else float(value) for name, value in sampling.items()}

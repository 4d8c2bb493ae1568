"""The built-in GGUF writer: Llama, Qwen2 and Qwen3 models, one tensor at a time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as TensorType
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from raytune_ft.core.errors import RunError
from raytune_ft.export.gguf.vocabulary import add_vocabulary, unsupported_tokenizer
from raytune_ft.models.loading import empty_model
from raytune_ft.models.weights import Weights
from raytune_ft.stage.model_settings import ModelSpec

_FAMILIES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen2": gguf.MODEL_ARCH.QWEN2, "qwen3": gguf.MODEL_ARCH.QWEN3}
_YARN_KEYS = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
_LARGEST_F16 = torch.finfo(torch.float16).max
_WHEN_SAMPLING = {"temperature": 1, "top_p": 1, "top_k": 50, "min_p": 0}  # Transformers' defaults


def unsupported(config: Any, tokenizer: Any) -> str | None:
    """Why `write_gguf` can't write this model, or None."""
    if config.model_type not in _FAMILIES or getattr(config, "auto_map", None):
        return f"its architecture is {config.model_type}, and the built-in writer knows {', '.join(_FAMILIES)}"
    rope = config.rope_parameters
    oddities = {
        f"the activation {config.hidden_act}": config.hidden_act != "silu",
        "sliding-window attention": "sliding_attention" in (getattr(config, "layer_types", None) or ()),
        f"RoPE scaling of type {rope['rope_type']}": rope["rope_type"] not in ("default", "llama3", "linear", "yarn"),
        "YaRN with settings beyond its factor": rope["rope_type"] == "yarn" and not set(rope) <= _YARN_KEYS,
        "partial RoPE": rope.get("partial_rotary_factor", 1) != 1,
        "attention biases": config.model_type == "qwen3" and config.attention_bias,
    }
    if found := [name for name, present in oddities.items() if present]:
        return f"it uses {found[0]}"
    return unsupported_tokenizer(tokenizer)


def write_gguf(
    folder: Path,
    file: Path,
    kind: str,
    *,
    tokenizer: Any,
    stop_ids: list[int],
    name: str,
    sampling: dict[str, float],
    on_tensor: Callable[[], None] = lambda: None,
) -> None:
    """`folder` holds a merged model, and `kind` is f32, f16, bf16 or q8_0."""
    spec = ModelSpec(path=str(folder))
    skeleton, weights = empty_model(spec), Weights(spec)
    config, family = skeleton.config, _FAMILIES[skeleton.config.model_type]
    stored_as = {in_model: stored for stored, in_model in weights.names_in(skeleton).items()}
    gguf_names = gguf.get_tensor_name_map(family, config.num_hidden_layers)
    shapes = {in_model: tuple(weight.shape) for in_model, weight in skeleton.named_parameters()}  # a tied head once
    if lost := sorted(set(shapes) - set(stored_as)):
        raise RunError(f"the merged model lacks {lost[0]}")

    writer = gguf.GGUFWriter(file, gguf.MODEL_ARCH_NAMES[family])
    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "f32" else f"MOSTLY_{kind.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_sizes(writer, config)
    _add_sampling(writer, sampling)
    add_vocabulary(writer, tokenizer, config.vocab_size, stop_ids)
    for in_model, shape in shapes.items():
        gguf_name = gguf_names.get_name(in_model, try_suffixes=(".weight", ".bias"))
        assert gguf_name, in_model
        _announce(writer, gguf_name, shape, _tensor_type(shape, kind))
    if (slowdown := _rope_slowdown(config)) is not None:
        _announce(writer, "rope_freqs.weight", slowdown.shape, TensorType.F32)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for in_model, shape in shapes.items():
            on_tensor()
            tensor = weights.read(stored_as[in_model]).float()
            if config.model_type == "llama" and in_model.split(".")[-2] in ("q_proj", "k_proj"):
                tensor = _pair_rotary_rows(tensor, _head_size(config))
            if _tensor_type(shape, kind) == TensorType.F16 and max(map(abs, tensor.aminmax())) > _LARGEST_F16:
                raise RunError(f"{in_model} has values too large for f16; export with gguf: bf16")
            writer.write_tensor_data(gguf.quantize(tensor.numpy(), _tensor_type(shape, kind)))
        if slowdown is not None:
            writer.write_tensor_data(slowdown)
    finally:
        writer.close()


def _add_sizes(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    rope = config.rope_parameters
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _add_sampling(writer: gguf.GGUFWriter, sampling: dict[str, float]) -> None:
    adders: dict[str, Callable[[Any], None]] = {
        "temperature": writer.add_sampling_temp,
        "repeat_penalty": writer.add_sampling_penalty_repeat,
        "top_p": writer.add_sampling_top_p,
        "top_k": writer.add_sampling_top_k,
        "min_p": writer.add_sampling_min_p,
    }
    for name, value in sampling.items():
        adders[name](value)


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _rope_slowdown(config: Any) -> np.ndarray | None:
    """Llama 3's scaling, as the number that each rotary frequency is divided by."""
    if config.rope_parameters["rope_type"] != "llama3":
        return None
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    plain = config.rope_parameters["rope_theta"] ** -(torch.arange(len(scaled), dtype=torch.float64) / len(scaled))
    return (plain / scaled).float().numpy()


def _pair_rotary_rows(tensor: torch.Tensor, head_size: int) -> torch.Tensor:
    """Transformers rotates row i of a head with row i + half. For Llama, llama.cpp rotates neighbouring rows."""
    return tensor.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).reshape(tensor.shape)


def _tensor_type(shape: tuple[int, ...], kind: str) -> TensorType:
    if len(shape) == 1:
        return TensorType.F32
    wanted = TensorType[kind.upper()]
    block, _ = gguf.GGML_QUANT_SIZES[wanted]
    return TensorType.F16 if shape[-1] % block else wanted


def _announce(writer: gguf.GGUFWriter, name: str, shape: tuple[int, ...], tensor_type: TensorType) -> None:
    in_bytes = gguf.quant_shape_to_byte_shape(shape, tensor_type)
    writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), int(np.prod(in_bytes)), tensor_type)


def sampling_of(generation_config: dict[str, Any]) -> dict[str, float]:
    """For a GGUF file and its Modelfile. Untold, both runtimes sample, and Ollama penalises an answer's repeats."""
    sampling = {"temperature": 0, "repeat_penalty": generation_config.get("repetition_penalty") or 1}
    if generation_config.get("do_sample"):
        # Not `or`: a top_k of 0 switches it off.
        given = {key: generation_config[key] for key in _WHEN_SAMPLING if generation_config.get(key) is not None}
        sampling |= _WHEN_SAMPLING | given
    return {name: int(value) if name == "top_k" else float(value) for name, value in sampling.items()}

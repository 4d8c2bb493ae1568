"""The fast path's self-check at start-up, and the models on which it must fall back."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from raytune_ft.speed.attention import attention_modules
from raytune_ft.speed.recurrent import recurrent_modules

_HALF = (torch.float16, torch.bfloat16)
_passed = WeakTensorKeyDictionary()  # by a model's embedding matrix


@dataclass(frozen=True)
class FastPath:
    """`parts` names those that are on, and `reason` says why any other fell back."""

    enabled: bool
    reason: str | None = None
    parts: tuple[str, ...] = ()


def causal_lm(model: Any) -> Any:
    """The Transformers model inside the wrappers of DDP, torch.compile and PEFT."""
    return wrappers(model)[-1]


def wrappers(model: Any) -> list[Any]:
    """From the outermost to the Transformers model."""
    for name in ("module", "_orig_mod", "_fsdp_wrapped_module"):
        if name in model._modules:
            return [model, *wrappers(model._modules[name])]
    return [model, model.get_base_model()] if hasattr(model, "get_base_model") else [model]


def decoder(lm: Any) -> Any:
    """The text model's layers, without the head and without a wrapper's vision or audio tower."""
    return getattr(lm.base_model, "language_model", lm.base_model)


def is_compiled(module: Any) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def is_sharded(model: nn.Module) -> bool:
    return any(
        hasattr(weight, "device_mesh") or hasattr(weight, "ds_id") or hasattr(weight, "_fsdp_flattened")
        for weight in model.parameters()
    )


def model_obstacle(model: Any) -> str | None:
    return basic_obstacle(model) or layer_obstacle(causal_lm(model))


def basic_obstacle(model: Any) -> str | None:
    """What rules out every part of the fast path."""
    lm = causal_lm(model)
    has_head = hasattr(lm, "get_output_embeddings") and (lm.get_output_embeddings() or hasattr(lm, "score"))
    if not has_head or lm.base_model is lm:  # a decoder's sequence classifier has `score` in the place of a head
        return "the model is not a Transformers causal language model"
    if is_sharded(model) or any(weight.is_meta for weight in model.parameters()):
        return "the model's weights are sharded or offloaded"
    if any(map(is_compiled, model.modules())):
        return "the model is compiled with torch.compile"
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.peft_type != "LORA" or getattr(adapter, "alora_invocation_tokens", None):
            return "the adapter is not a LoRA that treats all positions alike"
    return None


def layer_obstacle(lm: Any, hybrid: bool = False) -> str | None:
    """What keeps the layers from running on a prefix tree. `hybrid` is for a caller that serves recurrent ones."""
    config, layers = lm.config.get_text_config(), decoder(lm)
    recurrent = recurrent_modules(layers) if hybrid else []
    served = {child for module in recurrent for child in module.children()}
    if any(isinstance(module, nn.Conv1d) and module not in served for module in layers.modules()):
        return "the model has recurrent or convolutional layers, which need whole rows"
    known = {"full_attention", "sliding_attention", *(("linear_attention", "conv") if recurrent else ())}
    if other := set(getattr(config, "layer_types", None) or ()) - known:
        return f"the model has layers of type {', '.join(sorted(other))}, which need whole rows"
    numbers = {module.layer_idx for module in (*attention_modules(layers), *recurrent)}
    if len(numbers) != getattr(config, "num_hidden_layers", None):
        return "not every layer of the model uses Transformers' attention interface"
    return None


def configured_windows(config: Any) -> dict[int, int | None]:
    """Each layer's sliding window. The check's rows are too short to show a window that only a mask applies."""
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return {layer: window if kind == "sliding_attention" else None for layer, kind in enumerate(kinds)}


def widest_exact_batch(config: Any) -> int | None:
    """Past this width, some position encodings depend on the batch's padding, which a tree doesn't have."""
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if settings.get("rope_type") in ("dynamic", "longrope") or settings.get("llama_4_scaling_beta"):
            return int(settings.get("original_max_position_embeddings") or config.max_position_embeddings)
    return None


def keep_4_bit_trainable(model: nn.Module) -> None:
    """On a CPU with AVX512-BF16, bitsandbytes repacks a 4-bit layer for good at its first pass in evaluation mode.

    The layer then multiplies in bf16, and passes no gradient back to its input.
    """
    for module in model.modules():
        if "support_avx512bf16_for_cpu" in vars(module):
            vars(module)["support_avx512bf16_for_cpu"] = False


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Passes made in here draw no random numbers and leave no gradients."""
    modes = [(vars(module), module.training) for module in model.modules()]  # a module's own setattr is slow
    for attributes, _ in modes:
        attributes["training"] = False
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        for attributes, mode in modes:
            attributes["training"] = mode


def unless_passed(lm: Any, part: Hashable, check: Callable[[], str | None]) -> str | None:
    """The reason why `check` fails. A worker keeps its base model's tensors, so a later stage need not check again.

    A pass holds for those tensors under the same kinds of modules, at the same precision.
    """
    embedding = lm.get_input_embeddings().weight
    device = embedding.device
    form = (
        part,
        lm.config.to_json_string(use_diff=False),
        lm.config.get_text_config()._attn_implementation,
        tuple((type(module), "forward" in vars(module)) for module in lm.modules()),
        tuple((weight.shape, weight.dtype, weight.device, weight.requires_grad) for weight in lm.parameters()),
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
    )
    passed = _passed.setdefault(embedding, set())
    if form in passed:
        return None
    if not (reason := check()):
        passed.add(form)
    return reason


def probe_batch(lm: Any) -> tuple[Tensor, Tensor]:
    """Token ids and their mask: branches at two depths, a row that shares nothing, and padding on both sides."""
    rows = torch.tensor(
        [
            [1, 2, 3, 4, 5, 6, 7, 8],
            [0, 1, 2, 3, 9, 10, 11, 12],
            [1, 2, 3, 9, 13, 14, 0, 0],
            [0, 0, 15, 2, 3, 4, 0, 0],
        ]
    )
    embedding = lm.get_input_embeddings().weight
    return ((rows * 17 + 3) % len(embedding)).to(embedding.device), (rows > 0).long().to(embedding.device)


def is_rough(model: nn.Module, device: torch.device) -> bool:
    """Whether any of its products has less than float32's precision."""
    return (
        torch.is_autocast_enabled(device.type)
        or (device.type == "cuda" and torch.get_float32_matmul_precision() != "highest")
        or any(weight.dtype in _HALF for weight in model.parameters())
        or any(getattr(module, "compute_dtype", None) in _HALF for module in model.modules())
    )


def disagreement(model: nn.Module, fast: Tensor, plain: Tensor) -> str | None:
    """Compares [tokens, values] results, allowing for rounding at the precision in use."""
    errors = (fast.float() - plain.float()).norm(dim=-1) / plain.float().norm(dim=-1).clamp(min=1e-6)
    # In 16 bits, rounding alone can send a token to another expert, so the worst few tokens don't count.
    error, allowed = (errors.quantile(0.8), 0.06) if is_rough(model, plain.device) else (errors.max(), 1e-3)
    return None if error <= allowed else f"its results differ from the plain path's by {error:.1%}"

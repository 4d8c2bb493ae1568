"""LoRA: which layers get an adapter, and whether an existing adapter can be carried on."""

from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers.pytorch_utils import Conv1D

from raytune_ft.core.errors import InputError, did_you_mean
from raytune_ft.models.loading import has_mamba_layers
from raytune_ft.stage.model_settings import Lora

_ROUTERS = {"gate", "router", "shared_expert_gate"}


def add_adapter(model: Any, lora: Lora) -> Any:
    config = LoraConfig(
        r=lora.r,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=target_names(model, lora),
        task_type="CAUSAL_LM",
    )
    return get_peft_model(model, config)


def is_same_adapter(saved: dict[str, Any], lora: Lora, model: Any) -> bool:
    """Whether a saved adapter_config.json is what these settings would give on this architecture."""
    settings = (saved.get("r"), saved.get("lora_alpha"), saved.get("lora_dropout"))
    targets = saved.get("target_modules") or []
    if settings != (lora.r, lora.alpha, lora.dropout) or isinstance(targets, str):  # a pattern, which we never write
        return False
    return _targeted(model, targets) == _targeted(model, target_names(model, lora))


def target_names(model: Any, lora: Lora) -> list[str]:
    layers = _linear_layers(model)
    usable = {name.rpartition(".")[2] for name in layers}
    if lora.targets is None:
        return sorted(usable)
    for target in lora.targets:
        if target in _read_by_kernels(model):
            raise InputError(f"lora.targets: Mamba's fused kernels would bypass an adapter on '{target}'; leave it out")
        if not any(_matches(name, target) for name, _ in model.named_modules()):
            raise InputError(f"lora.targets: the model has no layer '{target}'; {did_you_mean(target, usable)}")
    return sorted(lora.targets)


def adapter_size(model: Any, lora: Lora) -> int:
    """The number of weights in the adapter."""
    targets = target_names(model, lora)
    adapted = [name for name in _linear_layers(model) if any(_matches(name, target) for target in targets)]
    return lora.r * sum(sum(model.get_submodule(name).weight.shape) for name in adapted)


def untouched_layers(model: Any, lora: Lora) -> list[str]:
    """The kinds of block (attention, MLP, Mamba mixer, experts) in which no weight would be adapted."""
    targets = target_names(model, lora)
    adapted: dict[str, bool] = {}
    for name in _linear_layers(model):
        block = type(model.get_submodule(name.rpartition(".")[0])).__name__
        adapted[block] = adapted.get(block, False) or any(_matches(name, target) for target in targets)
    for name, module in model.named_modules():
        if name.endswith("experts") and any(weight.ndim == 3 for weight in module.parameters(recurse=False)):
            adapted[type(module).__name__] = False  # stacked weights, which are no linear layers
    return sorted(block for block, has_adapter in adapted.items() if not has_adapter)


def _targeted(model: Any, targets: list[str]) -> set[str]:
    return {name for name, _ in model.named_modules() if any(_matches(name, target) for target in targets)}


def _linear_layers(model: Any) -> list[str]:
    left_out = _ROUTERS | _read_by_kernels(model)
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
        and module is not model.get_output_embeddings()
        and name.rpartition(".")[2] not in left_out
    ]


def _read_by_kernels(model: Any) -> set[str]:
    return {"out_proj", "conv1d"} if has_mamba_layers(model.config) else set()


def _matches(name: str, target: str) -> bool:
    return name == target or name.endswith(f".{target}")

"""LoRA: which layers get an adapter, which are trained in full, and whether an existing adapter can be carried on."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers.pytorch_utils import Conv1D

from raytune_ft.core.errors import InputError, did_you_mean
from raytune_ft.models.loading import SCORE_HEAD, has_mamba_layers, ready_for_trl, towers
from raytune_ft.stage.model_settings import Lora

EXPERTS = "experts"  # as a target: the stacked weights of a mixture of experts, which are no linear layers
_ROUTERS = {"gate", "router", "shared_expert_gate"}


def add_adapter(model: Any, lora: Lora, token_ids: Sequence[int] = ()) -> Any:
    """`token_ids` are the tokens whose embeddings are trained with it."""
    config = LoraConfig(
        r=lora.r,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=target_names(model, lora),
        target_parameters=_expert_targets(model, lora) or None,
        exclude_modules="|".join(f"{re.escape(name)}.*" for name in towers(model)) or None,
        use_dora=lora.dora,
        use_rslora=lora.rslora,
        modules_to_save=list(lora.modules_to_save) or None,
        trainable_token_indices=_token_rows(model, lora, token_ids),
        task_type="SEQ_CLS" if model.get_output_embeddings() is None else "CAUSAL_LM",
    )
    return ready_for_trl(get_peft_model(model, config))


def add_adapter_like(model: Any, saved: Path) -> Any:
    """A new one, with the layers of the one in that folder."""
    config = LoraConfig.from_pretrained(str(saved))
    config.inference_mode, config.base_model_name_or_path = False, None
    return ready_for_trl(get_peft_model(model, config))


def is_same_adapter(saved: dict[str, Any], lora: Lora, model: Any, token_ids: Sequence[int] = ()) -> bool:
    """Whether a saved adapter_config.json is what these settings would give on this architecture."""
    wanted = {
        "r": lora.r,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "use_dora": lora.dora,
        "use_rslora": lora.rslora,
        "trainable_token_indices": _token_rows(model, lora, token_ids),
    }
    targets = saved.get("target_modules") or []
    if any((saved.get(key) or None) != (value or None) for key, value in wanted.items()):
        return False
    if isinstance(targets, str) or set(saved.get("modules_to_save") or ()) != set(lora.modules_to_save):
        return False  # a string is a pattern, which we never write
    if lora.targets and bool(saved.get("target_parameters")) != bool(_expert_targets(model, lora)):
        return False
    return _targeted(model, targets) == _targeted(model, target_names(model, lora))


def target_names(model: Any, lora: Lora) -> list[str]:
    layers = _linear_layers(model)
    usable = {name.rpartition(".")[2] for name in layers}
    wanted = sorted(usable if lora.targets is None else set(lora.targets) - {EXPERTS})
    for target in wanted if lora.targets else ():
        if target in _read_by_kernels(model):
            raise InputError(f"lora.targets: Mamba's fused kernels would bypass an adapter on '{target}'; leave it out")
        if not any(_matches(name, target) for name in _language_modules(model)):
            raise InputError(f"lora.targets: the model has no layer '{target}'; {did_you_mean(target, usable)}")
    if _stacked_experts(model):  # PEFT would take a bare `gate_proj` to mean the experts' weights too
        found = {".".join(name.split(".")[-2:]) for name in layers if name.rpartition(".")[2] in wanted}
        return sorted(found | (set(wanted) - usable))
    return wanted


def _expert_targets(model: Any, lora: Lora) -> list[str]:
    if EXPERTS not in (lora.targets or ()):
        return []
    if not (stacked := _stacked_experts(model)):
        raise InputError(f"lora.targets: the model has no stacked '{EXPERTS}'; leave it out")
    if lora.dropout or lora.dora:
        raise InputError(f"lora.targets: PEFT adapts '{EXPERTS}' with neither dropout nor DoRA; leave one out")
    return sorted({".".join(name.split(".")[-2:]) for name in stacked})


def _stacked_experts(model: Any) -> dict[str, torch.Tensor]:
    """Their weights, each [experts, inputs, outputs] or the other way round."""
    return {name: weight for name, weight in model.named_parameters() if weight.ndim == 3 and f".{EXPERTS}." in name}


def adapter_size(model: Any, lora: Lora) -> int:
    """The number of weights in the adapter."""
    targets = target_names(model, lora)
    adapted = [name for name in _linear_layers(model) if any(_matches(name, target) for target in targets)]
    shapes = [model.get_submodule(name).weight.shape for name in adapted]
    in_full = sum(weight.numel() for module in saved_modules(model, lora).values() for weight in module.parameters())
    stacked = _stacked_experts(model).values() if _expert_targets(model, lora) else ()
    of_experts = sum(lora.r * len(weight) * sum(weight.shape[1:]) for weight in stacked)
    return sum(lora.r * sum(shape) + lora.dora * shape[0] for shape in shapes) + of_experts + in_full


def saved_modules(model: Any, lora: Lora) -> dict[str, Any]:
    """Those that `modules_to_save` names. PEFT takes any ending of a name, so `norm` also means `input_layernorm`."""
    modules = dict(model.named_modules())
    for wanted in lora.modules_to_save:
        if not any(name.endswith(wanted) and list(module.parameters()) for name, module in modules.items()):
            known = {name.rpartition(".")[2] for name, _ in modules.items() if hasattr(modules[name], "weight")}
            raise InputError(f"lora.modules_to_save: the model has no layer '{wanted}'; {did_you_mean(wanted, known)}")
        if wanted in (lora.targets or ()):
            raise InputError(f"lora.modules_to_save: '{wanted}' is among lora.targets too; keep one of them")
    return {name: module for name, module in modules.items() if name.endswith(lora.modules_to_save)}


def _token_rows(model: Any, lora: Lora, token_ids: Sequence[int]) -> dict[str, list[int]] | None:
    """Of the embeddings and the output head, unless they are trained in full. PEFT keeps tied ones tied."""
    layers, in_full = (model.get_input_embeddings(), model.get_output_embeddings()), saved_modules(model, lora)
    names = [name for name, module in model.named_modules() if module in layers and name not in in_full]
    return {name: list(token_ids) for name in names} if token_ids and names else None


def untouched_layers(model: Any, lora: Lora) -> list[str]:
    """The kinds of block (attention, MLP, Mamba mixer) in which no weight would be adapted."""
    targets = target_names(model, lora)
    adapted: dict[str, bool] = {}
    for name in _linear_layers(model):
        block = type(model.get_submodule(name.rpartition(".")[0])).__name__
        adapted[block] = adapted.get(block, False) or any(_matches(name, target) for target in targets)
    return sorted(block for block, has_adapter in adapted.items() if not has_adapter)


def frozen_expert_share(model: Any, lora: Lora) -> float:
    """Of all the model's weights, those in experts that get no adapter."""
    frozen = () if _expert_targets(model, lora) else _stacked_experts(model).values()
    return sum(weight.numel() for weight in frozen) / model.num_parameters()


def _language_modules(model: Any) -> dict[str, Any]:
    unused = towers(model)
    return {name: module for name, module in model.named_modules() if not name.startswith(unused)}


def _targeted(model: Any, targets: list[str]) -> set[str]:
    return {name for name in _language_modules(model) if any(_matches(name, target) for target in targets)}


def _linear_layers(model: Any) -> list[str]:
    left_out = {SCORE_HEAD} | _ROUTERS | _read_by_kernels(model)
    return [
        name
        for name, module in _language_modules(model).items()
        if isinstance(module, torch.nn.Linear | Conv1D)
        and module is not model.get_output_embeddings()
        and name.rpartition(".")[2] not in left_out
        and ".router." not in name
    ]


def _read_by_kernels(model: Any) -> set[str]:
    return {"out_proj", "conv1d"} if has_mamba_layers(model.config) else set()


def _matches(name: str, target: str) -> bool:
    return name == target or name.endswith(f".{target}")

"""The model that a stage trains: its parent's adapter carried on, a new adapter, or every weight."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from raytune_ft.models.devices import Device
from raytune_ft.models.identity import adapter_base, adapter_config
from raytune_ft.models.loading import empty_model, load_base, load_model
from raytune_ft.models.lora import add_adapter, is_same_adapter
from raytune_ft.models.turns import answer_end_ids
from raytune_ft.stage.base import StageTask
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.training.merged_start import merged_start
from raytune_ft.training.sharding import loading_place
from raytune_ft.training.stage import TrainingStage


def starting_model(stage: TrainingStage, task: StageTask, tokenizer: Any, device: Device) -> tuple[Any, ModelSpec]:
    """The model, and the base model beneath its adapter (itself, where there is none)."""
    model, base = _loaded(stage, task, tokenizer, device)
    # For GRPO's rollouts, and for whoever loads a full model that is saved from this one.
    model.generation_config.eos_token_id = answer_end_ids(tokenizer, model.generation_config.eos_token_id)
    return model, base


def _loaded(stage: TrainingStage, task: StageTask, tokenizer: Any, device: Device) -> tuple[Any, ModelSpec]:
    base, place = task.start, loading_place(stage, task, device)
    if saved := adapter_config(task.start):
        if stage.lora and is_same_adapter(saved, stage.lora, empty_model(task.start)):
            model, base = load_model(task.start, device, trainable=True, place=place), adapter_base(task.start) or base
            model.peft_config["default"].base_model_name_or_path = base.path  # it may be another node's path
            return model, base
        base = merged_start(stage, task, tokenizer, device)
    if stage.lora:
        return add_adapter(load_base(base, device, place=place), stage.lora), base
    base = base.model_copy(update={"quantize": None})
    model = load_model(base, device, trainable=True, place=place)
    if stage.freeze_embeddings:
        model.get_input_embeddings().requires_grad_(False)  # and with them a tied output head
    return model, base


@contextmanager
def adapters_kept_exact(model: Any) -> Iterator[None]:
    """TRL casts a QLoRA adapter to bf16, where the small steps of DPO and GRPO, past and future, round to nothing."""
    exact = {name: weight.data.float() for name, weight in model.named_parameters() if "lora_" in name}
    yield
    for name, weight in model.named_parameters():
        if name in exact:
            weight.data = exact[name].to(weight.device)
        elif (original := name.replace(".ref.", ".default.")) in exact:  # TRL's copy, the reference policy
            weight.data = exact[original].to(weight.device, copy=True)

"""The model that a stage trains: its parent's adapter carried on, a new adapter, or every weight."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raytune_ft.models.devices import Device
from raytune_ft.models.identity import ADAPTER_CONFIG, adapter_base, adapter_config
from raytune_ft.models.loading import empty_model, load_base, load_classifier, load_model
from raytune_ft.models.lora import add_adapter, add_adapter_like, is_same_adapter
from raytune_ft.models.new_tokens import missing_tokens, trained_token_ids
from raytune_ft.models.turns import answer_end_ids
from raytune_ft.stage.base import StageTask
from raytune_ft.stage.folder import MANIFEST
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.training.checkpoints import step_of
from raytune_ft.training.merged_start import merged_start
from raytune_ft.training.sharding import loading_place
from raytune_ft.training.stage import TrainingStage


def starting_model(stage: TrainingStage, task: StageTask, tokenizer: Any, device: Device) -> tuple[Any, ModelSpec]:
    """The model, and the base model beneath its adapter (itself, where there is none)."""
    model, base = _loaded(stage, task, tokenizer, device)
    if stage.generates:  # for GRPO's rollouts, and for whoever loads a full model that is saved from this one
        model.generation_config.eos_token_id = answer_end_ids(tokenizer, model.generation_config.eos_token_id)
    return model, base


def _loaded(stage: TrainingStage, task: StageTask, tokenizer: Any, device: Device) -> tuple[Any, ModelSpec]:
    base, place = task.start, loading_place(stage, task, device)
    saved, begun = adapter_config(task.start), _newest_checkpoint(task)
    has_tokens = begun is None or (adapter_config(base.at(begun)) or {}).get("trainable_token_indices")
    tokens = trained_token_ids(task.source, tokenizer) if has_tokens else []
    if saved and stage.lora and stage.generates and is_same_adapter(saved, stage.lora, empty_model(task.start), tokens):
        model, base = load_model(task.start, device, trainable=True, place=place), adapter_base(task.start) or base
        model.peft_config["default"].base_model_name_or_path = base.path  # it may be another node's path
        return model, base
    if saved or missing_tokens(task.start, tokenizer):
        base = merged_start(stage, task, tokenizer, device)
    if stage.lora:
        model = (load_base if stage.generates else load_classifier)(base, device, place=place)
        return add_adapter_like(model, begun) if begun else add_adapter(model, stage.lora, tokens), base
    base = base.model_copy(update={"quantize": None})
    model = (load_model if stage.generates else load_classifier)(base, device, trainable=True, place=place)
    if stage.freeze_embeddings:
        model.get_input_embeddings().requires_grad_(False)  # and with them a tied output head
    return model, base


def _newest_checkpoint(task: StageTask) -> Path | None:
    """Of an adapter. A stage goes on with the layers that it began with, though today's defaults may cover others."""
    stages = filter(None, (task.folder, task.continues))
    sealed = (file.parent for stage in stages for file in stage.checkpoints.glob(f"checkpoint-*/{MANIFEST}"))
    return max((folder for folder in sealed if (folder / ADAPTER_CONFIG).is_file()), key=step_of, default=None)


@contextmanager
def adapters_kept_exact(model: Any) -> Iterator[None]:
    """TRL casts a QLoRA adapter to bf16, where the small steps of DPO and GRPO, past and future, round to nothing.

    Its copy of the adapter, the reference policy, also leaves out the embeddings of trained tokens.
    """
    exact = {
        name: weight.data.float() if weight.is_cuda or "modules_to_save" not in name else weight.data
        for name, weight in model.named_parameters()  # only autocast lets a whole layer be wider than its neighbours
        if re.search(r"\.default\b", name)
    }
    yield
    for name, weight in model.named_parameters():
        if name in exact:
            weight.data = exact[name].to(weight.device)
        elif (original := re.sub(r"\.ref\b", ".default", name)) in exact:
            weight.data = exact[original].to(weight.device, copy=True)

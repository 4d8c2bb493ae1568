"""The model that a stage trains: its parent's adapter carried on, a new adapter, or every weight."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from filelock import FileLock

from raytune_ft.models.devices import Device
from raytune_ft.models.identity import adapter_base, adapter_config
from raytune_ft.models.loading import empty_model, is_quantized, load_model, weights_dtype
from raytune_ft.models.lora import add_adapter, is_same_adapter
from raytune_ft.models.merging import merge_to_folder
from raytune_ft.models.settings import ModelSpec
from raytune_ft.stages.base import StageTask
from raytune_ft.stages.training.sharding import loading_place
from raytune_ft.stages.training.stage import TrainingStage


def starting_model(stage: TrainingStage, task: StageTask, tokenizer: Any, device: Device) -> tuple[Any, ModelSpec]:
    """The model, and the whole model beneath its adapter (itself, where there is none)."""
    base, place = task.start, loading_place(stage, task, device)
    if saved := adapter_config(task.start):
        if stage.lora and is_same_adapter(saved, stage.lora, empty_model(task.start)):
            model, base = load_model(task.start, device, trainable=True, place=place), adapter_base(task.start) or base
            model.peft_config["default"].base_model_name_or_path = base.path  # it may be another node's path
            return model, base
        base = _merged(stage, task, tokenizer, device)
    if stage.lora:
        return add_adapter(load_model(base, device, place=place), stage.lora), base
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


def _merged(stage: TrainingStage, task: StageTask, tokenizer: Any, device: Device) -> ModelSpec:
    folder = task.folder.merged_start
    dtype = str(weights_dtype(task.start, device, trainable=stage.lora is None)).removeprefix("torch.")
    # Dequantised weights lie on the NF4 grid, so quantising them again would round a small adapter away.
    quantize = "nf4" if stage.lora and is_quantized(task.start) else None
    with FileLock(task.folder.path / ".merging"):
        if not folder.exists():
            merge_to_folder(
                task.start, folder, dtype, tokenizer=tokenizer, qlora_base="original" if quantize else "dequantized"
            )
    return task.start.at(folder).model_copy(update={"quantize": quantize})

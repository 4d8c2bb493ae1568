"""Model loading: full models and adapters, in full precision or NF4."""

from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from raytune_ft.core.errors import InputError, first_line
from raytune_ft.models import kept_base
from raytune_ft.models.devices import Device
from raytune_ft.models.identity import adapter_base
from raytune_ft.models.tokenizers import load_config
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.stage.origin import read_origin


def load_model(spec: ModelSpec, device: Device, *, trainable: bool = False, place: torch.device | None = None) -> Any:
    """The model in eval mode. `trainable` says that its adapter or, if it has none, its own weights will be trained."""
    if base := adapter_base(spec):
        model = (load_base if trainable else load_model)(base, device, place=place)
        return PeftModel.from_pretrained(model, spec.path, revision=spec.revision, is_trainable=trainable).eval()
    kept_base.forget()
    dtype = weights_dtype(spec, device, trainable=trainable)
    config = load_config(spec)
    options: dict[str, Any] = {}
    if quantized_as := getattr(config, "quantization_config", None):
        if "bnb_4bit_compute_dtype" in quantized_as:  # saved for the publisher's card, not for this device
            quantized_as["bnb_4bit_compute_dtype"] = str(dtype).removeprefix("torch.")
    elif spec.quantize:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
            llm_int8_skip_modules=kept_exact(config),
        )
    return load_weights(AutoModelForCausalLM, spec, place or device.place, dtype, config=config, **options)


def load_base(spec: ModelSpec, device: Device, *, place: torch.device | None = None) -> Any:
    """The frozen model beneath an adapter that will be trained. A warm worker may have it from the stage before."""
    return kept_base.loaded((spec, device, place), lambda: load_model(spec, device, place=place))


def kept_exact(config: Any) -> list[str] | None:
    """The layers left out of NF4; None for Transformers' own choice. Mamba's kernels read `out_proj` directly."""
    return ["lm_head", "out_proj"] if has_mamba_layers(config) else None


def load_weights(auto_class: Any, spec: ModelSpec, place: torch.device, dtype: torch.dtype, **options: Any) -> Any:
    try:
        model, found = auto_class.from_pretrained(
            spec.path,
            revision=spec.revision,
            dtype=dtype,
            device_map={"": place},
            trust_remote_code=spec.trust_remote_code,
            output_loading_info=True,
            **options,
        )
    except (OSError, ValueError) as error:
        raise InputError(f"model '{spec.path}' can't be loaded: {first_line(error)}") from error
    if missing := sorted(found["missing_keys"]):  # Transformers would fill them with random numbers
        raise InputError(f"model '{spec.path}' lacks {len(missing)} of its weights, such as {missing[0]}")
    return model


def weights_dtype(spec: ModelSpec, device: Device, *, trainable: bool = False) -> torch.dtype:
    """Weights that are trained stay in fp32 unless asked otherwise: 16 bits would lose small updates."""
    if spec.dtype != "auto":
        return getattr(torch, spec.dtype)
    if trainable:
        return torch.float32
    # An export that needed more digits than bfloat16 has would lose on loading what it kept.
    needed = read_origin(spec.folder).get("needs_dtype") if spec.folder and device.kind == "cuda" else None
    return getattr(torch, needed) if needed in ("float16", "float32") else device.compute_dtype


def is_quantized(spec: ModelSpec) -> bool:
    return bool((adapter_base(spec) or spec).quantize or getattr(load_config(spec), "quantization_config", None))


def has_mamba_layers(config: Any) -> bool:
    return "mamba" in config.model_type or any(key.startswith("mamba_") for key in config.to_dict())


def empty_model(spec: ModelSpec) -> Any:
    """The architecture without weights, for counting parameters and finding layers."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(load_config(spec), trust_remote_code=spec.trust_remote_code)

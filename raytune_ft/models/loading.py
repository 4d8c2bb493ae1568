"""Model loading: full models and adapters, in full precision or NF4."""

import re
from typing import Any

import torch
from peft import PeftModel
from peft.utils.other import TrainableTokensWrapper
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig

from raytune_ft.core.errors import InputError, first_line
from raytune_ft.models import kept_base
from raytune_ft.models.devices import Device
from raytune_ft.models.identity import adapter_base, adapter_config
from raytune_ft.models.tokenizers import load_config
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.stage.origin import read_origin

SCORE_HEAD = "score"  # of Transformers' decoders, as sequence classifiers


def load_model(spec: ModelSpec, device: Device, *, trainable: bool = False, place: torch.device | None = None) -> Any:
    """The model in eval mode. `trainable` says that its adapter or, if it has none, its own weights will be trained."""
    if is_classifier(spec):
        raise InputError(
            f"'{spec.path}' is a sequence classifier, which scores text and writes none; use it as a `reward_model`"
        )
    if base := adapter_base(spec):
        model = (load_base if trainable else load_model)(base, device, place=place)
        return with_adapter(model, spec, trainable=trainable)
    return _load(AutoModelForCausalLM, spec, load_config(spec), device, trainable, place)


def load_base(spec: ModelSpec, device: Device, *, place: torch.device | None = None) -> Any:
    """The frozen model beneath an adapter that will be trained. A warm worker may have it from the stage before."""
    return kept_base.loaded((spec, device, place), lambda: load_model(spec, device, place=place))


def load_classifier(
    spec: ModelSpec, device: Device, *, trainable: bool = False, place: torch.device | None = None
) -> Any:
    """As `load_model`. A language model's head gives way to one with a single output, which starts at zero."""
    if base := adapter_base(spec):
        return with_adapter(load_classifier(base, device, place=place), spec, trainable=trainable)
    config = load_config(spec)
    if not is_language_model(config):
        return _load(AutoModelForSequenceClassification, spec, config, device, trainable, place)
    config.num_labels = 1
    model = _load(AutoModelForSequenceClassification, spec, config, device, trainable, place, f"{SCORE_HEAD}.weight")
    torch.nn.init.zeros_(model.get_submodule(SCORE_HEAD).weight)
    return model


def is_language_model(config: Any) -> bool:
    return any(re.search("CausalLM|LMHead|ConditionalGeneration", kind) for kind in config.architectures or ())


def is_classifier(spec: ModelSpec) -> bool:
    if (adapter := adapter_config(spec)) is not None:
        return adapter.get("task_type") == "SEQ_CLS"
    return any("SequenceClassification" in kind for kind in load_config(spec).architectures or ())


def with_adapter(model: Any, spec: ModelSpec, *, trainable: bool = False) -> Any:
    adapted = PeftModel.from_pretrained(model, spec.path, revision=spec.revision, is_trainable=trainable)
    return ready_for_trl(adapted).eval()


def ready_for_trl(model: Any) -> Any:
    """TRL's losses read the output head's `bias`, which PEFT's wrapper for trained tokens doesn't pass on."""
    if isinstance(head := model.get_output_embeddings(), TrainableTokensWrapper):
        vars(head)["bias"] = head.original_module.bias
    return model


def _load(
    auto_class: Any,
    spec: ModelSpec,
    config: Any,
    device: Device,
    trainable: bool,
    place: torch.device | None,
    new_weight: str | None = None,
) -> Any:
    kept_base.forget()
    dtype = weights_dtype(spec, device, trainable=trainable)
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
    try:
        model, found = auto_class.from_pretrained(
            spec.path,
            revision=spec.revision,
            config=config,
            dtype=dtype,
            device_map={"": place or device.place},
            trust_remote_code=spec.trust_remote_code,
            output_loading_info=True,
            **options,
        )
    except (OSError, ValueError) as error:
        raise InputError(f"model '{spec.path}' can't be loaded: {first_line(error)}") from error
    if missing := sorted(set(found["missing_keys"]) - {new_weight}):  # Transformers would fill them with random numbers
        raise InputError(f"model '{spec.path}' lacks {len(missing)} of its weights, such as {missing[0]}")
    return model


def kept_exact(config: Any) -> list[str] | None:
    """The layers left out of NF4; None for Transformers' own choice. Mamba's kernels read `out_proj` directly."""
    return ["lm_head", SCORE_HEAD, "out_proj"] if has_mamba_layers(config) else None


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

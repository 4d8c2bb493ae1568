"""Model loading: full models and adapters, in full precision or NF4."""

import logging
import re
from functools import partial
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import TrainableTokensWrapper
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    BitsAndBytesConfig,
)

from raytune_ft.core.errors import InputError, first_line
from raytune_ft.core.machine import cpu_count
from raytune_ft.models import kept_base
from raytune_ft.models.devices import Device
from raytune_ft.models.hub_kernels import hub_kernel_options
from raytune_ft.models.identity import adapter_base, adapter_config
from raytune_ft.models.tokenizers import load_config
from raytune_ft.models.weights import DEQUANTISED, adapter_folder
from raytune_ft.speed.checks import keep_4_bit_trainable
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
    config = load_config(spec)
    return _load(language_model_class(config), spec, config, device, trainable, place)


def language_model_class(config: Any) -> Any:
    """Some models with a vision tower, such as Mistral 3, can only be loaded with it."""
    has_own = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    needs_tower = not has_own and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if needs_tower else AutoModelForCausalLM


def towers(model: Any) -> tuple[str, ...]:
    """The names of the parts that no text passes through: encoders of images and sound, and their projectors."""
    parts = dict(model.base_model.named_children())
    others = parts.keys() - {"language_model"} if "language_model" in parts else ()
    return tuple(f"{model.base_model_prefix}.{name}." for name in sorted(others))


def trains_towers(model: Any) -> bool:
    """DDP would wait for those weights' gradients."""
    model = model.get_base_model() if isinstance(model, PeftModel) else model
    unused = towers(model)
    return any(weight.requires_grad and name.startswith(unused) for name, weight in model.named_parameters())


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
    # PEFT would read the file onto the first GPU, on every rank.
    adapted = PeftModel.from_pretrained(model, adapter_folder(spec), is_trainable=trainable, torch_device="cpu")
    return ready_for_trl(adapted).eval()


def ready_for_trl(model: Any) -> Any:
    """TRL's losses read the output head's `bias`, which PEFT's wrapper for trained tokens doesn't pass on.

    The Trainer resumes with `load_adapter`, which would read the file onto the first GPU. And at each checkpoint PEFT
    would ask the hub's main branch whether the embeddings were resized, which beneath our adapters they never are.
    """
    model.load_adapter = partial(model.load_adapter, torch_device="cpu")
    adapted = (
        isinstance(each, BaseTunerLayer) for each in (model.get_input_embeddings(), model.get_output_embeddings())
    )
    model.save_pretrained = partial(model.save_pretrained, save_embedding_layers=any(adapted) and "auto")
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
    if torch.get_num_threads() > cpu_count():  # torch knows nothing of a cgroup's quota
        torch.set_num_threads(cpu_count())
    dtype = weights_dtype(spec, device, trainable=trainable)
    options: dict[str, Any] = {"attn_implementation": spec.attention} if spec.attention else {}
    place = place or device.place
    if quantized_as := getattr(config, "quantization_config", None):
        if "bnb_4bit_compute_dtype" in quantized_as:  # saved for the publisher's card, not for this device
            quantized_as["bnb_4bit_compute_dtype"] = str(dtype).removeprefix("torch.")
        if quantized_as.get("load_in_8bit"):  # every product would warn that it is made in float16
            logging.getLogger("bitsandbytes.autograd").setLevel(logging.ERROR)
        if quantized_as.get("quant_method") in DEQUANTISED:  # their kernels have no backward pass
            quantized_as["dequantize"] = True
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
            device_map={"": "cpu" if place.type == "mps" else place},  # loading straight onto MPS can crash
            trust_remote_code=spec.trust_remote_code,
            output_loading_info=True,
            **hub_kernel_options(),
            **options,
        )
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"model '{spec.path}' can't be loaded: {first_line(error)}") from error
    if missing := sorted(set(found["missing_keys"]) - {new_weight}):  # Transformers would fill them with random numbers
        raise InputError(f"model '{spec.path}' lacks {len(missing)} of its weights, such as {missing[0]}")
    keep_4_bit_trainable(model)
    return model.to(place) if place.type == "mps" else model


def kept_exact(config: Any) -> list[str] | None:
    """The layers left out of NF4; None for Transformers' own choice. Mamba's kernels read `out_proj` directly."""
    return ["lm_head", SCORE_HEAD, "out_proj"] if has_mamba_layers(config) else None


def weights_dtype(spec: ModelSpec, device: Device, *, trainable: bool = False) -> torch.dtype:
    """Weights that are trained stay in fp32 unless asked otherwise: 16 bits would lose small updates."""
    if trainable and spec.dtype == "bfloat16" and device.compute_dtype == torch.float16:
        raise InputError("this GPU has no bf16, so bfloat16 weights can't be trained on it; leave model.dtype out")
    if spec.dtype != "auto":
        return getattr(torch, spec.dtype)
    if trainable:
        return torch.float32
    # An export that needed more digits than bfloat16 has would lose on loading what it kept.
    needed = read_origin(spec.folder).get("needs_dtype") if spec.folder and device.kind == "cuda" else None
    return getattr(torch, needed) if needed in ("float16", "float32") else device.compute_dtype


def is_quantized(spec: ModelSpec) -> bool:
    """Once it is loaded."""
    return bool((adapter_base(spec) or spec).quantize or stored_quantization(spec) not in (None, *DEQUANTISED))


def stored_quantization(spec: ModelSpec) -> str | None:
    """The method by which its files are quantised, if they are."""
    settings = getattr(load_config(spec), "quantization_config", None)
    if not settings:
        return None
    return settings.get("quant_method", "bitsandbytes" if "load_in_8bit" in settings else "an unnamed method")


def has_mamba_layers(config: Any) -> bool:
    return "mamba" in config.model_type or any(key.startswith("mamba_") for key in config.to_dict())


def empty_model(spec: ModelSpec) -> Any:
    """The architecture without weights, for counting parameters and finding layers."""
    config = load_config(spec)
    try:
        with torch.device("meta"):
            return language_model_class(config).from_config(config, trust_remote_code=spec.trust_remote_code)
    except ValueError as error:
        raise InputError(
            f"model '{spec.path}' is no language model that can be trained: {first_line(error)}"
        ) from error

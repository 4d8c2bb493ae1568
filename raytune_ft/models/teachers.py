"""A distillation's teacher: whether it fits the student, and its weights, held once where both share a base."""

import copy
from typing import Any
from weakref import WeakKeyDictionary

from raytune_ft.core.errors import InputError
from raytune_ft.models.devices import Device
from raytune_ft.models.identity import adapter_base, pin
from raytune_ft.models.loading import is_classifier, load_model, with_adapter
from raytune_ft.models.new_tokens import missing_tokens
from raytune_ft.models.tokenizers import load_config, load_tokenizer
from raytune_ft.stage.model_settings import ModelSpec

_teachers: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # by student, so that one ends with the other


def require_same_vocabulary(teacher: ModelSpec, student: ModelSpec) -> None:
    if is_classifier(teacher):
        raise InputError(f"teacher: '{teacher.path}' is a sequence classifier, not a language model")
    tokenizer = load_tokenizer(teacher)
    ours, theirs = load_tokenizer(student).get_vocab(), tokenizer.get_vocab()
    remedy = "Choose a teacher of the student's family, or train on its answers with `kind: generate` and `kind: sft`"
    differing = {token for token, _ in ours.items() ^ theirs.items()}
    if differing := differing or set(tokenizer.convert_ids_to_tokens(list(missing_tokens(teacher, tokenizer)))):
        raise InputError(
            f"the teacher's vocabulary ({len(theirs):,} tokens) is not the student's ({len(ours):,}): "
            f"{len(differing):,} differ, such as {min(differing)!r}, so their distributions can't be compared. {remedy}"
        )
    rows, own_rows = (load_config(one).get_text_config().vocab_size for one in (teacher, student))
    if rows < own_rows:
        raise InputError(
            f"the teacher's vocabulary is padded to {rows:,} rows, and the student's to {own_rows:,}. {remedy}"
        )


def teacher_of(student: Any, spec: ModelSpec, device: Device | None = None, loaded_as: ModelSpec | None = None) -> Any:
    """Loaded once for a student. `loaded_as` says how that was loaded, where the two may share a base."""
    if student not in _teachers:
        spec = pin(spec)
        base = adapter_base(spec)
        if loaded_as and _is_beneath(base or spec, student, loaded_as):
            teacher = _sharing_weights_with(student).unload()
            teacher = with_adapter(teacher, spec) if base else teacher
        else:
            teacher = load_model(spec, device or Device(student.device.type))
        if teacher.config.get_text_config().vocab_size > (rows := student.config.get_text_config().vocab_size):
            teacher.resize_token_embeddings(rows)  # the sizes of a family pad one vocabulary differently
        _teachers[student] = teacher.eval()
    return _teachers[student]


def _is_beneath(spec: ModelSpec, student: Any, loaded_as: ModelSpec) -> bool:
    if (adapter := getattr(student, "peft_config", {}).get("default")) is None:
        return False
    same_files = spec.path == adapter.base_model_name_or_path and (spec.folder or spec.revision == loaded_as.revision)
    is_quantized = getattr(student, "is_loaded_in_4bit", False)
    return bool(same_files) and bool(spec.quantize) == is_quantized and spec.dtype == loaded_as.dtype


def _sharing_weights_with(model: Any) -> Any:
    """New modules around the same frozen tensors, so that neither model ever switches adapters."""
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    shared = [*frozen, *(weight.quant_state for weight in frozen if hasattr(weight, "quant_state"))]
    return copy.deepcopy(model, {id(each): each for each in shared})

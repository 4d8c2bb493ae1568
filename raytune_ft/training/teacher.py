"""A teacher model's probabilities for the options of each question, computed once and kept in the cache."""

import gc
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch

from raytune_ft.core.digests import digest_of
from raytune_ft.core.errors import RunError
from raytune_ft.core.files import cache_folder, read_json, write_json
from raytune_ft.data.mcq import McqEncoder
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.evaluation.choices import Batch, for_each_question, option_logprobs
from raytune_ft.models import identity
from raytune_ft.models.devices import Device
from raytune_ft.models.loading import load_model
from raytune_ft.models.tokenizers import load_tokenizer
from raytune_ft.speed.sharing import share_prefixes
from raytune_ft.stage.base import StageContext
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.training import ranks

Asked = tuple[str, ...]  # a question and its options
_QUESTIONS_IN_A_FILE = 1024  # what an interruption can lose, and what workers divide among them


def asked_in(row: Mapping[str, Any]) -> Asked:
    return row["question"], *row["options"]


def teacher_probabilities(
    teacher: ModelSpec, rows: Any, rendering: Rendering, micro_tokens: int, context: StageContext
) -> dict[Asked, list[float]]:
    """Every rank calls it. The teacher reads each question through its own tokenizer and chat template."""
    teacher, device = identity.pin(teacher), Device(context.device)
    folder = cache_folder() / "teachers" / _key(teacher, rendering)
    distinct = list({asked_in(row): row for row in rows}.values())
    parts = [distinct[at : at + _QUESTIONS_IN_A_FILE] for at in range(0, len(distinct), _QUESTIONS_IN_A_FILE)]

    @cache
    def loaded() -> tuple[Any, McqEncoder]:
        context.report(phase="asking the teacher")
        model = load_model(teacher, device)
        if context.task.fast:
            share_prefixes(model)
        return model, McqEncoder(load_tokenizer(teacher), rendering)

    known: dict[Asked, list[float]] = {}
    for part in parts[context.rank :: context.task.workers]:
        asked = [asked_in(row) for row in part]
        file = folder / f"{digest_of(asked)[:32]}.json"
        if (probs := read_json(file)) is None:
            with device.autocast():
                probs = _ask(*loaded(), part, micro_tokens, context)
            write_json(file, probs)
        known |= zip(asked, probs, strict=True)
    if loaded.cache_info().currsize:  # the student needs the room
        loaded.cache_clear()
        gc.collect()
        torch.cuda.empty_cache()
    return {asked: probs for share in ranks.from_all(known) for asked, probs in share.items()}


def _key(teacher: ModelSpec, rendering: Rendering) -> str:
    # The teacher sees options in the file's order, which no seed changes.
    return digest_of([identity.fingerprint(teacher), rendering.model_dump(mode="json", exclude={"seed"})])[:32]


def _ask(model: Any, encode: McqEncoder, rows: list[Any], micro_tokens: int, context: StageContext) -> list[Any]:
    def probabilities(logits: torch.Tensor, batch: Batch) -> list[list[float]]:
        probs = option_logprobs(logits, batch).exp()
        if not probs.isfinite().all():
            raise RunError("the teacher's logits are not finite; set teacher.dtype to bfloat16 or float32")
        return [row[own].tolist() for row, own in zip(probs.cpu(), batch["option_mask"].cpu(), strict=True)]

    questions = [encode(row) for row in rows]
    return for_each_question(model, questions, probabilities, micro_tokens, context.stop_if_requested)

"""Greedy answers to the same few prompts before and after a stage, for the report of a stage that scores no answers."""

import logging
from itertools import takewhile
from typing import Any, Literal

from raytune_ft.core.files import read_json, write_json
from raytune_ft.core.plugins import describe_failure
from raytune_ft.data.questions import DIGITS
from raytune_ft.rollouts.samplers import ModelSampler
from raytune_ft.speed.checks import is_sharded
from raytune_ft.stage.folder import FORMAT
from raytune_ft.training.data import prompt_ids
from raytune_ft.training.evaluation_cache import EvaluationCache
from raytune_ft.training.stage import TrainerParts, TrainingStage

logger = logging.getLogger(__name__)
_PROMPTS = 3
_MOST_TOKENS = 96
_SPARE_TOKENS = 16  # beyond the longest answer in the data


def keep_sample_answers(
    stage: TrainingStage, parts: TrainerParts, when: Literal["before", "after"], cache: EvaluationCache
) -> None:
    """Adds to the stage's answers.json. Rank 0 works alone and joins no collective, so any rank may call it."""
    if parts.context.rank != 0 or not stage.generates:
        return
    file = parts.context.task.folder.path / "answers.json"
    kept = read_json(file) or {"format": FORMAT}
    if when == "before" and when in kept:
        return
    kept.pop("problem", None)
    if stage.train.get("fsdp") or stage.train.get("deepspeed") or is_sharded(parts.model):
        kept["problem"] = "the weights are sharded, so one worker alone can't answer"
    else:
        try:
            kept |= _answers(stage, parts, when, cache)
        except Exception as error:  # an illustration must not cost the training; the report says why it is missing
            logger.exception("no sample answers %s training", when)
            kept["problem"] = describe_failure(error)
    write_json(file, kept)


def _answers(stage: TrainingStage, parts: TrainerParts, when: str, cache: EvaluationCache) -> dict[str, Any]:
    model, tokenizer, held_out = parts.model, parts.tokenizer, parts.prepared.validation is not None
    source: Any = parts.prepared.validation if held_out else parts.prepared.train
    count = min(_PROMPTS, len(source))
    rows = [source[at * len(source) // count] for at in range(count)]
    prompts = [prompt_ids(stage, row, tokenizer) for row in rows]
    expected = [_expected_ids(row, len(prompt), tokenizer) for row, prompt in zip(rows, prompts, strict=True)]
    limit = _token_limit(stage, model, prompts, expected)

    def shown(ids: list[int], cut: bool) -> dict[str, Any]:
        return {"text": tokenizer.decode(ids, skip_special_tokens=True), "cut": cut and stage.data_kind != "mcq"}

    def answers() -> list[dict[str, Any]]:
        sampler = ModelSampler(model, tokenizer, limit, fast=parts.context.task.fast)
        return [shown(each.ids, each.cut_off) for each in sampler.complete(prompts)]

    return {
        "held_out": held_out,
        "prompts": [tokenizer.decode(ids) for ids in prompts],
        "expected": [shown(ids[:limit], len(ids) > limit) if ids else None for ids in expected],
        when: cache.get(["samples", prompts, limit], answers, together=False),
    }


def _expected_ids(row: dict[str, Any], prompt_length: int, tokenizer: Any) -> list[int]:
    """What the data has after the prompt. GRPO's rows have nothing."""
    if "options" in row:
        return tokenizer.encode(DIGITS[row["answer"]], add_special_tokens=False)
    if "chosen_ids" in row:
        return row["chosen_ids"]
    if "label" in row:
        return row["completion_ids"] if row["label"] else []
    return list(takewhile(lambda label: label >= 0, row.get("labels", row.get("input_ids", []))[prompt_length:]))


def _token_limit(stage: TrainingStage, model: Any, prompts: list[list[int]], expected: list[list[int]]) -> int:
    if stage.data_kind == "mcq":
        return 1
    limits = [_MOST_TOKENS, stage.train.get("max_completion_length") or _MOST_TOKENS]
    if any(expected):
        limits.append(max(map(len, expected)) + _SPARE_TOKENS)
    if positions := getattr(model.config.get_text_config(), "max_position_embeddings", None):
        limits.append(positions - max(map(len, prompts)))
    return max(1, min(limits))

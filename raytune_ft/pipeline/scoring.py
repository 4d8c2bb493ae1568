"""Held-out scores and answers for any model, in this process."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from pydantic import ValidationError

from raytune_ft.config.kinds import parse_stage
from raytune_ft.core.errors import InputError
from raytune_ft.core.pools import InProcessPool
from raytune_ft.data.prepare import detect_kind, prepare
from raytune_ft.data.sources import Source
from raytune_ft.data.split import Split
from raytune_ft.evaluation.metrics import means
from raytune_ft.evaluation.prompting import Prompting
from raytune_ft.models.devices import Device
from raytune_ft.models.identity import context_length
from raytune_ft.models.loading import load_model
from raytune_ft.models.tokenizers import load_tokenizer
from raytune_ft.pipeline.history import stage_that_read
from raytune_ft.rewards.service import Scorers
from raytune_ft.rollouts.samplers import ModelSampler
from raytune_ft.speed.sharing import share_prefixes
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.stage.origin import newest_first, read_origin, start_of
from raytune_ft.stage.trained_prompts import read_trained_prompts
from raytune_ft.training.schedule import micro_tokens
from raytune_ft.training.stage import TrainingStage, ValidatorParts

# For a model that wasn't trained on such rows here. Pairs are scored as ORPO does, which needs no reference.
_STAGE_FOR_ROWS = {"cpt": "sft", "sft": "sft", "mcq": "mcq", "preference": "orpo"}
_STAGES_ON_ROWS = {"cpt": ("cpt", "sft"), "preference": ("dpo", "orpo"), "prompts": ("grpo",)}


def sampler_for(spec: ModelSpec, max_new_tokens: int) -> ModelSampler:
    """Prompts are wrapped as they were in the model's training, with its system prompt unless they bring their own."""
    tokenizer = load_tokenizer(spec)
    encode = partial(Prompting.of(spec.folder, tokenizer).prompt_ids, tokenizer)
    return ModelSampler(load_model(spec, Device.best()), tokenizer, max_new_tokens, encode)


def score_on_data(spec: ModelSpec, sources: Sequence[Source]) -> dict[str, Any]:
    """The metrics that the stage which trained the model would give for these rows as its validation."""
    origin, device = _origin(spec), Device.best()
    stage, record = _stage_for(origin, sources)
    seed, tokenizer = origin.get("seed", 42), load_tokenizer(spec)
    prompting = Prompting.of(spec.folder, tokenizer)
    if record.get("system_prompt") and prompting.style != "text":  # an earlier stage's may not be the default
        prompting = prompting.with_system_prompt(record["system_prompt"])
    rendering = stage.rendering(seed).model_copy(update={"context_length": context_length(spec)})
    # As validation rows, which no token budget cuts and no seed shuffles.
    split = Split("none", read_trained_prompts(spec.folder))
    prepared = prepare(stage.data_kind, sources, tokenizer, prompting.for_rows(tokenizer, rendering), sources, split)
    assert prepared.validation is not None and prepared.report.validation is not None

    def loaded(which: ModelSpec) -> Any:
        model = load_model(which, device)
        share_prefixes(model)
        return model

    def starting_model() -> Any:
        return loaded(start_of(spec, record))

    budget = micro_tokens(stage.train, device.kind)
    parts = ValidatorParts(prepared.validation, tokenizer, starting_model, InProcessPool(Scorers), seed, True, budget)
    with nullcontext() if origin.get("needs_dtype") else device.autocast():
        metrics = means(stage.validator(parts)(loaded(spec)))
    counts = {name: prepared.report.validation[name] for name in ("rows", "trained_on", "dropped", "truncated")}
    return {"loss": None, "accuracy": None, **metrics, **counts, "scored_as": stage.kind}


def _origin(spec: ModelSpec) -> dict[str, Any]:
    return read_origin(spec.folder) if spec.folder else {}


def _stage_for(origin: dict[str, Any], sources: Sequence[Source]) -> tuple[TrainingStage, dict[str, Any]]:
    """The newest stage in the model's history that took these or such rows, with its record; else a default one."""
    rows = detect_kind(sources)
    fitting = [past for past in newest_first(origin) if past["kind"] in _STAGES_ON_ROWS.get(rows, (rows,))]
    if (reader := stage_that_read(origin, sources[0])) and reader["kind"] != "cpt":
        fitting = [reader]  # rows of one shape suit several kinds
    if not fitting and rows not in _STAGE_FOR_ROWS:
        raise InputError(f"{sources[0].path} holds only prompts, and no GRPO stage gave this model rewards to judge by")
    record = fitting[0] if fitting else {"settings": {"kind": _STAGE_FOR_ROWS[rows]}}
    settings = {key: value for key, value in record["settings"].items() if key not in ("validation", "eval", "teacher")}
    try:
        stage = parse_stage(settings | {"data": list(sources)})
    except ValidationError as error:
        raise InputError(
            f"the settings in the model's origin.json no longer hold: {error.errors()[0]['msg']}"
        ) from None
    assert isinstance(stage, TrainingStage)
    return stage, record

"""A model in this process, set up as it was trained: its sampler, and its loss and accuracy on a file."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from raytune_ft.config.kinds import parse_stage
from raytune_ft.core.errors import InputError
from raytune_ft.core.plugins import is_plugin
from raytune_ft.core.pools import InProcessPool
from raytune_ft.data.prepare import Prepared, detect_kind, prepare
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.sources import Source
from raytune_ft.data.split import Split
from raytune_ft.data.survey import holds_feedback
from raytune_ft.evaluation.metrics import means
from raytune_ft.evaluation.prompting import Prompting
from raytune_ft.models.devices import Device
from raytune_ft.models.identity import context_length
from raytune_ft.models.loading import load_classifier, load_model
from raytune_ft.models.tokenizers import load_tokenizer
from raytune_ft.pipeline.history import stage_that_read
from raytune_ft.pipeline.trust import is_trusted, untrusted
from raytune_ft.rewards.service import Scorers
from raytune_ft.rollouts.samplers import ModelSampler
from raytune_ft.speed.sharing import share_prefixes
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.stage.origin import newest_first, read_origin, start_of
from raytune_ft.stage.trained_prompts import read_trained_prompts
from raytune_ft.training.schedule import micro_tokens
from raytune_ft.training.stage import TrainingStage, ValidatorParts

StageRecord = dict[str, Any]  # one stage of a model's origin.json; empty for a model from elsewhere
# For a model that wasn't trained on such rows here. Pairs are scored as ORPO does, which needs no reference.
_STAGE_FOR_ROWS = {"cpt": "sft", "sft": "sft", "mcq": "mcq", "preference": "orpo"}
_STAGES_ON_ROWS = {"cpt": ("cpt", "sft"), "preference": ("dpo", "orpo", "reward"), "prompts": ("grpo", "distill")}
_OF_TRAINING_ALONE = ("validation", "eval", "early_stopping", "teacher")


def sampler_for(spec: ModelSpec, max_new_tokens: int, temperature: float = 0.0) -> ModelSampler:
    """Text and messages are wrapped as in the model's training, with its system prompt unless they bring their own."""
    tokenizer = load_tokenizer(spec)
    prompting = Prompting.of(spec.folder, tokenizer)

    def encode(prompt: Any) -> list[int]:
        is_encoded = isinstance(prompt, list) and all(isinstance(token, int) for token in prompt)
        return prompt if is_encoded else prompting.prompt_ids(tokenizer, prompt)

    return ModelSampler(load_model(spec, Device.best()), tokenizer, max_new_tokens, encode, temperature=temperature)


def for_model(spec: ModelSpec, tokenizer: Any, rendering: Rendering, trained: StageRecord) -> Rendering:
    """Also gives the tokenizer the stage's system prompt, as the default for rows that have none."""
    prompting = Prompting.of(spec.folder, tokenizer)
    if trained.get("system_prompt") and prompting.style != "text":  # it may not be the model's own default
        prompting = prompting.with_system_prompt(trained["system_prompt"])
    return prompting.for_rows(tokenizer, rendering.model_copy(update={"context_length": context_length(spec)}))


def score_on_data(spec: ModelSpec, sources: Sequence[Source]) -> dict[str, Any]:
    """The metrics, but for rewards, that the stage which trained the model would give for these validation rows."""
    if (rows := ValidationRows.of(spec, sources)) is None:
        raise InputError(f"{sources[0].path} holds only prompts, which have no loss")
    return rows.scores()


@dataclass(frozen=True)
class ValidationRows:
    """A file, prepared as the validation rows of the stage in a model's history that fits it."""

    spec: ModelSpec
    stage: TrainingStage
    record: StageRecord
    tokenizer: Any
    prepared: Prepared

    @classmethod
    def of(cls, spec: ModelSpec, sources: Sequence[Source]) -> "ValidationRows | None":
        """None for rows that hold only prompts, where the model had no stage on such rows."""
        origin = _origin(spec)
        if (record := _record_for(origin, sources)) is None:
            return None
        stage, tokenizer = _stage_of(record, sources, spec), load_tokenizer(spec)
        rendering = for_model(spec, tokenizer, stage.rendering(origin.get("seed", 42)), record)
        # As validation rows, which no token budget cuts and no seed shuffles.
        split = Split("none", read_trained_prompts(spec.folder))
        return cls(
            spec, stage, record, tokenizer, prepare(stage.data_kind, sources, tokenizer, rendering, sources, split)
        )

    @property
    def counts(self) -> dict[str, Any]:
        counts = self.prepared.report.validation
        assert counts is not None
        return {name: counts[name] for name in ("rows", "trained_on", "dropped", "truncated")}

    def scores(self) -> dict[str, Any]:
        return {"loss": None, "accuracy": None, **self._metrics(), **self.counts, "scored_as": self.stage.kind}

    def _metrics(self) -> dict[str, float]:
        origin, device, stage = _origin(self.spec), Device.best(), self.stage
        if not stage.validation_metrics:
            return {}

        def loaded(which: ModelSpec) -> Any:
            model = (load_model if stage.generates else load_classifier)(which, device)
            share_prefixes(model)
            return model

        assert self.prepared.validation is not None
        parts = ValidatorParts(
            rows=self.prepared.validation,
            tokenizer=self.tokenizer,
            starting_model=lambda: loaded(start_of(self.spec, self.record)),
            scorers=InProcessPool(Scorers),
            seed=origin.get("seed", 42),
            fast=True,
            micro_tokens=micro_tokens(stage.train, device.kind),
        )
        with nullcontext() if origin.get("needs_dtype") else device.autocast():
            return means(stage.validator(parts)(loaded(self.spec)))


def _origin(spec: ModelSpec) -> dict[str, Any]:
    return read_origin(spec.folder) if spec.folder else {}


def _record_for(origin: dict[str, Any], sources: Sequence[Source]) -> StageRecord | None:
    """The newest stage in the model's history that took these or such rows; else a default one."""
    rows = detect_kind(sources)
    if (reader := stage_that_read(origin, sources[0])) and reader["kind"] != "cpt":
        return reader  # rows of one shape suit several kinds
    for past in newest_first(origin):
        if past["kind"] in _STAGES_ON_ROWS.get(rows, (rows,)) or (past["kind"] == "kto" and holds_feedback(sources[0])):
            return past
    return {"kind": kind, "settings": {"kind": kind}} if (kind := _STAGE_FOR_ROWS.get(rows)) else None


def _stage_of(record: StageRecord, sources: Sequence[Source], spec: ModelSpec) -> TrainingStage:
    if is_plugin(str(record["settings"]["kind"])) and not is_trusted(spec.folder, spec.trust_remote_code):
        raise untrusted("a kind of stage in a file")
    settings = {key: value for key, value in record["settings"].items() if key not in _OF_TRAINING_ALONE}
    if record["kind"] == "distill":  # its loss is the divergence from that model
        settings["teacher"] = record["settings"]["teacher"] | {"trust_remote_code": spec.trust_remote_code}
    try:
        stage = parse_stage(settings | {"data": list(sources)})
    except ValidationError as error:
        raise InputError(
            f"the settings in the model's origin.json no longer hold: {error.errors()[0]['msg']}"
        ) from None
    assert isinstance(stage, TrainingStage)
    return stage

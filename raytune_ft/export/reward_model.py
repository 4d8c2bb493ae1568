"""Exports a `reward` stage's model as a merged sequence classifier, and shows that it gives the same scores."""

import shutil
from pathlib import Path
from typing import Any

import torch

from raytune_ft.core.errors import InputError, RunError
from raytune_ft.core.files import atomic_folder, write_atomically
from raytune_ft.data.sources import Source
from raytune_ft.evaluation.reference import trial_prompts
from raytune_ft.export import hub
from raytune_ft.export.card import model_card
from raytune_ft.export.settings import ExportSettings
from raytune_ft.models.classifier import Classifier
from raytune_ft.models.devices import Device
from raytune_ft.models.identity import adapter_base
from raytune_ft.models.loading import load_classifier, with_adapter
from raytune_ft.models.tokenizers import load_tokenizer
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.stage.origin import read_origin, write_origin

_MOST_DRIFT = 0.03  # of the largest score


def export_reward_model(
    settings: ExportSettings, spec: ModelSpec, out: Path, device: Device, data: tuple[Source, ...] | None
) -> dict[str, Any]:
    """Returns the stage's record. The whole model is in memory while it is merged."""
    if settings.gguf or not (origin := read_origin(spec.folder) if spec.folder else {}):
        raise InputError("of sequence classifiers, only a `reward` stage's can be exported, and not as GGUF")
    rows = [{"input_ids": prompt.ids} for prompt in trial_prompts(spec, settings.verify_prompts, data)[0]]
    trained = None if settings.verify == "off" else Classifier(spec, device).logits(rows, 1)
    verdict = "not verified: verification is off"
    problems: list[str] = []
    with atomic_folder(out) as folder:
        for dtype in ("bfloat16", "float32") if settings.dtype == "auto" else (settings.dtype,):
            shutil.rmtree(merged := folder / "merged", ignore_errors=True)
            _merged(spec, settings, device).to(getattr(torch, dtype)).save_pretrained(merged)
            load_tokenizer(spec).save_pretrained(merged)
            write_origin(merged, origin | {"base_nearby": None, "needs_dtype": None if dtype == "bfloat16" else dtype})
            if trained is None:
                break
            shipped = Classifier(ModelSpec(path=str(merged), trust_remote_code=spec.trust_remote_code), device)
            drift = (shipped.logits(rows, 1) - trained).abs().max().item()
            if drift <= _MOST_DRIFT * trained.abs().max().item():
                verdict, problems = "verified", []
                break
            problems = [f"the merged model's scores differ from the trained one's by up to {drift:.3g}"]
            verdict = f"failed: {problems[0]}"
        record = {"verified": verdict == "verified", "verification": verdict, "metrics": {}, "dtype": dtype}
        name = f"{Path(origin['source']['path']).name}-{origin['stage']['name']}"
        card = model_card(name, origin["source"], origin, {"merged/": f"The reward model in {dtype}"}, record)
        write_atomically(folder / "README.md", card.replace("text-generation", "text-classification", 1))
    if problems and settings.verify == "fail":
        raise RunError(f"{problems[0]}. The files are kept in {out}. With `verify: warn` they are accepted as they are")
    if settings.push:
        problems += hub.check_visibility(settings.push)
        record["pushed"] = hub.upload(settings.push, out)
    return record | {"model": out / "merged", "card": out / "README.md", "warnings": problems}


def _merged(spec: ModelSpec, settings: ExportSettings, device: Device) -> Any:
    if (base := adapter_base(spec)) is None:
        return load_classifier(spec.model_copy(update={"quantize": None, "dtype": "float32"}), Device("cpu"))
    if settings.qlora_base == "original":
        base = base.model_copy(update={"quantize": None})
    model = load_classifier(base, device)
    model = model.dequantize() if getattr(model, "is_quantized", False) else model
    model.config.get_text_config().pad_token_id = load_tokenizer(spec).pad_token_id
    return with_adapter(model.cpu().float(), spec).merge_and_unload(safe_merge=True)

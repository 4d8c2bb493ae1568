"""Writes an export's files, verifies them, and only then gives their folder its name."""

import glob
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from raytune_ft.core.errors import InputError, RunError
from raytune_ft.core.files import atomic_folder, read_json, write_atomically, write_json
from raytune_ft.data.sources import Source
from raytune_ft.evaluation.answers import answer_warnings, write_answers
from raytune_ft.evaluation.comparison import compare_answers
from raytune_ft.evaluation.prompting import Prompting, as_sent
from raytune_ft.evaluation.reference import Prompt, trial_prompts
from raytune_ft.export import hub
from raytune_ft.export.card import model_card
from raytune_ft.export.checking import check_export, why_gguf_is_unverified
from raytune_ft.export.gguf import ollama
from raytune_ft.export.gguf.conversion import Conversion
from raytune_ft.export.reward_model import export_reward_model
from raytune_ft.export.scoring import ExportScorer
from raytune_ft.export.settings import ExportSettings
from raytune_ft.export.verification import Verification, prompting_problems, rounding_problems
from raytune_ft.models.devices import Device, DeviceKind
from raytune_ft.models.identity import ADAPTER_CONFIG, adapter_base, config_file, context_length
from raytune_ft.models.loading import is_classifier, is_quantized
from raytune_ft.models.merging import generation_config, merge_to_folder
from raytune_ft.models.rounding import DTYPES, base_of, kept_by_dtype
from raytune_ft.models.tokenizers import load_config, load_tokenizer
from raytune_ft.models.weights import model_file
from raytune_ft.stage.folder import INPUTS
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.stage.origin import ORIGIN_FILE, TRAINED_PROMPTS, read_origin
from raytune_ft.stage.records import RewardComparison


@dataclass
class Export:
    settings: ExportSettings
    model: ModelSpec
    out: Path
    device: DeviceKind = "cpu"
    fast: bool = True
    data: tuple[Source, ...] | None = None  # prompts to verify on, in place of the model's own
    scores: bool = True  # whether the rewards that its origin.json names may be run
    answers: Path | None = None  # where to keep its answers to the validation rows, which must not be pushed
    on_phase: Callable[[str], None] = lambda phase: None
    on_step: Callable[[], None] = lambda: None  # called all along; may raise to stop the work

    def __post_init__(self) -> None:
        self._base = adapter_base(self.model)
        if self._base is None:  # NF4 would only be a way of loading these weights, and nothing was trained on it
            self.model = self.model.model_copy(update={"quantize": None})
        self._origin = read_origin(self.model.folder) if self.model.folder else {}
        self._source = self._origin.get("source") or (self._base or self.model).model_dump()
        stage = self._origin.get("stage", {}).get("name")
        self._name = "-".join(filter(None, [Path(self._source["path"]).name, stage]))
        self._files: dict[str, str] = {}
        self._warnings: list[str] = []

    def run(self) -> dict[str, Any]:
        """Returns the stage's record. Where verification fails, it raises RunError and keeps the files."""
        settings = self.settings
        for left_by_a_killed_process in self.out.parent.glob(f".{glob.escape(self.out.name)}.*.partial"):
            shutil.rmtree(left_by_a_killed_process, ignore_errors=True)
        check_export(settings, self.model, self.out)
        if is_classifier(self.model):
            return export_reward_model(settings, self.model, self.out, Device(self.device), self.data)
        tokenizer = load_tokenizer(self.model)
        self._prompting = Prompting.of(self.model.folder, tokenizer)
        self._prompting.ship(tokenizer)
        tried, prompts_are = trial_prompts(self.model, settings.verify_prompts, self.data)
        prompts = [Prompt(each.ids, each.messages or as_sent(tokenizer, each.ids)) for each in tried]
        generation = generation_config(self.model, tokenizer)
        found = Verification(tokenizer, prompts, generation["eos_token_id"], Device(self.device), self.on_step)
        with atomic_folder(self.out) as folder:
            self._write_merged(folder / "merged", tokenizer, found)
            places = {"model": "merged", "card": "README.md"}
            if self._base:
                self._copy_adapter(folder / "adapter", tokenizer, generation)
                places["adapter"] = "adapter"
            if settings.gguf:
                places["gguf"] = self._write_gguf(folder, tokenizer)
                places["modelfile"] = self._write_modelfile(folder, places["gguf"], found, generation)
            report: dict[str, Any] = self._verdict(folder, places, found) | {"prompts": prompts_are}
            scores = self._score(folder, places)
            report["metrics"] |= {f"eval.rewards.{name}": each.b for name, each in scores.items() if each.b is not None}
            write_json(folder / "verification.json", report)
            write_atomically(
                folder / "README.md", model_card(self._name, self._source, self._origin, self._files, report)
            )
            self.on_step()
        if report["problems"] and settings.verify == "fail":
            raise RunError(
                "the export does not answer like the trained model:\n"
                + "".join(f"- {problem}\n" for problem in report["problems"])
                + f"The files are kept in {self.out}. With `verify: warn` they are accepted as they are."
            )
        record = {key: report[key] for key in ("verified", "verification", "metrics")} | {"dtype": self._dtype}
        if scores:
            record["task_scores"] = {name: each.model_dump() for name, each in scores.items()}
        if settings.push:
            self.on_phase("pushing")
            self._warnings += hub.check_visibility(settings.push)  # it may have changed during the export
            record["pushed"] = hub.upload(settings.push, self.out)
        paths = {key: self.out / place for key, place in places.items()}
        return paths | record | {"warnings": [*report["problems"], *self._warnings]}

    def _write_merged(self, folder: Path, tokenizer: Any, found: Verification) -> None:
        """In the first of the dtypes that shows itself to keep what was learned, or else in the last."""
        settings, verifies = self.settings, self.settings.verify != "off"
        self.on_phase("merging")
        base = base_of(self.model)
        self._kept = kept_by_dtype(self.model, base, self.on_step)
        for tries, dtype in enumerate(self._dtypes(base)):
            merge_to_folder(
                self.model, folder, dtype, tokenizer=tokenizer, qlora_base=settings.qlora_base, on_tensor=self.on_step
            )
            self._dtype = dtype
            if not verifies:
                break
            self.on_phase("verifying the merged model")
            if not tries:
                found.run_trained(self.model, base, fast=self.fast)
            if found.compare_merged(folder, on_original=self._on_original) or self._on_original:
                break
        self._copy_records(folder, base_nearby=None, needs_dtype=None if dtype == "bfloat16" else dtype)
        what = f"The merged model in {dtype}, with tokenizer and chat template"
        what += ", which adds the system prompt of its training by default" if self._prompting.system_prompt else ""
        if self._base and is_quantized(self.model):
            what += f"; the adapter is merged into the {'original' if self._on_original else 'dequantised'} weights"
        self._files["merged/"] = what

    def _dtypes(self, base: ModelSpec | None) -> list[str]:
        """Those to try, the narrowest first."""
        if self.settings.dtype != "auto":
            return [self.settings.dtype]
        stored = str(load_config(self.model).dtype).removeprefix("torch.")
        if base is None and "stage" in self._origin and stored in DTYPES:
            return [stored]  # it was trained here, and what it started from is gone
        # Only verification shows whether a model that was not made in float16 overflows in it.
        unfit = "bfloat16" if stored == "float16" else "float16" if self.settings.verify == "off" else None
        return [*(dtype for dtype in DTYPES[:-1] if dtype != unfit and self._kept[dtype].is_ample), DTYPES[-1]]

    @property
    def _on_original(self) -> bool:
        """A base that is stored in NF4 has no original weights here."""
        if not (self._base and self._base.quantize) or self.settings.qlora_base != "original":
            return False
        return not is_quantized(self._base.model_copy(update={"quantize": None}))

    def _copy_adapter(self, folder: Path, tokenizer: Any, generation: dict[str, Any]) -> None:
        assert self._base
        folder.mkdir()
        weights = model_file(self.model, "adapter_model.safetensors") or model_file(self.model, "adapter_model.bin")
        assert weights, "they have just been merged"
        shutil.copyfile(weights, folder / weights.name)
        config = read_json(config_file(self.model)) | {"base_model_name_or_path": self._base.path}
        write_json(folder / ADAPTER_CONFIG, config)
        tokenizer.save_pretrained(folder)
        write_json(folder / "generation_config.json", generation)
        moves_with_it = self._base.folder and self._origin.get("base_nearby")
        nearby = os.path.relpath(self._base.path, self.out / folder.name) if moves_with_it else None
        self._copy_records(folder, base_nearby=nearby)
        is_copy = Path(self._base.path).parent.parent.name == INPUTS
        on = "the merged model of an earlier stage" if moves_with_it and not is_copy else Path(self._base.path).name
        self._files["adapter/"] = f"The adapter alone, for {on}" + (" in NF4" if is_quantized(self.model) else "")

    def _copy_records(self, folder: Path, **changes: Any) -> None:
        """What `eval` and `generate` need. None of it is pushed."""
        if self._origin and self.model.folder:
            prompting = asdict(self._prompting) | {"in_template": True}
            write_json(folder / ORIGIN_FILE, self._origin | {"prompting": prompting} | changes)
            if (self.model.folder / TRAINED_PROMPTS).exists():
                shutil.copyfile(self.model.folder / TRAINED_PROMPTS, folder / TRAINED_PROMPTS)

    def _write_gguf(self, folder: Path, tokenizer: Any) -> str:
        settings = self.settings
        assert settings.gguf
        self.on_phase("writing GGUF")
        name = re.sub(r"[^\w.-]+", "_", self._name).lstrip(".-") + f"-{settings.gguf.upper()}.gguf"
        conversion = Conversion(settings.gguf, settings.llama_cpp, settings.converter)
        conversion.write(folder / "merged", folder / name, tokenizer, self._name, self.on_step)
        left_out = conversion.left_out(self.model)
        self._warnings += left_out
        self._files[name] = "; ".join([f"For llama.cpp, in {settings.gguf.upper()}", *map(_headline, left_out)])
        return name

    def _write_modelfile(self, folder: Path, gguf: str, found: Verification, generation: dict[str, Any]) -> str:
        longest = max(len(prompt.ids) for prompt in found.prompts)
        context = ollama.context_for(self._origin, longest, context_length(self.model))
        model_type = load_config(self.model).get_text_config().model_type
        text, warnings = ollama.modelfile(gguf, model_type, found.tokenizer, self._prompting, generation, context)
        write_atomically(folder / "Modelfile", text)
        self._warnings += warnings
        self._files["Modelfile"] = "For Ollama: ollama create NAME -f Modelfile"
        return "Modelfile"

    def _score(self, folder: Path, places: dict[str, str]) -> dict[str, RewardComparison]:
        """The GGUF file or else the merged model, against the trained one. A failure here doesn't cost the files."""
        settings, scorer = self.settings, ExportScorer.of(self.model)
        if scorer is None or not self.scores or settings.verify == "off" or why_gguf_is_unverified(settings):
            return {}
        file, what = (places["gguf"], "GGUF file") if settings.gguf else (places["model"], "merged model")
        self.on_phase(f"scoring the {what}")
        try:
            answers = scorer.score(folder / file, settings.llama_cpp, Device(self.device), self.fast, self.on_step)
        except (InputError, RunError) as error:
            self._warnings.append(f"the {what} was not scored on the validation rows: {error}")
            return {}
        if self.answers:
            write_answers(self.answers, answers)
        self._warnings += answer_warnings(scorer.trained, answers, "in the trained model")
        return compare_answers(scorer.trained, answers)

    def _verdict(self, folder: Path, places: dict[str, str], found: Verification) -> dict[str, Any]:
        settings, left_out = self.settings, []
        if settings.verify == "off":
            left_out.append("verification is off")
        else:
            saved = [folder / places[key] for key in ("model", "adapter") if key in places]
            found.problems += prompting_problems(self.model, self._prompting, saved, found.prompts)
            if reason := why_gguf_is_unverified(settings):
                left_out.append("the merged model passed, but the GGUF file was not run")
                self._warnings.append(f"the GGUF file is not verified: {reason}")
            elif settings.gguf:
                self.on_phase("verifying the GGUF file")
                found.compare_gguf(folder / places["gguf"], settings.gguf, settings.llama_cpp)
        known = tuple(map(_headline, found.problems))
        rounded = rounding_problems(self._kept, self._dtype, settings.gguf, found.metrics)
        lost = [problem for problem in rounded if _headline(problem) not in known]
        (self._warnings if settings.verify == "off" else found.problems).extend(lost)
        self._warnings += found.doubts + found.warnings
        failed, unsure = ("; ".join(map(_headline, some)) for some in (found.problems, left_out + found.doubts))
        verdict = f"failed: {failed}" if failed else f"not verified: {unsure}" if unsure else "verified"
        return {
            "verified": verdict == "verified",
            "verification": verdict,
            "metrics": found.metrics,
            "problems": found.problems,
        }


def _headline(problem: str) -> str:
    """The card may be published, so it names each problem without the details, which can quote prompts."""
    return problem.partition(":")[0]

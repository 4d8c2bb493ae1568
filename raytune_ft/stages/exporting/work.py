"""Writes an export's files, verifies them, and only then gives their folder its name."""

import glob
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from raytune_ft.core.errors import RunError
from raytune_ft.core.files import read_json, whole_folder, write_json, write_whole
from raytune_ft.data.sources import Source
from raytune_ft.evaluation.verification import Prompt, Verification
from raytune_ft.models.devices import Device, DeviceKind
from raytune_ft.models.gguf import ollama
from raytune_ft.models.gguf.conversion import Conversion
from raytune_ft.models.identity import ADAPTER_CONFIG, adapter_base, config_file
from raytune_ft.models.loading import is_quantized
from raytune_ft.models.merging import merge_to_folder
from raytune_ft.models.origin import ORIGIN_FILE, read_origin
from raytune_ft.models.settings import ModelSpec
from raytune_ft.models.tokenizers import load_config, load_tokenizer
from raytune_ft.models.turns import answer_end_ids
from raytune_ft.models.weights import model_file
from raytune_ft.stages.export import ExportStage
from raytune_ft.stages.exporting import hub
from raytune_ft.stages.exporting.card import model_card
from raytune_ft.stages.exporting.checking import check_export, why_gguf_is_unverified
from raytune_ft.stages.exporting.prompting import ship_training_template, trial_prompts
from raytune_ft.stages.folder import INPUTS


@dataclass
class Export:
    settings: ExportStage
    model: ModelSpec
    out: Path
    device: DeviceKind = "cpu"
    fast: bool = True
    data: tuple[Source, ...] | None = None  # prompts to verify on, in place of the model's own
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
        tokenizer = load_tokenizer(self.model)
        prompts, prompts_are = trial_prompts(self.model, tokenizer, settings.verify_prompts, self.data)
        chats = ship_training_template(tokenizer, self._origin.get("stage", {}).get("settings", {}), prompts)
        with whole_folder(self.out) as folder:
            generation = self._write_merged(folder / "merged", tokenizer)
            places = {"model": "merged", "card": "README.md"}
            if self._base:
                self._copy_adapter(folder / "adapter", tokenizer)
                places["adapter"] = "adapter"
            if settings.gguf:
                places |= {"gguf": self._write_gguf(folder, tokenizer, generation, chats), "modelfile": "Modelfile"}
            report = self._verify(folder, places.get("gguf"), tokenizer, prompts, generation) | {"prompts": prompts_are}
            write_json(folder / "verification.json", report)
            write_whole(folder / "README.md", model_card(self._name, self._source, self._origin, self._files, report))
            self.on_step()
        if report["problems"] and settings.verify == "fail":
            raise RunError(
                "the export does not answer like the trained model:\n"
                + "".join(f"- {problem}\n" for problem in report["problems"])
                + f"The files are kept in {self.out}. With `verify: warn` they are accepted as they are."
            )
        record = {key: report[key] for key in ("verified", "verification", "metrics")}
        if settings.push:
            self.on_phase("pushing")
            record["pushed"] = hub.upload(settings.push, self.out)
        paths = {key: self.out / place for key, place in places.items()}
        return paths | record | {"warnings": [*report["problems"], *self._warnings]}

    def _write_merged(self, folder: Path, tokenizer: Any) -> dict[str, Any]:
        """Returns its generation config, in which every token that ends an answer is named."""
        self.on_phase("merging")
        dtype = self.settings.dtype
        if dtype == "auto":
            dtype = "float16" if load_config(self.model).dtype == torch.float16 else "bfloat16"
        base = self.settings.qlora_base
        merge_to_folder(self.model, folder, dtype, tokenizer=tokenizer, qlora_base=base, on_tensor=self.on_step)
        generation = read_json(folder / "generation_config.json")
        generation.pop("_from_model_config", None)  # or Transformers would make it afresh from config.json
        generation["eos_token_id"] = answer_end_ids(tokenizer, generation)
        write_json(folder / "generation_config.json", generation)
        self._copy_origin(folder, base_nearby=None)
        what = f"The whole model in {dtype}, with tokenizer and chat template"
        if self._base and is_quantized(self.model):
            what += f"; the adapter is merged into the {'original' if self._on_original else 'dequantised'} weights"
        self._files["merged/"] = what
        return generation

    @property
    def _on_original(self) -> bool:
        """A base that is stored in NF4 has no original weights here."""
        if not (self._base and self.model.quantize) or self.settings.qlora_base != "original":
            return False
        return not is_quantized(self._base.model_copy(update={"quantize": None}))

    def _copy_adapter(self, folder: Path, tokenizer: Any) -> None:
        assert self._base
        folder.mkdir()
        weights = model_file(self.model, "adapter_model.safetensors") or model_file(self.model, "adapter_model.bin")
        assert weights, "they have just been merged"
        shutil.copyfile(weights, folder / weights.name)
        config = read_json(config_file(self.model)) | {"base_model_name_or_path": self._base.path}
        write_json(folder / ADAPTER_CONFIG, config)
        tokenizer.save_pretrained(folder)
        moves_with_it = self._base.folder and self._origin.get("base_nearby")
        self._copy_origin(folder, os.path.relpath(self._base.path, self.out / folder.name) if moves_with_it else None)
        is_copy = Path(self._base.path).parent.parent.name == INPUTS
        on = "the merged model of an earlier stage" if moves_with_it and not is_copy else Path(self._base.path).name
        self._files["adapter/"] = f"The adapter alone, for {on}" + (" in NF4" if is_quantized(self.model) else "")

    def _copy_origin(self, folder: Path, base_nearby: str | None) -> None:
        if self._origin:
            write_json(folder / ORIGIN_FILE, self._origin | {"base_nearby": base_nearby})

    def _write_gguf(self, folder: Path, tokenizer: Any, generation: dict[str, Any], chats: bool) -> str:
        settings, stop_ids = self.settings, generation["eos_token_id"]
        assert settings.gguf
        self.on_phase("writing GGUF")
        name = re.sub(r"[^\w.-]+", "_", self._name).lstrip(".-") + f"-{settings.gguf.upper()}.gguf"
        conversion = Conversion(settings.gguf, settings.llama_cpp, settings.converter)
        conversion.write(folder / "merged", folder / name, tokenizer, stop_ids, self._name, self.on_step)
        template = ollama.go_template(tokenizer) if chats else ollama.NO_TEMPLATE
        if template is None:
            self._warnings.append(
                "the chat template can't be put in Ollama's language; add a TEMPLATE to the Modelfile"
            )
        write_whole(folder / "Modelfile", ollama.modelfile(name, template, tokenizer, generation))
        self._files[name] = f"For llama.cpp, in {settings.gguf.upper()}"
        self._files["Modelfile"] = "For Ollama: ollama create NAME -f Modelfile"
        return name

    def _verify(
        self, folder: Path, gguf: str | None, tokenizer: Any, prompts: list[Prompt], generation: dict[str, Any]
    ) -> dict[str, Any]:
        settings = self.settings
        found = Verification(tokenizer, prompts, generation["eos_token_id"], Device(self.device), self.on_step)
        left_out = "verification is off" if settings.verify == "off" else None
        if not left_out:
            self.on_phase("verifying the merged model")
            found.compare_merged(self.model, folder / "merged", on_original=self._on_original, fast=self.fast)
            if reason := why_gguf_is_unverified(settings):
                left_out = "the merged model passed, but the GGUF file was not run"
                self._warnings.append(f"the GGUF file is not verified: {reason}")
            elif gguf and settings.gguf:
                self.on_phase("verifying the GGUF file")
                found.compare_gguf(folder / gguf, settings.gguf, settings.llama_cpp)
        self._warnings += found.warnings
        # The card may be published, so it names each problem without the details, which can quote prompts.
        headlines = "; ".join(problem.partition(":")[0] for problem in found.problems)
        verdict = f"failed: {headlines}" if found.problems else f"not verified: {left_out}" if left_out else "verified"
        return {
            "verified": verdict == "verified",
            "verification": verdict,
            "metrics": found.metrics,
            "problems": found.problems,
        }

"""A stage's estimate of memory, set against its device, and the settings with which it would fit."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, pairwise
from typing import Any

import numpy as np
import torch

from raytune_ft.core.stage_paths import stage_in
from raytune_ft.models.devices import Device
from raytune_ft.models.identity import adapter_base
from raytune_ft.models.loading import empty_model, is_quantized, stored_quantization
from raytune_ft.models.memory import Training, capacity_gb, estimate_gb, weights_bytes
from raytune_ft.stage.base import StageContext
from raytune_ft.stage.model_settings import Lora
from raytune_ft.training.arguments import uses_activation_checkpointing
from raytune_ft.training.schedule import Schedule
from raytune_ft.training.stage import TrainingStage

_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
_DEVICE_NAMES = {"cpu": "this machine", "mps": "this machine", "cuda": "this GPU"}
_PLAIN_PATH = ("fsdp", "deepspeed", "use_vllm", "use_liger_kernel", "torch_compile", "neftune_noise_alpha")
_BATCHES_COUNTED = 4  # of the longest

Changes = dict[str, Any]  # to a `Training`


@dataclass(frozen=True)
class MemoryEstimate:
    stage: TrainingStage
    schedule: Schedule
    rows: Any  # the prepared training rows
    model: Any  # on the meta device
    context: StageContext

    @cached_property
    def report(self) -> dict[str, Any]:
        task, device = self.context.task, self.context.device
        parts = self._parts(self._training)
        needed, capacity, holder = sum(parts.values()), capacity_gb(device, task.workers), _DEVICE_NAMES[device]
        if device != "cpu" and task.gpu_memory_gb and (capacity is None or task.gpu_memory_gb < capacity):
            capacity, holder = task.gpu_memory_gb, "resources.gpu_memory_gb"
        each = " for each worker" if task.workers > 1 else ""
        against = f", of {capacity:.1f} GB in {holder}" if capacity else ""
        listed = ", ".join(f"{name} {size:.1f}" for name, size in parts.items())
        return {
            "needed_gb": needed,
            "capacity_gb": capacity,
            "parts_gb": parts,
            "summary": f"about {needed:.1f} GB{each}{against} ({listed})",
        }

    @property
    def warnings(self) -> list[str]:
        report, sharded = self.report, self.stage.train.get("fsdp") or self.stage.train.get("deepspeed")
        if sharded or report["capacity_gb"] is None or report["needed_gb"] <= report["capacity_gb"]:
            return []
        return [f"it is unlikely to fit in memory: {report['summary']}. {self._way_to_fit(report['capacity_gb'])}."]

    def _way_to_fit(self, capacity: float) -> str:
        """The mildest set of changes that would do. Those that leave the result as it is come first."""
        remedies, least = self._remedies(), float("inf")
        order = list(remedies)
        choices = (some for size in range(1, len(order) + 1) for some in combinations(order, size))
        for chosen in sorted(choices, key=lambda some: sum(2 ** order.index(name) for name in some)):
            changed = replace(self._training, **{key: new for name in chosen for key, new in remedies[name].items()})
            if changed.quantized and not changed.lora:
                continue
            if (needed := sum(self._parts(changed).values())) <= capacity:
                return f"With {' and '.join(f'`{name}`' for name in chosen)} it would take about {needed:.1f} GB"
            least = min(least, needed)
        at_least = f" (the least is {least:.1f} GB)" if least < self.report["needed_gb"] else ""
        return f"No setting would make it fit{at_least}: use shorter rows, a smaller model, or FSDP on several GPUs"

    def _remedies(self) -> dict[str, Changes]:
        now, schedule, source = self._training, self.schedule, self.context.task.source
        has_bf16 = now.device == "cuda" and not (
            torch.cuda.is_available() and Device("cuda").compute_dtype != torch.bfloat16
        )
        one_row = f"train.micro_tokens: {schedule.longest}"
        if self.stage.train.fixed_micro_rows:
            accumulation = schedule.accumulation * schedule.micro_rows
            one_row = f"train: {{per_device_train_batch_size: 1, gradient_accumulation_steps: {accumulation}}}"
        remedies: dict[str, tuple[Any, Changes]] = {
            one_row: (schedule.micro_rows > 1, {"micro_tokens": schedule.longest}),
            "train.activation_checkpointing: true": (not now.checkpointing, {"checkpointing": True}),
            "train.optim: adamw_8bit": (not now.lora and now.device != "mps", {"optimizer_bits": 8}),
            "model.dtype: bfloat16": (has_bf16 and source.dtype != "bfloat16", {"weight_bytes": 2}),
            "lora: {r: 16}": (not now.lora, {"lora": Lora(), "weight_bytes": self._weight_bytes(Lora())}),
            "model.quantize: nf4": (not (now.quantized or stored_quantization(source)), {"quantized": True}),
        }
        return {name: changes for name, (applies, changes) in remedies.items() if applies}

    def _parts(self, training: Training) -> dict[str, float]:
        teacher = {"teacher": self._teacher_bytes / 1e9} if self.stage.kind == "distill" else {}
        return estimate_gb(self.model, training) | teacher

    @cached_property
    def _teacher_bytes(self) -> float:
        """A stage that isn't done is taken to be an adapter on the job's model, where the student is one."""
        source, given = self.context.task.source, dict(self.stage)["teacher"]
        teacher = source if stage_in(given.path) else adapter_base(given) or given
        if self.stage.lora and (teacher.path, teacher.quantize) == (source.path, source.quantize):
            return 0
        return weights_bytes(empty_model(teacher), is_quantized(teacher), _BYTES.get(teacher.dtype, self._usual_bytes))

    @property
    def _usual_bytes(self) -> int:
        return 2 if self.context.device == "cuda" else 4

    def _weight_bytes(self, lora: Lora | None) -> int:
        return _BYTES.get(self.context.task.source.dtype, self._usual_bytes if lora else 4)

    @cached_property
    def _training(self) -> Training:
        stage, schedule, task = self.stage, self.schedule, self.context.task
        is_fast = task.fast and not any(map(stage.train.get, _PLAIN_PATH))
        is_recurrent = any(isinstance(module, torch.nn.Conv1d) for module in self.model.modules())  # on padded rows
        shares = is_fast and not is_recurrent and task.source.attention in (None, "sdpa", "eager")
        sampled = schedule.round.rows * schedule.round.answers // task.workers
        return Training(
            device=self.context.device,
            weight_bytes=(weight_bytes := self._weight_bytes(stage.lora)),
            compute_bytes=min(self._usual_bytes, weight_bytes),
            quantized=bool(stage.lora) and is_quantized(task.source),
            lora=stage.lora,
            freeze_embeddings=stage.freeze_embeddings,
            optimizer_bits=8 if "8bit" in stage.train.get("optim", "") else 32,
            has_reference=stage.has_reference,
            checkpointing=uses_activation_checkpointing(stage, Device(self.context.device)),
            micro_tokens=self._tokens(schedule.micro_rows, shares),
            sampled_tokens=sampled and self._tokens(sampled, shares),
            fused=is_fast,
        )

    def _tokens(self, count: int, shares: bool) -> int:
        """The most that `count` rows run together. The fast path runs no padding, and a shared start once."""
        stage, schedule = self.stage, self.schedule
        has_own_prompts = getattr(stage, "own_states", None) or getattr(stage, "whole_episodes", None)
        if not shares or has_own_prompts or stage.data_kind == "mcq":
            return count * schedule.longest
        size = -(-count // max(1, schedule.round.answers))
        batches = schedule.rows[: len(schedule.rows) // size * size].reshape(-1, size)
        longest = batches[np.argsort(schedule.tokens[batches].sum(1))[-_BATCHES_COUNTED:]]
        known = max(_distinct([ids for at in batch for ids in _sequences(self.rows[int(at)])]) for batch in longest)
        return known + count * stage.rendering(seed=0).answer_tokens


def _sequences(row: dict[str, Any]) -> list[list[int]]:
    answers = [row[name] for name in ("chosen_ids", "rejected_ids", "completion_ids") if name in row]
    return [(row.get("input_ids") or row["prompt_ids"]) + answer for answer in answers or [[]]]


def _distinct(sequences: Sequence[list[int]]) -> int:
    shared = sum(len(os.path.commonprefix(pair)) for pair in pairwise(sorted(sequences)))  # noqa: RUF071 (not paths)
    return sum(map(len, sequences)) - shared

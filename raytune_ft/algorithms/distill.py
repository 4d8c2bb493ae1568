"""On-policy distillation: the student samples answers, and moves towards a teacher's distribution at each token."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from raytune_ft.algorithms.base import Algorithm
from raytune_ft.core.stage_paths import stage_in
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.models import identity
from raytune_ft.stage.base import StageContext
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.training.stage import TrainerParts, Validator, ValidatorParts

if TYPE_CHECKING:
    from raytune_ft.training.schedule import Round, Schedule


class DistillStage(Algorithm):
    teacher: ModelSpec

    data_kind = "prompts"
    config_name = "DistillationConfig"
    default_epochs = 1

    @property
    def answer_tokens(self) -> int:
        return self.train.get("max_completion_length", 512)

    def rendering(self, seed: int) -> Rendering:
        return super().rendering(seed).model_copy(update={"answer_tokens": self.answer_tokens})

    def identity(self, workers: int) -> dict[str, Any]:
        return super().identity(workers) | {"teacher": identity.fingerprint(identity.pin(self.teacher))}

    def check(self, context: StageContext) -> dict[str, Any]:
        from raytune_ft.models.teachers import require_same_vocabulary

        if not stage_in(self.teacher.path):  # a stage's model has the job's vocabulary
            require_same_vocabulary(self.teacher, context.task.source)
        report = super().check(context)
        if self.teacher.path == context.task.start.path or stage_in(self.teacher.path) == self.parent:
            report["warnings"].append(
                "the teacher is the model that the student starts as, so there is little or nothing to learn; "
                "`from: model` starts the student from the job's model"
            )
        return report

    def each_round(self, workers: int) -> Round:
        from raytune_ft.training.schedule import Round

        return Round(self.train.rows_per_step(workers), answers=1)

    def trl_settings(self, values: dict[str, Any], schedule: Schedule) -> dict[str, Any]:
        return values | {"shuffle_dataset": False}

    def trainer(self, parts: TrainerParts) -> Any:
        from trl import DistillationTrainer

        from raytune_ft.models.devices import Device
        from raytune_ft.models.teachers import teacher_of

        class PreparedDistillationTrainer(DistillationTrainer):
            def _tokenize_prompts(self, prompts: list[list[int]]) -> tuple[list[list[int]], None, dict[str, Any]]:
                """They were rendered and cut once, exactly as `check` shows them."""
                return prompts, None, {}

        context, will_shard = parts.context, self.train.get("fsdp") or self.train.get("deepspeed")
        teacher = teacher_of(
            parts.model, self.teacher, Device(context.device), None if will_shard else context.task.source
        )
        rows = parts.scheduled_rows().rename_column("prompt_ids", "prompt")
        return PreparedDistillationTrainer(
            parts.model, teacher, parts.arguments, rows, processing_class=parts.tokenizer
        )

    @property
    def validation_metrics(self) -> tuple[str, ...]:
        return ("loss", "agreement")

    def metric_fingerprint(self, metric: str, seed: int) -> Any:
        return [super().metric_fingerprint(metric, seed), identity.fingerprint(identity.pin(self.teacher))]

    def validator(self, parts: ValidatorParts) -> Validator:
        """Along the teacher's greedy answers, so that every checkpoint and trial is measured on the same tokens."""
        from raytune_ft.evaluation.divergence import divergences
        from raytune_ft.models.teachers import teacher_of
        from raytune_ft.rollouts.samplers import ModelSampler

        prompts = list(parts.rows["prompt_ids"])
        answers: list[list[int]] = []

        def terms(model: Any) -> Any:
            teacher = teacher_of(model, self.teacher)
            if not answers:
                sampler = ModelSampler(teacher, parts.tokenizer, self.answer_tokens, fast=parts.fast)
                answers.extend(each.ids for each in sampler.complete(prompts))
            return divergences(model, teacher, prompts, answers, parts.micro_tokens, parts.on_batch)

        return terms

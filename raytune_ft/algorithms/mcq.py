"""Multiple-choice questions: a loss on the answer's digit, optionally with distillation from a teacher."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, model_validator

from raytune_ft.algorithms.base import Algorithm
from raytune_ft.core.errors import InputError
from raytune_ft.core.settings import error_at
from raytune_ft.core.stage_paths import stage_in
from raytune_ft.evaluation.metrics import RowMetrics, of_rows
from raytune_ft.models import identity
from raytune_ft.stage.base import StageContext
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.stage.records import StageResult
from raytune_ft.training.stage import TrainerParts, Validator, ValidatorParts

if TYPE_CHECKING:
    from datasets import Dataset

    from raytune_ft.data.mcq import McqEncoder
    from raytune_ft.training.schedule import Schedule

Row = dict[str, Any]


class McqStage(Algorithm):
    kd_alpha: float = Field(0.0, ge=0, le=1)
    teacher: ModelSpec | None = None
    shuffle_options: bool = False  # off, since no test finds every option that cites another

    data_kind = "mcq"

    @model_validator(mode="after")
    def _teacher_has_a_share(self) -> Self:
        if self.teacher and "kd_alpha" not in self.model_fields_set:
            raise error_at("teacher", "needs `kd_alpha`, the teacher's share of the loss, such as 0.5")
        return self

    def identity(self, workers: int) -> dict[str, Any]:
        teacher = self.teacher and identity.fingerprint(identity.pin(self.teacher))
        return super().identity(workers) | {"teacher": teacher}

    def check(self, context: StageContext) -> dict[str, Any]:
        from raytune_ft.models.tokenizers import load_tokenizer
        from raytune_ft.training.data import prepared_rows

        report = super().check(context)
        rows = prepared_rows(self, load_tokenizer(context.task.source), context).train
        untaught = rows.data["teacher_probs"].null_count
        warnings = report["warnings"]
        if not self.kd_alpha:
            if self.teacher or untaught < len(rows):
                warnings.append(f"kd_alpha is 0, so the {'teacher is' if self.teacher else 'teacher_probs are'} unused")
        elif self.teacher:
            try:
                self._encoder(load_tokenizer(context.task.source if stage_in(self.teacher.path) else self.teacher))(
                    rows[0]
                )
            except InputError as error:
                raise InputError(f"teacher: {error}") from error
            if untaught < len(rows):
                warnings.append(f"the teacher takes the place of the teacher_probs in {len(rows) - untaught:,} rows")
        elif untaught == len(rows):
            raise InputError("kd_alpha is set, but no row has teacher_probs and the stage names no `teacher`")
        elif untaught:
            warnings.append(
                f"{untaught:,} of {len(rows):,} rows have no teacher_probs, and learn from the answer alone"
            )
        return report

    def run(self, context: StageContext) -> StageResult:
        from raytune_ft.models.tokenizers import load_tokenizer
        from raytune_ft.training.data import prepared_rows

        if self.teacher:  # now, so that teacher and student are never in memory together
            self._with_teacher(prepared_rows(self, load_tokenizer(context.task.source), context).train, context)
        return super().run(context)

    def trainer(self, parts: TrainerParts) -> Any:
        from raytune_ft.evaluation.choices import answer_logits, choice_terms, question_batch
        from raytune_ft.training.loss_trainer import Batch, LossTrainer, Terms

        def terms(model: Any, batch: Batch) -> Terms:
            return choice_terms(answer_logits(model, batch), batch, self.kd_alpha)

        row_at = self._with_teacher(parts.prepared.train, parts.context)
        encode = self._encoder(parts.tokenizer, parts.context.task.seed)
        questions = _ScheduledQuestions(row_at, parts.schedule, encode, self.shuffle_options)
        return LossTrainer(
            terms, parts.model, parts.arguments, question_batch, questions, processing_class=parts.tokenizer
        )

    def validator(self, parts: ValidatorParts) -> Validator:
        """The answer's cross-entropy without the teacher, so that stages with any `kd_alpha` can be compared."""
        from raytune_ft.evaluation.choices import choice_terms, for_each_question

        encode = self._encoder(parts.tokenizer)
        questions = [encode(row) for row in parts.rows]

        def metrics(logits: Any, batch: Any) -> list[RowMetrics]:
            return of_rows(choice_terms(logits, batch, kd_alpha=0))

        return lambda model: for_each_question(model, questions, metrics, parts.micro_tokens, parts.on_batch)

    @property
    def validation_metrics(self) -> tuple[str, ...]:
        return ("loss", "accuracy")

    def _encoder(self, tokenizer: Any, seed: int = 0) -> McqEncoder:
        from raytune_ft.data.mcq import McqEncoder

        return McqEncoder(tokenizer, self.rendering(seed))

    def _with_teacher(self, rows: Dataset, context: StageContext) -> Callable[[int], Row]:
        from raytune_ft.training.schedule import micro_tokens
        from raytune_ft.training.teacher import asked_in, teacher_probabilities

        if not (self.teacher and self.kd_alpha):
            return rows.__getitem__
        budget = micro_tokens(self.train, context.device)
        probs = teacher_probabilities(self.teacher, rows, self.rendering(context.task.seed), budget, context)
        return lambda index: (row := rows[index]) | {"teacher_probs": probs[asked_in(row)]}


@dataclass(frozen=True)
class _ScheduledQuestions:
    """Encoded as they are needed, since each epoch may show a row's options in another order."""

    row_at: Callable[[int], Row]
    schedule: Schedule
    encode: McqEncoder
    shuffles: bool

    def __len__(self) -> int:
        return len(self.schedule.rows)

    def __getitem__(self, place: int) -> Row:
        epoch = int(self.schedule.epochs[place]) if self.shuffles else None
        return self.encode(self.row_at(int(self.schedule.rows[place])), epoch)

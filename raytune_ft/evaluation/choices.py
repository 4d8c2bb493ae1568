"""Which option of a multiple-choice question a model picks, and the loss on the answer's digit."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from raytune_ft.evaluation.likelihood import batches_by_length, padded
from raytune_ft.speed.checks import undisturbed
from raytune_ft.speed.head import logits_at

Question = Mapping[str, Any]  # as McqEncoder gives it: input_ids, option_ids, answer, teacher_probs
Batch = Mapping[str, Tensor]


def question_batch(questions: Sequence[Question]) -> dict[str, Tensor]:
    """A row without a teacher has probabilities of 0, as have the options that a row lacks."""
    input_ids, attention_mask = padded([question["input_ids"] for question in questions])
    option_ids, option_mask = padded([question["option_ids"] for question in questions])
    teacher_probs = torch.zeros(option_ids.shape)
    for row, question in enumerate(questions):
        if (probs := question["teacher_probs"]) is not None:
            teacher_probs[row, : len(probs)] = torch.tensor(probs)
    return {
        "input_ids": input_ids,
        "attention_mask": attention_mask,
        "option_ids": option_ids,
        "option_mask": option_mask.bool(),
        "answer": torch.tensor([question["answer"] for question in questions]),
        "teacher_probs": teacher_probs,
    }


def answer_logits(model: Any, batch: Batch) -> Tensor:
    """[rows, vocab], at the end of each prompt."""
    return logits_at(model, batch["input_ids"], batch["attention_mask"], batch["attention_mask"].sum(1) - 1)


def option_logprobs(logits: Tensor, batch: Batch) -> Tensor:
    """[rows, options]: the distribution over each row's own digits."""
    return logits.gather(1, batch["option_ids"]).masked_fill(~batch["option_mask"], -math.inf).log_softmax(1)


def choice_terms(logits: Tensor, batch: Batch, kd_alpha: float) -> dict[str, Tensor]:
    """(1 - α) CE + α KL(teacher ‖ student) for each row that has a teacher, and CE for each that has none."""
    digit = batch["option_ids"].gather(1, batch["answer"][:, None]).squeeze(1)
    ce = cross_entropy(logits, digit, reduction="none")
    student = option_logprobs(logits, batch)
    accuracy = (student.argmax(1) == batch["answer"]).float()
    if not kd_alpha:
        return {"loss": ce, "accuracy": accuracy}
    teacher = batch["teacher_probs"]
    taught = teacher.sum(1) > 0
    kl = (torch.xlogy(teacher, teacher) - teacher * student.masked_fill(~batch["option_mask"], 0)).sum(1)
    return {
        "loss": torch.where(taught, (1 - kd_alpha) * ce + kd_alpha * kl, ce),
        "ce_loss": ce,
        "kd_loss": kl.masked_fill(~taught, math.nan),
        "accuracy": accuracy,
    }


def for_each_question(
    model: Any,
    questions: Sequence[Question],
    measure: Callable[[Tensor, Batch], Sequence[Any]],
    micro_tokens: int,
    on_batch: Callable[[], None],
) -> list[Any]:
    """What `measure(logits, batch)` gives for each row, without gradients."""
    found: dict[int, Any] = {}
    with undisturbed(model):
        for some in batches_by_length([len(question["input_ids"]) for question in questions], micro_tokens):
            on_batch()
            batch = {name: x.to(model.device) for name, x in question_batch([questions[at] for at in some]).items()}
            found |= zip(some, measure(answer_logits(model, batch), batch), strict=True)
    return [found[index] for index in range(len(questions))]

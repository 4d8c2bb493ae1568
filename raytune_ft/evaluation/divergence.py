"""How far a student's next-token distributions lie from a teacher's, in memory that doesn't grow with the rows."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from raytune_ft.evaluation.likelihood import batches_by_length, padded
from raytune_ft.evaluation.metrics import RowMetrics
from raytune_ft.speed.checks import undisturbed

_LOGITS_AT_ONCE = 1 << 24


def divergences(
    student: Any,
    teacher: Any,
    prompts: Sequence[list[int]],
    answers: Sequence[list[int]],
    micro_tokens: int,
    on_batch: Callable[[], None] = lambda: None,
) -> list[RowMetrics]:
    """Over each answer's tokens: KL(student ‖ teacher) as `loss`, and whether both have the same likeliest token."""
    rows = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    at_once = max(1, _LOGITS_AT_ONCE // student.config.get_text_config().vocab_size)
    found: dict[int, RowMetrics] = {}
    with undisturbed(student), undisturbed(teacher):
        for batch in batches_by_length(list(map(len, rows)), micro_tokens):
            on_batch()
            ids, mask = padded([rows[index] for index in batch], student.device)
            predicts = torch.zeros_like(mask, dtype=torch.bool)
            for place, index in enumerate(batch):
                predicts[place, len(prompts[index]) - 1 : len(rows[index]) - 1] = True
            states = (_head_inputs(model, ids, mask)[predicts].split(at_once) for model in (student, teacher))
            chunks = [
                _terms(_logprobs(student, ours), _logprobs(teacher, theirs))
                for ours, theirs in zip(*states, strict=True)
            ]
            for index, own in zip(batch, torch.cat(chunks).split(predicts.sum(1).tolist()), strict=True):
                divergence, agreed = own.sum(0).tolist()
                found[index] = {"loss": (divergence, len(own)), "agreement": (agreed, len(own))}
    return [found[index] for index in range(len(rows))]


def _terms(student: Tensor, teacher: Tensor) -> Tensor:
    return torch.stack([(student.exp() * (student - teacher)).sum(1), student.argmax(1) == teacher.argmax(1)], dim=1)


def _head_inputs(model: Any, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
    seen = []

    def stop_at_head(head: Any, args: tuple[Tensor, ...]) -> Tensor:
        seen.append(args[0])
        return args[0][:, :0]

    with model.get_output_embeddings().register_forward_pre_hook(stop_at_head):
        model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False)
    return seen[0]


def _logprobs(model: Any, states: Tensor) -> Tensor:
    """Through a pass on one token, so that the model scales, caps or gathers its head as it always does."""
    token = torch.zeros(1, 1, dtype=torch.long, device=states.device)
    with model.get_output_embeddings().register_forward_pre_hook(lambda *_: states[None]):
        return model(input_ids=token, use_cache=False).logits[0].float().log_softmax(1)

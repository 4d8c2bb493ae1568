"""Patches of GRPOTrainer's private methods, and the private names that code outside speed/ needs.

tests/test_imports.py fails where a library has dropped one. TRL is slow to import, so only its users here do that.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

_ROW = "raytune_ft_row"


def fp32_modules(model: Any, *, strict: bool) -> list[str]:
    """Those that Transformers keeps in fp32: in float16 or, if `strict`, in bfloat16 too."""
    return list((model._keep_in_fp32_modules_strict if strict else model._keep_in_fp32_modules) or ())


def _is_sum_over_rows(trainer: Any) -> bool:
    """Whether each row's part in the loss is TRL's policy and KL terms alone, whichever rows are beside it."""
    from trl import GRPOTrainer

    return (
        type(trainer)._compute_loss is GRPOTrainer._compute_loss
        and trainer.loss_type != "bnpo"
        and trainer.top_entropy_quantile >= 1
        and not trainer._entropy_bonus_enabled
        and not trainer.aux_loss_enabled
    )


def keep_groups_together(trainer: Any) -> None:
    """TRL shuffles rows before it cuts micro-batches. This sorts them back, within each optimizer step."""
    generated, accumulated = trainer.args.steps_per_generation, trainer.args.gradient_accumulation_steps
    together = min(generated, accumulated)
    if together == 1 or max(generated, accumulated) % together or not _is_sum_over_rows(trainer):
        return
    generate, prepare = trainer._generate_and_score_completions, trainer._prepare_inputs
    fresh: list[dict[str, Tensor]] = []

    def generate_numbered(inputs: Any) -> dict[str, Any]:
        batch = generate(inputs)
        if not trainer.model.training or "pixel_values" in batch or not all(map(torch.is_tensor, batch.values())):
            return batch
        fresh[:] = [batch]
        return batch | {_ROW: torch.arange(len(batch["advantages"]))}

    def prepare_regrouped(inputs: Any) -> dict[str, Any]:
        prepared = prepare(inputs)
        if not fresh:
            return prepared
        batch = fresh.pop()
        rows = torch.stack([part[_ROW] for part in trainer._buffered_inputs])
        rows = rows.view(generated // together, -1).sort().values.view_as(rows)
        trainer._buffered_inputs = [{key: x[part] if x.ndim else x for key, x in batch.items()} for part in rows]
        return trainer._buffered_inputs[trainer._step % generated]

    trainer._generate_and_score_completions, trainer._prepare_inputs = generate_numbered, prepare_regrouped


def skip_idle_rows(trainer: Any, forward: Any) -> None:
    """Without a KL term, a row whose advantage is 0 has no gradient. It is still scored, for the logged metrics."""
    if not _is_sum_over_rows(trainer):
        return
    compute_loss = trainer._compute_loss

    def compute_loss_of_live_rows(model: Any, inputs: dict[str, Any]) -> Tensor:
        idle = (inputs["advantages"] == 0).reshape(len(inputs["advantages"]), -1).all(1)
        forward.idle_rows = idle if trainer.beta == 0 and idle.any() else None
        try:
            return compute_loss(model, inputs)
        finally:
            forward.idle_rows = None

    trainer._compute_loss = compute_loss_of_live_rows


def overlap_scoring(trainer: Any) -> None:
    """Scores the answers during the reference pass. TRL samples, computes log-probabilities, and only then scores.

    Only for `async` rewards and those with `thread_safe = True`: any other may use signals, or the model itself.
    """
    from trl.trainer.utils import is_async_callable

    safe = all(is_async_callable(reward) or getattr(reward, "thread_safe", False) for reward in trainer.reward_funcs)
    if not safe or trainer.tools or trainer.environment_factories is not None:
        return
    if trainer.accelerator.device.type == "mps":  # it can't take work from two threads
        return
    step, sample, score = trainer._generate_and_score_completions, trainer._generate, trainer._calculate_rewards
    logprobs, device = trainer._get_per_token_logps_and_entropies, trainer.accelerator.device
    this_step: dict[str, Any] = {}

    def step_noting_rows(rows: Any) -> Any:
        this_step["rows"] = rows
        try:
            return step(rows)
        finally:
            this_step.clear()

    def sample_noting_answers(prompts: Any) -> Any:
        _, completion_ids, _, completions, _, _, extra_columns, *_ = sampled = sample(prompts)
        if this_step and not extra_columns:
            this_step["arguments"] = (this_step["rows"], prompts, completions, completion_ids)
        return sampled

    def logprobs_while_scoring(*args: Any, **kwargs: Any) -> Any:
        # Not sooner: scoring ends in a collective, and from here to `collect` this thread makes none.
        if "arguments" in this_step and "scoring" not in this_step:
            thread = ThreadPoolExecutor(1, "raytune-ft-scoring")
            if device.type == "cuda" and device.index is not None:
                thread.submit(torch.cuda.set_device, device)  # a new thread starts on the first GPU
            this_step["scoring"] = thread.submit(score, *this_step["arguments"])
            thread.shutdown(wait=False)
        return logprobs(*args, **kwargs)

    def collect(*arguments: Any) -> Any:
        started_with = this_step.pop("arguments", ())
        if scoring := this_step.pop("scoring", None):
            rewards = scoring.result()
            if all(ours is theirs for ours, theirs in zip(started_with, arguments, strict=True)):
                return rewards
        return score(*arguments)

    trainer._generate_and_score_completions, trainer._generate = step_noting_rows, sample_noting_answers
    trainer._get_per_token_logps_and_entropies, trainer._calculate_rewards = logprobs_while_scoring, collect

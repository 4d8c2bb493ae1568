"""`accelerate`: puts a trainer on the fast path, or falls back with a reason."""

import logging
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from transformers import Trainer
from trl import DistillationTrainer, GRPOTrainer

from raytune_ft.speed import kernels, trl_compat
from raytune_ft.speed.allocator import keep_freed_memory
from raytune_ft.speed.checks import FastPath, basic_obstacle, causal_lm, keep_4_bit_trainable
from raytune_ft.speed.fused import LabelledForward, checked_forward, has_fused_head
from raytune_ft.speed.layers import fuse_layers, plain_forwards
from raytune_ft.speed.sampling.grpo import install as install_sampler
from raytune_ft.speed.sharing import is_shared, plain_rows, share_prefixes

__all__ = ["FastPath", "accelerate"]

logger = logging.getLogger(__name__)

_MARK = "raytune_ft_fast_path"


def accelerate(trainer: Any, choice: kernels.Choice | None = None) -> FastPath:
    """Makes a TRL or Transformers trainer compute the same update with less work. Call it before `train()`.

    Only this trainer and its models change. A part whose result could differ stays off, and `reason` says why.
    `choice` names the matmul kernels, in place of those that are quickest on this machine.
    """
    if not hasattr(trainer, _MARK):
        setattr(trainer, _MARK, _accelerate(trainer, choice))
    return getattr(trainer, _MARK)


def _accelerate(trainer: Any, choice: kernels.Choice | None) -> FastPath:
    if reason := _trainer_obstacle(trainer):
        return _fall_back(reason)
    models = [model for model in (trainer.model, getattr(trainer, "ref_model", None)) if model is not None]
    models += getattr(trainer, "teacher_models", {}).values()
    if reason := next(filter(None, map(basic_obstacle, models)), None):
        return _fall_back(reason)
    kernels.use(choice or kernels.best_for(causal_lm(trainer.model)))
    if trainer.accelerator.device.type == "cpu":
        keep_freed_memory()
    if type(trainer).floating_point_ops is Trainer.floating_point_ops:
        _count_parameters_once(trainer)
    with trainer.accelerator.autocast():
        reasons = [reason for model in models for reason in _speed_up_model(model)]
    forward = causal_lm(trainer.model).forward
    parts = {
        "prefix sharing": is_shared(trainer.model),
        "loss head": isinstance(forward, LabelledForward),
        "fused layers": bool(plain_forwards(trainer.model)),
    }
    if parts["prefix sharing"]:
        _respect_labels_at_padding(trainer)
    if isinstance(trainer, GRPOTrainer):
        trl_compat.overlap_scoring(trainer)
        if parts["prefix sharing"]:
            trl_compat.keep_groups_together(trainer)
        if parts["loss head"]:
            trl_compat.skip_idle_rows(trainer, forward)
    if isinstance(trainer, GRPOTrainer | DistillationTrainer):
        if reason := install_sampler(trainer):
            logger.warning("Sampling with `generate`: %s.", reason)
            reasons.append(f"answers are sampled by `generate`: {reason}")
        parts["sampler"] = reason is None
    on = tuple(name for name, is_on in parts.items() if is_on)
    logger.info("Parts of the fast path that are on: %s.", ", ".join(on) or "none")
    return FastPath(bool(on), "; ".join(dict.fromkeys(reasons)) or None, on)


def _speed_up_model(model: Any) -> Iterator[str]:
    """Each part is checked on top of those before it. Yields the reason for each that falls back."""
    keep_4_bit_trainable(model)
    if reason := share_prefixes(model).reason:
        yield f"no prefix sharing: {reason}"
    if has_fused_head(lm := causal_lm(model)):
        if isinstance(forward := checked_forward(lm), str):
            logger.warning("Using TRL's own loss head: %s.", forward)
            yield forward
        else:
            lm.forward = forward
    if reason := fuse_layers(model):
        logger.warning("Using the model's own layers: %s.", reason)
        yield reason


def _count_parameters_once(trainer: Any) -> None:
    """For `total_flos` the Trainer walks all modules twice at every micro-batch, which shows in short steps."""
    per_token = trainer.floating_point_ops({"input_ids": torch.zeros(1)})
    trainer.floating_point_ops = lambda inputs: per_token * inputs["input_ids"].numel() if "input_ids" in inputs else 0


def _respect_labels_at_padding(trainer: Any) -> None:
    """Some collators have padding predict a label. Such a batch gets plain rows, and so the loss that it had before."""
    compute_loss = trainer.compute_loss

    def compute_same_loss(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        labels, mask = inputs.get("labels"), inputs.get("attention_mask")
        comparable = labels is not None and mask is not None and labels.shape == mask.shape
        reads_padding = comparable and ((labels[:, 1:] != -100) & (mask[:, :-1] == 0)).any()
        with plain_rows(trainer.model) if reads_padding else nullcontext():
            return compute_loss(model, inputs, *args, **kwargs)

    trainer.compute_loss = compute_same_loss


def _fall_back(reason: str) -> FastPath:
    logger.warning("Taking the plain path: %s.", reason)
    return FastPath(False, reason)


def _trainer_obstacle(trainer: Any) -> str | None:
    args, parallelism = trainer.args, trainer.accelerator.parallelism_config
    obstacles = {
        "FSDP shards the model": trainer.is_fsdp_enabled,
        "DeepSpeed runs the model": trainer.is_deepspeed_enabled,
        "rows or layers are split over devices": parallelism and parallelism.non_data_parallel_size > 1,
        "one process runs several GPUs (DataParallel)": args.n_gpu > 1,
        "vLLM samples the answers": getattr(args, "use_vllm", False),
        "Liger kernels replace the model's layers": args.use_liger_kernel,
        "torch.compile needs shapes that don't change from step to step": args.torch_compile,
        "NEFTune's noise depends on the width of the batch": args.neftune_noise_alpha,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)

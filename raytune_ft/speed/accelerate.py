"""`accelerate`: puts a trainer on the fast path, or falls back with a reason."""

import logging
from contextlib import nullcontext
from typing import Any

from trl import DistillationTrainer, GRPOTrainer

from raytune_ft.speed import kernels, trl_compat
from raytune_ft.speed.allocator import keep_freed_memory
from raytune_ft.speed.checks import FastPath, causal_lm
from raytune_ft.speed.fused import checked_forward, has_fused_head
from raytune_ft.speed.layers import fuse_layers
from raytune_ft.speed.sampling.grpo import install as install_sampler
from raytune_ft.speed.sharing import is_shared, plain_rows, share_prefixes, stop_sharing

__all__ = ["FastPath", "accelerate"]

logger = logging.getLogger(__name__)

_MARK = "raytune_ft_fast_path"


def accelerate(trainer: Any, choice: kernels.Choice | None = None) -> FastPath:
    """Makes a TRL or Transformers trainer compute the same update with less work. Call it before `train()`.

    Only this trainer and its models change. Where the result could differ, nothing changes, and `reason` says why.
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
    plain_until_now = [model for model in models if not is_shared(model)]
    with trainer.accelerator.autocast():
        outcome = _speed_up_models(models)
    if not outcome.enabled:
        for model in filter(is_shared, plain_until_now):
            stop_sharing(model)
        return outcome
    kernels.use(choice or kernels.best_for(causal_lm(trainer.model)))
    with trainer.accelerator.autocast():
        for reason in filter(None, map(fuse_layers, models)):
            logger.warning("Using the model's own layers: %s.", reason)
            outcome = FastPath(True, reason)
    if trainer.accelerator.device.type == "cpu":
        keep_freed_memory()
    _respect_labels_at_padding(trainer)
    if isinstance(trainer, GRPOTrainer):
        trl_compat.keep_groups_together(trainer)
        trl_compat.skip_idle_rows(trainer, causal_lm(trainer.model).forward)
        trl_compat.overlap_scoring(trainer)
    if isinstance(trainer, GRPOTrainer | DistillationTrainer) and (reason := install_sampler(trainer)):
        logger.warning("Sampling with `generate`: %s.", reason)
        return FastPath(True, f"answers are sampled by `generate`: {reason}")
    return outcome


def _speed_up_models(models: list[Any]) -> FastPath:
    forwards = []
    for model in models:
        if not (sharing := share_prefixes(model)).enabled:
            return sharing
        if has_fused_head(lm := causal_lm(model)):
            if isinstance(forward := checked_forward(lm), str):
                return _fall_back(forward)
            forwards.append(forward)
    for forward in forwards:
        forward.lm.forward = forward
    return FastPath(True)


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

"""Makes a GRPOTrainer or a DistillationTrainer sample through the fast generator."""

from collections.abc import Callable
from typing import Any

from trl import DistillationTrainer, GRPOTrainer

from raytune_ft.core.errors import RunError
from raytune_ft.speed.checks import causal_lm
from raytune_ft.speed.sampling.generator import Generator
from raytune_ft.speed.sampling.options import Options
from raytune_ft.speed.sampling.prefill import shared_prefill

_GENERATOR, _REASON = "raytune_ft_generator", "raytune_ft_sampler_reason"
_SERVED = {"max_new_tokens", "do_sample", "temperature", "top_p", "top_k", "min_p", "eos_token_id"}
_WITHOUT_EFFECT = {
    "bos_token_id",
    "cache_implementation",
    "disable_compile",
    "max_length",
    "output_attentions",
    "output_hidden_states",
    "pad_token_id",
    "transformers_version",
    "use_cache",
}


def install(trainer: Any) -> str | None:
    """Returns None, or the reason why `generate` does the sampling.

    From the same random state the trainer gets the same completions as before, and the same state after them.
    """
    if not hasattr(trainer, _REASON):
        setattr(trainer, _REASON, _why_not_this_trainer(trainer) or _install(trainer))
    return getattr(trainer, _REASON)


def _install(trainer: Any) -> str | None:
    generator = Generator(trainer.model, [], trainer.generation_config.pad_token_id)
    setattr(trainer, _GENERATOR, generator)
    if reason := _why_not_these_settings(_settings(trainer)) or generator.reason:
        if not generator.shares_prompts:
            return reason
        trainer._generate_single_turn = shared_prefill(trainer.model)(trainer._generate_single_turn)
        return f"{reason}; a group's prompt is still run once"

    def generate_single_turn(prompt_ids: list[list[int]], *_: Any, **__: Any) -> Any:
        settings = _settings(trainer)  # a callback may have changed them
        if reason := _why_not_these_settings(settings):
            raise RunError(f"{reason}, and was set after the fast sampler was installed. Set it before.")
        generator.eos_token_ids = trainer.eos_token_ids
        completions = generator.generate_batch(prompt_ids, _options(settings))
        return (completions, None, None) if isinstance(trainer, GRPOTrainer) else completions

    if getattr(trainer, "rollout_func", None):  # it asks for one turn after another, and they share their prefixes
        trainer._generate_single_turn = generate_single_turn
        trainer.rollout_func = _then_forgetting(trainer.rollout_func, generator)
    else:
        trainer._generate_single_turn = _then_forgetting(generate_single_turn, generator)
    return None


def sampler_of(trainer: Any) -> tuple[Generator, Options] | None:
    """For a rollout function that samples step by step, on the fast path if that is installed.

    None where the trainer's own way of sampling, or one of its settings, has to be used.
    """
    generator = getattr(trainer, _GENERATOR, None)
    if generator is None and _why_not_this_trainer(trainer):
        return None
    if _why_not_these_settings(settings := _settings(trainer)):
        return None
    generator = generator or Generator(trainer.model, [], trainer.generation_config.pad_token_id, fast=False)
    generator.eos_token_ids = trainer.eos_token_ids
    return generator, _options(settings)


def _options(settings: Any) -> Options:
    temperature = settings.temperature if settings.do_sample else 0.0
    return Options(settings.max_new_tokens, temperature, settings.top_p, max(settings.top_k, 0), settings.min_p)


def _then_forgetting(sample: Callable[..., Any], generator: Generator) -> Callable[..., Any]:
    """The weights are about to change, and the backward pass can use the memory."""

    def sample_then_forget(*args: Any, **kwargs: Any) -> Any:
        try:
            return sample(*args, **kwargs)
        finally:
            generator.weights_changed()

    return sample_then_forget


def _why_not_this_trainer(trainer: Any) -> str | None:
    rollout_func = getattr(trainer, "rollout_func", None)
    stock = (GRPOTrainer._generate_single_turn, DistillationTrainer._generate_single_turn)
    obstacles = {
        "vLLM does the sampling": trainer.use_vllm,
        "continuous batching does the sampling": getattr(trainer, "use_transformers_continuous_batching", False),
        "a rollout function does the sampling": (
            rollout_func is not None and not getattr(rollout_func, "samples_through_trainer", False)
        ),
        "the trainer has its own way to sample": getattr(trainer._generate_single_turn, "__func__", None) not in stock,
        "the model calls tools": trainer.tools or trainer.environment_factories,
        "prompts may hold images": trainer._is_vlm,
        "the weights are sharded": trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled,
    }
    if reason := next((reason for reason, present in obstacles.items() if present), None):
        return reason
    if trainer.generation_config.eos_token_id != trainer.eos_token_ids:
        return "generation_kwargs sets end tokens of its own"
    return None


def _settings(trainer: Any) -> Any:
    """What `generate` would go by: the trainer's settings, then the model's own, then the defaults."""
    return causal_lm(trainer.model)._prepare_generation_config(trainer.generation_config)[0]


def _why_not_these_settings(settings: Any) -> str | None:
    defaults = settings._get_default_generation_params()
    for name, value in settings.to_dict().items():
        if not (name.startswith("_") or name in _SERVED | _WITHOUT_EFFECT or value in (None, defaults.get(name))):
            return f"the generation setting {name}={value} needs `generate`"
    if settings.max_new_tokens is None:
        return "completions without max_completion_length need `generate`"
    return None

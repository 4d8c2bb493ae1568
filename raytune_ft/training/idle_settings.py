"""Settings that a job file may hold, but that would do nothing beside the stage's other settings.

They are refused by `check`, and not on loading, so that the stored job of a finished stage still opens. A setting at
TRL's default asks for nothing. An explicit off switch, such as `eval_strategy: no`, may leave its details standing.
"""

import re
from collections.abc import Iterator
from typing import Any

from raytune_ft.core.errors import InputError
from raytune_ft.training.stage import TrainingStage
from raytune_ft.training.trl_names import defaults

Keys = tuple[str, ...]  # below the stage
_OWN_SCORING = "held-out rows are scored by raytune-ft, with the weights as they are trained, and not by the Trainer"
# Each can only have one of these values, which say what happens anyway.
FIXED: dict[str, tuple[tuple[Any, ...], str]] = {
    name: (values, reason)
    for names, values, reason in [
        ("bf16_full_eval fp16_full_eval eval_use_gather_object batch_eval_metrics", (False,), _OWN_SCORING),
        ("eval_accumulation_steps", (None,), _OWN_SCORING),
        ("eval_do_concat_batches", (True,), _OWN_SCORING),
        ("include_for_metrics", (list[str](),), _OWN_SCORING),
        ("eval_on_start", (True,), "the starting model is always scored, since gains are measured from it"),
        ("num_generations_eval", (None, 1), "each held-out prompt gets one greedy answer"),
        ("do_train", (True,), "a training stage trains; for scores alone, use `raytune-ft eval`"),
        ("do_predict", (False,), "a stage has no test set; use `raytune-ft eval --data`"),
        ("local_rank", (-1,), "Ray Train numbers the workers; set resources.workers"),
        ("skip_memory_metrics", (True,), "each step's memory_gb is in metrics.jsonl"),
        ("dataloader_in_order", (True,), "the order of rows is fixed, so that a stage can resume"),
        ("log_completions_hub_repo", (None,), "TRL would make that data set public; the answers are in samples.jsonl"),
        ("ddp_backend", (None, "nccl", "gloo"), "Ray Train joins the workers with nccl or gloo"),
        ("save_strategy", ("no", "steps", "epoch"), "for the best model, give the stage `keep_best: true`"),
    ]
    for name in names.split()
}
_GRPO_CLIPPED = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo")
_DPO_SMOOTHED = ("robust", "exo_pair", "aot", "aot_unpaired", "udpo")
_DPO_DIVERGENT = ("sigmoid", "hinge", "ipo", "exo_pair", "robust", "discopop", "sigmoid_norm", "udpo")
_VLLM_SERVER = "vllm_server_base_url vllm_server_host vllm_server_port vllm_server_timeout vllm_group_port"
_VLLM_COLOCATED = (
    "vllm_model_impl vllm_enable_sleep_mode vllm_gpu_memory_utilization vllm_max_model_length vllm_tensor_parallel_size"
)
_VLLM_CORRECTION = " ".join(f"vllm_importance_sampling_{end}" for end in ("mode", "clip_max", "clip_min", "cap"))
_VLLM = "vllm_mode vllm_structured_outputs_regex vllm_importance_sampling_correction"
# TRL reads these only where another setting has one of these values or, with none listed, is on.
NEEDS: list[tuple[str, str, tuple[str, ...]]] = [
    ("liger_kernel_config", "use_liger_kernel", ()),
    ("label_smoothing_factor", "loss_type", ("nll", "chunked_nll")),
    ("label_smoothing", "loss_type", _DPO_SMOOTHED),
    ("discopop_tau", "loss_type", ("discopop",)),
    ("f_divergence_type", "loss_type", _DPO_DIVERGENT),
    ("f_alpha_divergence_coef", "f_divergence_type", ("alpha_divergence",)),
    ("precompute_ref_batch_size", "precompute_ref_log_probs", ()),
    ("ref_model_mixup_alpha ref_model_sync_steps", "sync_ref_model", ()),
    ("epsilon delta", "loss_type", _GRPO_CLIPPED),
    ("epsilon_high", "loss_type", (*_GRPO_CLIPPED, "cispo")),
    ("sapo_temperature_neg sapo_temperature_pos", "loss_type", ("sapo",)),
    ("vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg", "loss_type", ("vespo",)),
    ("importance_sampling_level", "loss_type", (*_GRPO_CLIPPED, "cispo", "sapo")),
    ("entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target", "use_adaptive_entropy", ()),
    ("use_bias_correction_kl", "beta", ()),
    ("ds3_gather_for_generation", "deepspeed", ()),
    ("fsdp_config", "fsdp", ()),
    ("num_completions_to_print log_unique_prompts", "log_completions", ()),
    ("transformers_continuous_batching_config", "use_transformers_continuous_batching", ()),
    (f"{_VLLM} {_VLLM_SERVER} {_VLLM_COLOCATED} {_VLLM_CORRECTION}", "use_vllm", ()),
    (_VLLM_SERVER, "vllm_mode", ("server",)),
    (_VLLM_COLOCATED, "vllm_mode", ("colocate",)),
    (_VLLM_CORRECTION, "vllm_importance_sampling_correction", ()),
    ("trackio_space_id trackio_bucket_id trackio_static_space_id", "report_to", ("trackio", "all")),
    ("run_name project", "report_to", ()),
]
SWITCHES = {switch for _, switch, _ in NEEDS} | {"optim", "lr_scheduler_type"}  # on which others depend
# The optimizers that Transformers hands each setting to, as a pattern of their names.
_ADAM = r"(?!galore|grok).*(adamw|ademamix|radam).*"
OPTIMIZERS = {
    "adam_beta1": f"{_ADAM}|.*lion.*",
    "adam_beta2": f"{_ADAM}|.*lion.*",
    "adam_epsilon": _ADAM,
    "optim_target_modules": "(galore|apollo).*",
}
OPTIM_ARGS = {
    "sgd": "momentum dampening weight_decay nesterov",
    "adagrad": "lr_decay weight_decay eps",
    "rmsprop.*": "momentum alpha eps weight_decay centered",
    ".*ademamix.*": "beta1 beta2 beta3 alpha eps t_alpha t_beta3",
    "adamw_anyprecision": "use_kahan_summation momentum_dtype variance_dtype compensation_buffer_dtype",
    "adamw_torch_[48]bit": "block_size bf16_stochastic_round",
    "galore.*": "rank update_proj_gap scale proj_type",
    "apollo.*": "rank proj scale_type update_proj_gap scale proj_type",
    "grokadamw": "alpha_init lamb gamma grokking_signal_decay_rate gradient_clipping",
    "schedule_free.*": "weight_lr_power r",
    "stable_adamw": "max_lr kahan_sum decouple_lr",
}


class IdleSetting(InputError):
    def __init__(self, keys: Keys, reason: str) -> None:
        super().__init__(f"{'.'.join(keys)} would do nothing: {reason}")
        self.keys = keys


def idle_settings(stage: TrainingStage) -> Iterator[IdleSetting]:
    given, usual = stage.train.for_trl, defaults(stage.config_name)
    asked = {name: value for name, value in given.items() if value != usual[name] and value is not None}
    values = usual | asked
    if values.get("use_transformers_paged"):  # its earlier name
        values["use_transformers_continuous_batching"] = True
    for name, (allowed, reason) in FIXED.items():
        if given.get(name) is not None and given[name] not in allowed:
            yield IdleSetting(("train", name), f"{reason}. Leave it out")
    for found in (
        _unmet_needs(stage, asked, values),
        _of_the_optimizer(stage, asked, values),
        _of_the_loop(stage, asked),
    ):
        yield from (IdleSetting(("train", name), reason) for name, reason in found)
    yield from (IdleSetting((name,), reason) for name, reason in _of_the_stage(stage))


def _unmet_needs(stage: TrainingStage, asked: dict[str, Any], values: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for names, switch, choices in NEEDS:
        value = values.get(switch)
        has = value if isinstance(value, list) else [value]
        is_on = any(one in choices for one in has) if choices else value not in (None, False, "none", [])
        is_switched_off = switch in stage.train.for_trl and has in ([False], ["none"], [None], [])
        for name in () if is_on or is_switched_off else filter(asked.__contains__, names.split()):
            if name == "label_smoothing_factor" and stage.config_name != "SFTConfig":
                yield name, "only sft and cpt stages smooth labels this way"
            else:
                yield name, f"it needs train.{switch}" + (f" to be {' or '.join(choices)}" if choices else "")


def _of_the_optimizer(stage: TrainingStage, asked: dict[str, Any], values: dict[str, Any]) -> Iterator[tuple[str, str]]:
    optim, scheduler = values["optim"], values["lr_scheduler_type"]
    for name, takers in OPTIMIZERS.items():
        if name in asked and not re.fullmatch(takers, optim):
            yield name, f"Transformers doesn't hand it to the optimizer {optim}"
    taken = next((names.split() for takers, names in OPTIM_ARGS.items() if re.fullmatch(takers, optim)), [])
    for name in re.findall(r"([^,=\s]+)\s*=", asked.get("optim_args", "")):
        if name not in taken:
            yield "optim_args", f"{optim} takes {', '.join(taken) or 'none'}, and not {name}"
    if scheduler in ("reduce_lr_on_plateau", "greedy"):
        yield "lr_scheduler_type", f"{scheduler} follows the Trainer's own evaluation, which doesn't run here"
    elif scheduler.startswith("constant") and asked.get("lr_scheduler_kwargs"):
        yield "lr_scheduler_kwargs", f"the {scheduler} schedule takes none"


def _of_the_loop(stage: TrainingStage, asked: dict[str, Any]) -> Iterator[tuple[str, str]]:
    train = stage.train
    for what in ("eval", "save", "logging"):
        if train.get(f"{what}_strategy") == "epoch" and f"{what}_steps" in asked:
            yield f"{what}_steps", f"{what}_strategy is epoch; keep one of them"
    if stage.validation is None and stage.eval is None:
        for name in filter(asked.__contains__, ("eval_steps", "eval_strategy", "eval_delay", "do_eval")):
            if train.get("eval_strategy") != "no":
                yield name, "nothing is held out; give the stage `validation: 0.1`"
    elif train.get("do_eval") is False:
        yield "do_eval", "a stage with `validation` or `eval` is scored; for before and after only, `eval_strategy: no`"
    strategy, shuffles = train.get("train_sampling_strategy"), train.get("shuffle_dataset")
    if strategy and shuffles is not None and shuffles == (strategy == "sequential"):
        yield "shuffle_dataset", f"train_sampling_strategy is {strategy}; keep one of them"
    if "data_seed" in asked and train.row_order == "sequential":
        yield "data_seed", "the rows are not shuffled"
    if stage.data_kind == "cpt":
        for name in filter(train.get, ("assistant_only_loss", "completion_only_loss")):
            yield name, "a cpt stage trains on every token; use `kind: sft`"
    if "max_tool_calling_iterations" in asked and not getattr(stage, "tools", ()):
        yield "max_tool_calling_iterations", "the stage has no `tools`"
    if stage.data_kind == "prompts" and asked.get("include_num_input_tokens_seen"):
        yield "include_num_input_tokens_seen", "TRL can't count them where it samples; metrics.jsonl has `tokens`"
    if isinstance(config := asked.get("accelerator_config", {}), str) or config.keys() - {"non_blocking"}:
        yield "accelerator_config", "raytune-ft cuts and deals out the batches, so it takes only `non_blocking`"
    if isinstance(generation := asked.get("generation_kwargs"), dict):
        for key in generation:
            if (name := "max_completion_length" if key == "max_new_tokens" else key) in asked:
                yield name, f"generation_kwargs.{key} takes its place; keep one of them"


def _of_the_stage(stage: TrainingStage) -> Iterator[tuple[str, str]]:
    is_scored = stage.validation is not None or stage.episode_eval is not None
    if stage.keep_best and not type(stage).model_fields["keep_best"].default and not is_scored:
        yield "keep_best", "nothing is held out to choose by; give the stage `validation: 0.1`"
    if stage.template and stage.data_kind in ("cpt", "preference"):
        yield "template", f"it lays out multiple-choice questions, which a {stage.kind} stage doesn't have"
    trained = (*(stage.lora.targets or ()), *stage.lora.modules_to_save) if stage.lora else ()
    if stage.freeze_embeddings and any("embed" in name for name in trained):
        yield "freeze_embeddings", "lora names the embeddings; keep one of them"

"""Every setting acts or is refused, and is in the stage's key exactly where it changes the result.

A name that a new TRL adds, or a new key of a stage, fails here until someone has read what it does and listed it.
"""

import inspect
import logging
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers
import trl
from transformers import trainer_optimizer
from transformers.integrations import integration_utils

from raytune_ft.algorithms.cpt import CptStage
from raytune_ft.algorithms.dpo import DpoStage
from raytune_ft.algorithms.grpo import GrpoStage
from raytune_ft.algorithms.mcq import McqStage
from raytune_ft.algorithms.orpo import OrpoStage
from raytune_ft.algorithms.sft import SftStage
from raytune_ft.config.job import Resources, load_job, read_job
from raytune_ft.config.kinds import class_of
from raytune_ft.core.errors import InputError
from raytune_ft.core.files import read_rows
from raytune_ft.launch.placement import place
from raytune_ft.models.devices import Device
from raytune_ft.pipeline.sweep.plan import SweepPlan
from raytune_ft.training import idle_settings as idle
from raytune_ft.training import options, trl_names
from raytune_ft.training.arguments import build_arguments
from raytune_ft.training.schedule import Round, Schedule
from tests.algorithms.recipes import checked, job_of, trained
from tests.jobs import logged, run_here

ROWS = str(Path(__file__).parents[1] / "fixtures/format-1/rows.jsonl")
KINDS = {"cpt": CptStage, "sft": SftStage, "mcq": McqStage, "dpo": DpoStage, "orpo": OrpoStage, "grpo": GrpoStage}
KINDS |= {kind: class_of(kind) for kind in ("kto", "reward", "distill")}

# Passed on to TRL's config class. These can change the result.
LEARNING = """
    learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps optim optim_args optim_target_modules weight_decay
    adam_beta1 adam_beta2 adam_epsilon max_grad_norm label_smoothing_factor bf16 fp16 tf32 neftune_noise_alpha seed
    data_seed fsdp fsdp_config deepspeed parallelism_config router_aux_loss_coef loss_type disable_dropout loss_weights
    ld_alpha f_divergence_type f_alpha_divergence_coef label_smoothing beta use_weighting discopop_tau sync_ref_model
    ref_model_mixup_alpha ref_model_sync_steps cast_lm_head_to_fp32 num_generations max_completion_length temperature
    top_p top_k min_p generation_kwargs repetition_penalty cache_implementation use_vllm vllm_mode vllm_model_impl
    vllm_structured_outputs_regex vllm_max_model_length num_iterations epsilon delta epsilon_high sapo_temperature_neg
    sapo_temperature_pos vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg importance_sampling_level
    multi_objective_aggregation scale_rewards mask_truncated_completions top_entropy_quantile entropy_coef
    use_adaptive_entropy entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target off_policy_mask_threshold
    vllm_importance_sampling_correction vllm_importance_sampling_mode vllm_importance_sampling_clip_max
    vllm_importance_sampling_clip_min vllm_importance_sampling_cap use_bias_correction_kl use_transformers_paged
    use_transformers_continuous_batching transformers_continuous_batching_config desirable_weight undesirable_weight
    center_rewards_coefficient max_tool_calling_iterations
"""
# Passed on too. These change no more than rounding does.
RUNNING = """
    activation_checkpointing activation_checkpointing_kwargs activation_offloading torch_compile torch_compile_backend
    torch_compile_mode torch_empty_cache_steps use_liger_kernel liger_kernel_config use_cache full_determinism debug
    log_on_each_node log_level log_level_replica include_num_input_tokens_seen run_name project trackio_space_id
    trackio_bucket_id trackio_static_space_id restore_callback_states_from_checkpoint accelerator_config
    dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor
    dataloader_multiprocessing_context ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers
    ddp_static_graph pad_to_multiple_of precompute_ref_log_probs precompute_ref_batch_size ds3_gather_for_generation
    vllm_enable_sleep_mode vllm_server_base_url vllm_server_host vllm_server_port vllm_server_timeout vllm_group_port
    vllm_gpu_memory_utilization vllm_tensor_parallel_size log_completions num_completions_to_print log_unique_prompts
"""
# Our own code acts on these.
OUR_LEARNING = """
    batch_size max_steps num_train_epochs max_length max_prompt_length warmup_ratio train_sampling_strategy
    shuffle_dataset generation_batch_size steps_per_generation per_device_train_batch_size gradient_accumulation_steps
"""
OUR_RUNNING = """
    micro_tokens max_minutes save_steps save_total_limit eval_strategy eval_steps eval_delay per_device_eval_batch_size
    logging_strategy logging_steps logging_first_step report_to ddp_timeout do_eval
"""
# Each value that is accepted is so already: there is no tqdm bar but our own display, no predictions and no images.
ALREADY_SO = """
    disable_tqdm prediction_loss_only log_multimodal assistant_only_loss completion_only_loss
    average_tokens_across_devices
"""
STAGE_KEYS = """
    kind parent data validation eval train lora freeze_embeddings save_minutes keep_best chat template_options template
    overlong reasoning keep_tokens max_tokens save_tokens kd_alpha teacher lambda_or env rewards own_states
    whole_episodes audit may_be_constant shuffle_options early_stopping tools
"""
RESOURCES = "workers device gpus cpus gpu_memory_gb simulators scorers tools actor_timeout max_failures"
# For the settings whose other values can't be made up from their type.
OTHER_VALUES = {
    "train_sampling_strategy": "sequential",
    "shuffle_dataset": False,
    "loss_type": "other",
    "max_steps": 7,
    "warmup_ratio": 0.25,
}


def stage_with(kind, train=None, **settings):
    rewards = {"grpo": {"rewards": {"short": "length"}}, "distill": {"teacher": "a/b"}}.get(kind, {})
    return KINDS[kind].model_validate({"kind": kind, "data": ROWS, "train": train or {}, **rewards, **settings})


def names_of(kind):
    return {*trl_names.accepted(KINDS[kind].config_name), *options.TrainOptions.model_fields}


def among(kind, *lists):
    return sorted(names_of(kind).intersection(" ".join(lists).split()) - {"parallelism_config"})  # it takes only null


def other_value(kind, name):
    config = KINDS[kind].config_name
    usual, types = trl_names.defaults(config).get(name), trl_names.accepted(config).get(name, ["int"])
    if (kind, name) == ("kto", "loss_type"):
        return "apo_zero_unpaired"
    if name in OTHER_VALUES:
        return OTHER_VALUES[name]
    if types[0].startswith("="):
        return next(one[1:] for one in types if one[1:] != usual)
    made = {"bool": not usual, "int": 16, "float": 0.75, "dict": {"some": 1}, "list": ["other"], "str": "other"}
    return next(value for one, value in made.items() if one in types)


@pytest.mark.parametrize("kind", KINDS)
def test_every_name_is_classified_once(kind):
    listed = [*f"{LEARNING} {RUNNING} {OUR_LEARNING} {OUR_RUNNING} {ALREADY_SO}".split(), *options.REFUSED, *idle.FIXED]
    assert {
        name: listed.count(name) for name in names_of(kind) - options.RENAMED.keys() if listed.count(name) != 1
    } == {}
    assert KINDS[kind].model_fields.keys() - set(STAGE_KEYS.split()) == set()
    assert Resources.model_fields.keys() == set(RESOURCES.split())


def test_the_stored_defaults_are_the_installed_ones():
    installed = trl_names.installed_defaults()
    for config, own in installed.items():
        assert trl_names.defaults(config) == installed[trl_names.SHARED] | own


@pytest.mark.parametrize("kind", KINDS)
def test_what_is_passed_on_reaches_trl_and_is_read_there(kind, tmp_path, monkeypatch):
    config = trl_names.config_class(KINDS[kind].config_name)
    readers = [transformers.Trainer, transformers.TrainingArguments, config, trl.SyncRefModelCallback]
    readers += [trainer_optimizer, integration_utils]
    readers += [getattr(trl, config.__name__.replace("Config", "Trainer"), config)]
    source = "".join(Path(inspect.getfile(reader)).read_text() for reader in readers)
    monkeypatch.setattr(config, "__post_init__", lambda _: None)  # it would object to these made-up values
    schedule = Schedule(8, 8, 1, 10, 4, Round(8), *[None] * 3)
    for name in among(kind, LEARNING, RUNNING):
        stage = stage_with(kind, {name: other_value(kind, name)})
        assert getattr(build_arguments(stage, schedule, Device("cpu"), 1, tmp_path), name) == stage.train.get(name), (
            name
        )
        assert re.search(rf"(args|self)\.{name}\b", source), name


def key_of(kind, train, workers=1):
    return stage_with(kind, train).train.identity(workers, KINDS[kind].config_name)


@pytest.mark.parametrize("kind", KINDS)
def test_the_key_holds_what_changes_the_result_and_nothing_else(kind):
    def moved(names):
        return [name for name in names if key_of(kind, {name: other_value(kind, name)}) != key_of(kind, {})]

    assert moved(learning := among(kind, LEARNING, OUR_LEARNING)) == learning
    assert moved(among(kind, RUNNING, OUR_RUNNING, "disable_tqdm prediction_loss_only log_multimodal")) == []
    for name in among(kind, *idle.FIXED):
        assert all(key_of(kind, {name: value}) == key_of(kind, {}) for value in idle.FIXED[name][0]), name
    assert key_of(kind, {"weight_decay": 0, "max_steps": -1, "group_by_length": False}) == key_of(kind, {})
    assert key_of(kind, {"max_steps": 2, "num_train_epochs": 5}) == key_of(kind, {"max_steps": 2})


@pytest.mark.parametrize(
    ("kind", "train"),
    [("grpo", {"loss_type": "bnpo"}), ("grpo", {"top_entropy_quantile": 0.2}), ("dpo", {"loss_type": ["ipo", "sft"]})],
)
def test_slicing_is_in_the_key_where_the_loss_depends_on_it(kind, train):
    assert key_of(kind, train) not in (key_of(kind, train | {"micro_tokens": 64}), key_of(kind, train, workers=2))


def test_the_answers_sampled_together_are_in_the_key_however_they_are_counted():
    def key(rows, accumulation):
        batch = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": accumulation}
        return key_of("grpo", batch | {"steps_per_generation": 4})

    assert key(2, 4) != key(4, 2) == key_of("grpo", {"generation_batch_size": 16})


def test_a_deepspeed_file_is_in_the_key_by_its_content(tmp_path):
    (file := tmp_path / "zero.json").write_text("{}")
    before = key_of("sft", {"deepspeed": str(file)})
    file.write_text('{"gradient_clipping": 2}')
    assert key_of("sft", {"deepspeed": str(file)}) != before


def refused(kind, train=None, **settings):
    return {".".join(found.keys) for found in idle.idle_settings(stage_with(kind, train, **settings))}


@pytest.mark.parametrize("kind", KINDS)
def test_a_fixed_setting_takes_only_the_values_that_hold(kind):
    for name in among(kind, *idle.FIXED):
        allowed, _ = idle.FIXED[name]
        other = {"save_strategy": "best", "eval_on_start": False, "do_train": False}.get(name, other_value(kind, name))
        assert refused(kind, {name: other}) == {f"train.{name}"}
        assert not any(refused(kind, {name: value}) for value in allowed)


@pytest.mark.parametrize("kind", KINDS)
def test_a_setting_that_depends_on_another_is_accepted_at_its_default(kind):
    usual = trl_names.defaults(KINDS[kind].config_name)
    assert (
        refused(kind, {name: usual[name] for name in among(kind, LEARNING, RUNNING) if usual[name] is not None})
        == set()
    )


@pytest.mark.parametrize(
    ("kind", "train", "acts_with"),
    [
        ("dpo", {"label_smoothing": 0.1}, {"loss_type": "robust"}),
        ("dpo", {"f_divergence_type": "js_divergence", "loss_type": "apo_zero"}, {"loss_type": "hinge"}),
        ("dpo", {"ref_model_sync_steps": 4}, {"sync_ref_model": True}),
        ("grpo", {"epsilon": 0.1, "loss_type": "cispo"}, {"loss_type": "grpo"}),
        ("grpo", {"entropy_target": 1}, {"use_adaptive_entropy": True}),
        ("grpo", {"vllm_server_port": 1, "use_vllm": True}, {"vllm_mode": "server"}),
        ("grpo", {"temperature": 0.5, "generation_kwargs": {"temperature": 2}}, {"generation_kwargs": None}),
        ("sft", {"label_smoothing_factor": 0.1, "loss_type": "dft"}, {"loss_type": "nll"}),
        ("orpo", {"label_smoothing_factor": 0.1}, {"label_smoothing_factor": 0}),
        ("sft", {"optim_args": "momentum=0.9"}, {"optim": "sgd"}),
        ("sft", {"adam_beta2": 0.9, "optim": "adafactor"}, {"optim": "lion_8bit"}),
        (
            "sft",
            {"lr_scheduler_kwargs": {"min_lr": 0}, "lr_scheduler_type": "constant"},
            {"lr_scheduler_type": "cosine"},
        ),
        ("sft", {"run_name": "mine"}, {"report_to": "wandb"}),
        ("sft", {"save_steps": 5, "save_strategy": "epoch"}, {"save_strategy": "steps"}),
        ("sft", {"eval_steps": 5}, {"eval_strategy": "no"}),
        ("sft", {"data_seed": 5, "shuffle_dataset": False}, {"shuffle_dataset": True}),
        ("sft", {"accelerator_config": {"split_batches": True}}, {"accelerator_config": {"non_blocking": True}}),
        ("cpt", {"completion_only_loss": True}, {"completion_only_loss": None}),
    ],
)
def test_a_setting_is_refused_until_it_can_act(kind, train, acts_with):
    assert refused(kind, train) == {f"train.{next(iter(train))}"}
    assert refused(kind, train | acts_with) == set()


@pytest.mark.parametrize("optim", ["adamw_torch", "adafactor", "sgd", "rmsprop", "lion_8bit", "ademamix", "adamw_8bit"])
def test_an_optimizers_settings_are_refused_where_transformers_drops_them(optim, tmp_path):
    def built(**settings):
        arguments = transformers.TrainingArguments(str(tmp_path), optim=optim, use_cpu=True, **settings)
        return transformers.Trainer.get_optimizer_cls_and_kwargs(arguments)[1]

    for one in (
        {"adam_beta1": 0.5},
        {"adam_epsilon": 0.5},
        {"optim_args": "momentum=0.5"},
        {"optim_args": "alpha=0.5"},
    ):
        assert bool(refused("sft", {"optim": optim} | one)) == (built(**one) == built()), one


def test_a_stages_own_keys_are_refused_where_they_cannot_act(tmp_path, tiny_llama):
    template = "Pick one. {question} {options}"
    assert refused("dpo", template=template) == refused("cpt", template=template) == {"template"}
    assert refused("sft", keep_best=True) == {"keep_best"}
    assert refused("sft", keep_best=True, validation=0.1) == refused("grpo", keep_best=True) == set()
    assert refused("sft", freeze_embeddings=True, lora={"targets": "embed_tokens"}) == {"freeze_embeddings"}
    with pytest.raises(InputError, match="template would do nothing: it lays out rows that have `question`"):
        checked(job_of(tmp_path, tiny_llama, "sft", template=template))
    rows = [{"question": "Which?", "options": ["this", "that"], "completion": "1"}] * 4
    assert checked(job_of(tmp_path, tiny_llama, "sft", rows=rows, template=template))


@pytest.mark.parametrize(("device", "gpus"), [("cpu", 1), ("cuda", 0)])
def test_gpus_that_contradict_the_device_are_refused(device, gpus):
    with pytest.raises(InputError, match=f"resources.gpus is {gpus}, but"):
        place(Resources(device=device, gpus=gpus), [{"CPU": 2, "GPU": 1}], is_private=True)


def test_a_job_with_an_idle_setting_still_loads_but_is_neither_run_nor_swept(tmp_path, tiny_llama):
    job = job_of(tmp_path, tiny_llama, "dpo", train={"label_smoothing": 0.1})
    assert load_job(job).stages["it"].train.get("label_smoothing") == 0.1
    with pytest.raises(InputError, match=r"train.label_smoothing would do nothing: it needs train.loss_type to be"):
        checked(job)
    sweep = "sweep={metric: eval.loss, space: {stages.it.train.discopop_tau: {choice: [0.05, 0.1]}}}"
    with pytest.raises(InputError, match="discopop_tau would do nothing"):
        SweepPlan.of(read_job(job, [sweep]))


def test_ddp_timeout_and_backend_reach_the_process_group():
    from raytune_ft.launch.rendezvous import torch_config
    from raytune_ft.launch.worker import Attempt
    from raytune_ft.launch.worker_group import ProcessGroup

    def config_for(train):
        group = ProcessGroup.of(Attempt({"train": train}, True, SimpleNamespace(workers=2), None))
        return torch_config(group.backend, group.timeout)

    config = config_for({"ddp_timeout": 7200, "ddp_backend": "gloo"})
    assert (config.timeout_s, config.backend) == (7200, "gloo")
    assert config_for({}).timeout_s == trl_names.defaults(trl_names.SHARED)["ddp_timeout"]


def test_the_loops_own_settings_act(tmp_path, tiny_llama, caplog, monkeypatch):
    validator, rows_at_once = SftStage.validator, []
    monkeypatch.setattr(
        SftStage, "validator", lambda *given: rows_at_once.append(len(given[1].rows)) or validator(*given)
    )
    usual = {"max_steps": 6, "lr_scheduler_type": "constant", "warmup_steps": 2}
    train = {"eval_steps": 1, "eval_delay": 4, "logging_steps": 3, "logging_first_step": True}
    with caplog.at_level(logging.INFO, "raytune_ft"):
        folder = trained(tmp_path, tiny_llama, "sft", train=usual | train | {"per_device_eval_batch_size": 2})
    assert [row["step"] for row in read_rows(folder.evaluations)] == [0, 4, 5, 6]
    assert re.findall(r"step (\d): loss", caplog.text) == ["1", "3", "6"]
    assert logged(folder, "learning_rate") == pytest.approx([0, 0.005, 0.01, 0.01, 0.01, 0.01])
    assert rows_at_once == [2, 2, 1]
    plain = run_here(job_of(tmp_path, tiny_llama, "sft", train=usual), out=tmp_path / "plain")["it"]
    assert folder.result()["metrics"]["eval.loss"] == pytest.approx(plain.result()["metrics"]["eval.loss"])


def test_the_trainers_seed_orders_the_rows_and_label_smoothing_changes_the_loss(tmp_path, tiny_llama):
    job = job_of(tmp_path, tiny_llama, "sft", validation=None, train={"max_steps": 1})
    changes = [[], ["stages.it.train.seed=1"], ["stages.it.train.label_smoothing_factor=0.5"]]
    assert len({round(logged(run_here(job, *change)["it"], "loss")[0], 4) for change in changes}) == 3

"""Stage keys as format 1 made them. The lists here are frozen: they say what that format knew, not what is so today."""

from typing import Any

from raytune_ft.algorithms.grpo import GrpoStage
from raytune_ft.config.job import Job
from raytune_ft.core import plugins
from raytune_ft.core.digests import digest_of, file_digest
from raytune_ft.core.secrets import revealed
from raytune_ft.core.settings import Settings
from raytune_ft.data.sources import content_of
from raytune_ft.envs import settings as envs
from raytune_ft.envs.options import Choice, at_defaults
from raytune_ft.pipeline.store import RunStore
from raytune_ft.rewards import settings as rewards
from raytune_ft.stage.base import Stage
from raytune_ft.stage.folder import MANIFEST
from raytune_ft.training.format_1 import SETTINGS
from raytune_ft.training.stage import TrainingStage

# Format 1 keyed these by every option, set or not.
_OPTIONS = {
    "source": "columns repeat limit split subset revision skip_bad_rows answers_from separator header encoding "
    "text_rows",
    "episodes": "env driver episodes per_episode stray max_steps max_answer_tokens max_invalid patience",
    "rover": "suggest_steering system_prompt user_prompt url",
    "gymnasium": "adapter instructions arguments task_argument idle_action id actions max_steps",
    "openenv": "adapter instructions arguments task_argument idle_action url fields max_steps invalid_reward",
    "action_format": "free_tokens zero_at",
    "env_return": "measure hold lookahead invalid",
    "episode_score": "",
    "code_quality": "checkpointing mixed_precision chunking offload compression lora cleanup distributed think "
    "impl_tag too_short too_long off_topic risky_call removes_files shell tag_only no_code min_characters "
    "max_characters",
    "incident_fit": "symptoms",
    "code_runs": "seconds memory_mb processes output_kb scratch_mb python column at_once",
    "exact_answer": "column tolerance",
    "json_schema": "schema json_only",
    "length": "min max zero_at unit",
    "regex": "pattern match",
    "reward_model": "model label output input max_tokens overlong",
}
_OPTIONS_OUTSIDE = {"path", "timeout", "retries", "concurrency", "keep_open", "batch_size", "actors", "cpus", "gpus"}
_FORMER_DEFAULTS: dict[str, dict[str, Any]] = {
    "reward_model": {"overlong": "keep_end"},
    "episodes": {"max_answer_tokens": 80},
}
_TRAIN_OUTSIDE = (
    *("micro_tokens", "max_minutes", "save_", "log", "report_to", "run_name", "project", "trackio_", "disable_tqdm"),
    *("eval_", "per_device_eval_", "activation_", "torch_compile", "torch_empty_cache", "use_liger", "liger_"),
    *("dataloader_", "ddp_", "num_completions_to_print", "per_device_train_batch_size", "gradient_accumulation_steps"),
    *("assistant_only_loss", "completion_only_loss", "average_tokens_across_devices"),
)


def key_in_use(stage: Stage, job: Job, start_key: str, today: str, store: RunStore, wanted: int | None) -> str | None:
    """The stage's key in format 1, where the run has work under it.

    That key is blind to some changes, such as to a module that a plug-in imports. So the run records today's key beside
    it when it takes the work on, and the two hold only together.
    """
    if not store.has_format_1_work() or wanted not in (None, 1):
        return None
    key = stage_key(stage, job, start_key)
    if store.record().get("format_1_keys", {}).get(key, today) != today:
        return None
    if wanted == 1:
        return key
    folder = store.stage_folder("", key)
    if not folder.path.is_dir() or store.stage_folder("", today).path.is_dir():
        return None
    is_done = (folder.path / "result.json").exists()
    checkpoints = () if is_done else store.storage.sizes(folder.checkpoints)
    return key if is_done or any(name.endswith(MANIFEST) for name in checkpoints) else None


def stage_key(stage: Stage, job: Job, start_key: str) -> str:
    workers = job.resources.workers
    settings = stage.identity(workers)
    if stage.kind == "export":
        settings.pop("converter", None)
    if isinstance(stage, TrainingStage):
        train = {name: value for name, value in stage.train.model_dump().items() if not name.startswith(_TRAIN_OUTSIDE)}
        settings = {name: value for name, value in settings.items() if SETTINGS.get(name, ...) != value}
        settings |= {name: _rows(getattr(stage, name)) for name in ("data", "validation", "eval")}
        settings["train"] = train | {"batch_size": stage.train.rows_per_step(workers)}
    if isinstance(stage, GrpoStage):
        settings["env"] = stage.env and _choice(stage.env)
        settings["rewards"] = {name: _choice(reward) for name, reward in stage.rewards.items()}
    kind = _plug_in(stage.kind) if plugins.is_plugin(stage.kind) else stage.kind
    return digest_of([kind, revealed(settings), job.seed, start_key])[:16]


def _rows(given: Any) -> Any:
    if isinstance(given, tuple):
        dumped = [_options("source", type(source), source.model_dump(mode="json")) for source in given]
        return digest_of(list(zip(dumped, map(content_of, given), strict=True)))
    if isinstance(given, envs.EnvData | envs.EnvEval) and given.env:
        return digest_of(_options("episodes", type(given), given.model_dump(mode="json")) | {"env": _choice(given.env)})
    return given.fingerprint() if isinstance(given, envs.EnvEval) else given


def _choice(choice: Choice) -> str:
    own = choice.model_dump(mode="json", include={"use", "weight", "tasks"})
    if plugins.is_plugin(choice.use):
        return digest_of(revealed(choice.model_extra) | own | {"use": _plug_in(choice.use)})
    if choice.use not in _OPTIONS:  # registered since, so no stage of format 1 has it
        return choice.use
    options = _options(choice.use, type(choice.checked), revealed(choice.model_extra))
    if options.get("adapter"):
        options["adapter"] = _plug_in(options["adapter"])
    if isinstance(choice, rewards.RewardSpec) and choice.use == "reward_model" and (reward := choice.built_in()):
        options |= reward.by_content()
    return digest_of(options | own)


def _options(name: str, settings: type[Settings], values: dict[str, Any]) -> dict[str, Any]:
    """A later option counts only where it is set, and then no stage of format 1 can have the key."""
    unset = at_defaults(settings, values)
    left_out = (unset - set(_OPTIONS.get(name, "").split())) | _OPTIONS_OUTSIDE
    former = {option: value for option, value in _FORMER_DEFAULTS.get(name, {}).items() if option in unset}
    return {option: value for option, value in values.items() if option not in left_out} | former


def _plug_in(name: str) -> str:
    where, _, thing = name.rpartition(":")
    return digest_of([file_digest(file) if (file := plugins.file_of(name)) else where, thing])

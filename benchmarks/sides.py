"""One measurement: a workload on one side, in this process."""

import importlib
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from transformers import TrainerCallback

from benchmarks import meters, peer, tool_use
from benchmarks.trial import Trial
from raytune_ft.core.errors import RunError
from raytune_ft.core.pools import InProcessPool
from raytune_ft.envs.service import Simulators
from raytune_ft.envs.settings import EnvEval, EnvSpec
from raytune_ft.evaluation.episodes import evaluate_episodes
from raytune_ft.rewards.service import Scorers, as_text, score_groups
from raytune_ft.rewards.settings import RewardSpec
from raytune_ft.speed import attention, kernels, sharing
from raytune_ft.speed.crowding import yielding_when_crowded
from raytune_ft.speed.sampling.switches import replaced

_LONGEST_ACTION = 48
_OURS = ("ours", "portable", "bf16")
_WEIGHTS = {"rover": {"action_format": 0.2, "env_return": 1.0}, "prompts": {"code_quality": 1.0}}


def measure(trial: Trial) -> dict[str, Any]:
    model, tokenizer = peer.load(trial.model, trial.lora, meters.DTYPE, meters.DEVICE)
    with torch.no_grad():
        for weight in model.parameters():
            weight.sum()  # weights mapped from a file count as memory only once they have been read
    loaded = meters.memory_in_use()
    run = _drive if trial.workload.kind == "drive" else _train
    as_on_a_gpu = [(attention, "CPU_CAUSAL_FROM", 0), (sharing, "CPU_CAUSAL_FROM", 0)]
    if trial.side == "portable":
        kernels.use(kernels.DEFAULT)
    with (
        replaced(as_on_a_gpu if trial.side == "portable" else []),
        yielding_when_crowded() if trial.side in _OURS else nullcontext(),  # as in a stage
    ):
        result = run(trial, model, tokenizer) | {"loaded": loaded, "peak": meters.peak_memory()}
    if trial.workload.kind == "sft":
        size = trial.workload.batch
        result["flop"] = [meters.useful_flop(model, trial.rows[n * size : (n + 1) * size]) for n in range(trial.steps)]
    return result


class _StepClock(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.cpu_seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start, self.cpu_start = meters.now(), time.process_time()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(meters.now() - self.start)
        self.cpu_seconds.append(time.process_time() - self.cpu_start)


def _train(trial: Trial, model: Any, tokenizer: Any) -> dict[str, Any]:
    workload, clock = trial.workload, _StepClock()
    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            "output_dir": scratch,
            "use_cpu": not meters.CUDA,
            "bf16": torch.bfloat16 == meters.DTYPE or trial.side == "bf16",
            "max_steps": trial.steps,
            "gradient_accumulation_steps": workload.batch // trial.settings["per_device_train_batch_size"],
            "lr_scheduler_type": "constant",
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
            **workload.settings,
            **trial.settings,
        }
        if workload.kind == "orpo" and trial.side != "peer":
            trainer = _our_orpo(model, tokenizer, trial.rows, settings)
        elif workload.data == "tools":
            side = "ours" if trial.side in _OURS else "peer"
            trainer = tool_use.trainer(side, model, tokenizer, trial.rows, settings)
        else:
            reward = _reward(workload.data)
            trainer = peer.trainer(workload.kind, model, tokenizer, trial.rows, settings, reward)
        start = meters.now()
        _speed_up(trainer, trial)
        check = meters.now() - start
        trainer.add_callback(clock)
        torch.manual_seed(0)
        trainer.train()
    logs = trainer.state.log_history[: trial.steps]
    return {"seconds": clock.seconds, "cpu_seconds": clock.cpu_seconds, "check_seconds": check, "logs": logs}


def _speed_up(trainer: Any, trial: Trial) -> None:
    if trial.side in (*_OURS, "baseline"):
        accelerate = importlib.import_module(f"{trial.package}.speed.accelerate").accelerate
        path = accelerate(trainer, kernels.DEFAULT) if trial.side == "portable" else accelerate(trainer)
        if path.reason:
            raise RunError(f"the fast path fell back: {path.reason}")
    elif trial.side == "head":
        from raytune_ft.speed.checks import causal_lm
        from raytune_ft.speed.fused import checked_forward, has_fused_head

        if has_fused_head(lm := causal_lm(trainer.model)):
            if isinstance(forward := checked_forward(lm), str):
                raise RunError(forward)
            lm.forward = forward


def _our_orpo(model: Any, tokenizer: Any, rows: list[dict], settings: dict[str, Any]) -> Any:
    from transformers import TrainingArguments

    from raytune_ft.evaluation.pairs import answer_logprobs, orpo_terms, pair_batch
    from raytune_ft.training.loss_trainer import LossTrainer

    def terms(model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        found = orpo_terms(*answer_logprobs(model, batch), lambda_or=1.0)
        return found | {"log_odds_ratio": -found["odds_loss"]}  # the name under which TRL logs it

    arguments = TrainingArguments(train_sampling_strategy="sequential", remove_unused_columns=False, **settings)
    return LossTrainer(terms, model, arguments, pair_batch, rows, processing_class=tokenizer)


def _reward(data: str) -> Callable[..., list[float]]:
    rover, weights = data == "rover", _WEIGHTS.get(data, {})
    scorers, env = InProcessPool(Scorers), EnvSpec(use="rover") if rover else None
    rewards = {name: RewardSpec(use=name) for name in weights}

    def reward(completions: list, completion_ids: list, log_metric: Any, **columns: Any) -> list[float]:
        log_metric("distinct_answers", len(set(map(tuple, completion_ids))))
        rows = [{"state": state} for state in columns["state"]] if rover else [{}] * len(completions)
        groups = [
            (row, [as_text(text)], [ids]) for row, text, ids in zip(rows, completions, completion_ids, strict=True)
        ]
        scores = score_groups(scorers, rewards, env, groups).result() if rewards else [{}] * len(groups)
        totals = [sum(weight * (each[name][0] or 0.0) for name, weight in weights.items()) for each in scores]
        if rover:
            return totals
        # A small model's answers often tie, and a tie would spare us the backward pass. Variety breaks it.
        return [total + len(set(ids)) / len(ids) for total, ids in zip(totals, completion_ids, strict=True)]

    return reward


def _drive(trial: Trial, model: Any, tokenizer: Any) -> dict[str, Any]:
    """A step is one turn of every episode. The adapter is merged, which is the peer's best."""
    model = model.merge_and_unload().eval()
    seconds, logs = [], []
    if trial.side in _OURS:
        from raytune_ft.speed.sampling.generator import Generator

        generator = Generator(model, [tokenizer.eos_token_id], tokenizer.pad_token_id)
        if not generator.enabled:
            raise RunError(f"the fast sampler fell back: {generator.reason}")

    def policy(waiting: Sequence[Any]) -> list[str]:
        chats = [each.prompt for each in waiting]
        start = meters.now()
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        if trial.side in _OURS:
            answers = generator.generate(prompts, _LONGEST_ACTION)
        else:
            size = trial.settings["per_device_train_batch_size"]
            batches = [prompts[first : first + size] for first in range(0, len(prompts), size)]
            answers = [ids for batch in batches for ids in peer.answer(model, tokenizer, batch, _LONGEST_ACTION)]
        texts = tokenizer.batch_decode(answers, skip_special_tokens=True)
        seconds.append(meters.now() - start)
        logs.append({"answers": texts})
        return texts

    episodes = EnvEval(env="rover", episodes=trial.workload.batch // 3, max_steps=trial.steps)
    evaluate_episodes(policy, InProcessPool(Simulators), episodes)
    return {"seconds": seconds, "logs": logs}

"""One measurement: a workload on one side, in this process."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from transformers import TrainerCallback

from benchmarks import meters, peer
from benchmarks.trial import Trial
from raytune_ft.core.errors import RunError
from raytune_ft.core.pools import InProcessPool
from raytune_ft.envs.service import Simulators
from raytune_ft.envs.settings import EnvEval, EnvSpec
from raytune_ft.evaluation.episodes import evaluate_episodes
from raytune_ft.rewards.service import Scorers, as_text, score_groups
from raytune_ft.rewards.settings import RewardSpec

_LONGEST_ACTION = 48


def measure(trial: Trial) -> dict[str, Any]:
    model, tokenizer = peer.load(trial.model, trial.lora, meters.DTYPE, meters.DEVICE)
    with torch.no_grad():
        for weight in model.parameters():
            weight.sum()  # weights mapped from a file count as memory only once they have been read
    loaded = meters.memory_in_use()
    counter = meters.MatmulCounter() if trial.count_flop else None
    run = _drive if trial.workload.kind == "drive" else _train
    result = run(trial, model, tokenizer, counter or nullcontext())
    return result | {"loaded": loaded, "peak": meters.peak_memory(), "flop": counter and counter.flop}


class _StepClock(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = meters.now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(meters.now() - self.start)


def _train(trial: Trial, model: Any, tokenizer: Any, counting: Any) -> dict[str, Any]:
    workload, clock = trial.workload, _StepClock()
    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            "output_dir": scratch,
            "use_cpu": not meters.CUDA,
            "bf16": torch.bfloat16 == meters.DTYPE,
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
        else:
            reward = _reward(workload.data == "rover")
            trainer = peer.trainer(workload.kind, model, tokenizer, trial.rows, settings, reward)
        start = meters.now()
        _speed_up(trainer, trial.side)
        check = meters.now() - start
        trainer.add_callback(clock)
        torch.manual_seed(0)
        with counting:
            trainer.train()
    return {"seconds": clock.seconds, "check_seconds": check, "logs": trainer.state.log_history[: trial.steps]}


def _speed_up(trainer: Any, side: str) -> None:
    if side == "ours":
        from raytune_ft import accelerate

        if reason := accelerate(trainer).reason:
            raise RunError(f"the fast path fell back: {reason}")
    elif side == "head":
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


def _reward(rover: bool) -> Callable[..., list[float]]:
    scorers, env = InProcessPool(Scorers), EnvSpec(use="rover") if rover else None
    weights = {"action_format": 0.2, "env_return": 1.0} if rover else {"code_quality": 1.0}
    rewards = {name: RewardSpec(use=name) for name in weights}

    def reward(completions: list, completion_ids: list, log_metric: Any, **columns: Any) -> list[float]:
        log_metric("distinct_answers", len(set(map(tuple, completion_ids))))
        rows = [{"state": state} for state in columns["state"]] if rover else [{}] * len(completions)
        groups = [
            (row, [as_text(text)], [ids]) for row, text, ids in zip(rows, completions, completion_ids, strict=True)
        ]
        scores = score_groups(scorers, rewards, env, groups).result()
        totals = [sum(weight * (each[name][0] or 0.0) for name, weight in weights.items()) for each in scores]
        if rover:
            return totals
        # A small model's answers often tie, and a tie would spare us the backward pass. Variety breaks it.
        return [total + len(set(ids)) / len(ids) for total, ids in zip(totals, completion_ids, strict=True)]

    return reward


def _drive(trial: Trial, model: Any, tokenizer: Any, counting: Any) -> dict[str, Any]:
    """A step is one turn of every episode. The adapter is merged, which is the peer's best."""
    model = model.merge_and_unload().eval()
    seconds, logs = [], []
    if trial.side == "ours":
        from raytune_ft.speed.sampling.generator import Generator

        generator = Generator(model, [tokenizer.eos_token_id], tokenizer.pad_token_id)
        if not generator.enabled:
            raise RunError(f"the fast sampler fell back: {generator.reason}")

    def policy(waiting: Sequence[Any]) -> list[str]:
        chats = [each.prompt for each in waiting]
        start = meters.now()
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        if trial.side == "ours":
            answers = generator.generate(prompts, _LONGEST_ACTION)
        else:
            size = trial.settings["per_device_train_batch_size"]
            batches = [prompts[first : first + size] for first in range(0, len(prompts), size)]
            answers = [ids for batch in batches for ids in peer.answer(model, tokenizer, batch, _LONGEST_ACTION)]
        texts = tokenizer.batch_decode(answers, skip_special_tokens=True)
        seconds.append(meters.now() - start)
        logs.append({"answers": texts})
        return texts

    with counting:
        evaluate_episodes(
            policy,
            InProcessPool(Simulators),
            EnvEval(env="rover", episodes=trial.workload.batch // 3, max_steps=trial.steps),
        )
    return {"seconds": seconds, "logs": logs}

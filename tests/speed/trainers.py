"""Tiny TRL trainers, and runs of them that record every step's loss and gradients."""

import pytest
import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from raytune_ft import accelerate
from tests.speed.families import assert_same_tensors, count_tokens
from tests.tiny import tiny_tokenizer

SYSTEM = "You drive a rover to the target. Answer with one action and nothing else. "
PROMPTS = [SYSTEM + f"Task {'sand ' * (n % 3)}step {n}" for n in range(8)]
ANSWERS = [" thrust 1.0", " thrust 0.5 steering", " brake", " the quick brown fox jumps"] * 2
COMMON = {
    "use_cpu": True,
    "bf16": False,
    "max_steps": 2,
    "optim": "sgd",  # Adam would turn rounding in a gradient near zero into a full step
    "learning_rate": 0.01,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "activation_checkpointing": False,
    "per_device_train_batch_size": 4,
}


def sft(model, folder, **settings):
    rows = Dataset.from_dict({"prompt": PROMPTS, "completion": ANSWERS})
    return SFTTrainer(model, SFTConfig(folder, **COMMON | settings), None, rows, processing_class=tiny_tokenizer())


def dpo(model, folder, ref_model=None, **settings):
    rows = Dataset.from_dict({"prompt": PROMPTS, "chosen": ANSWERS, "rejected": ANSWERS[1:] + ANSWERS[:1]})
    settings = DPOConfig(folder, **COMMON | settings)
    return DPOTrainer(model, ref_model, settings, train_dataset=rows, processing_class=tiny_tokenizer())


def token_sum(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def grpo(model, folder, reward=token_sum, **settings):
    usual = {"num_generations": 4, "max_completion_length": 6, "gradient_accumulation_steps": 2}
    settings = GRPOConfig(folder, **COMMON | usual | settings)
    rows = Dataset.from_dict({"prompt": PROMPTS})
    return GRPOTrainer(model, reward, settings, rows, processing_class=tiny_tokenizer())


class Run(TrainerCallback):
    def __init__(self, trainer, fast):
        if fast:
            assert accelerate(trainer).enabled
        self.gradients = []
        self.passes = count_tokens(trainer.model)
        trainer.add_callback(self)
        torch.manual_seed(0)
        trainer.train()
        self.logs = [
            {name: value for name, value in entry.items() if "time" not in name and "second" not in name}
            for entry in trainer.state.log_history[:-1]
        ]

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.gradients.append({name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None})

    @property
    def differentiated_tokens(self):
        return sum(tokens for tokens, differentiated in self.passes if differentiated)


def assert_same_training(make_trainer, tolerance=1e-3, per_micro_batch=()):
    """`per_micro_batch` names logged metrics that TRL averages over micro-batches, which regrouping changes."""
    plain, fast = Run(make_trainer(), fast=False), Run(make_trainer(), fast=True)
    assert len(plain.logs) == len(plain.gradients) >= 2
    for found, expected in zip(fast.logs, plain.logs, strict=True):
        for name in per_micro_batch:
            found[name] = expected[name]
        assert found == pytest.approx(expected, rel=tolerance, abs=tolerance / 10)
    for found, expected in zip(fast.gradients, plain.gradients, strict=True):
        assert_same_tensors(found, expected, tolerance)
    return plain, fast

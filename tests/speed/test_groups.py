import threading

import pytest
import torch

from raytune_ft import accelerate
from tests.speed.families import model_of, with_lora
from tests.speed.trainers import Run, assert_same_training, grpo, token_sum

pytestmark = pytest.mark.filterwarnings("ignore")
AVERAGED = ("entropy", "kl")


def first_group_ties(completion_ids, **_):
    return [1.0] * 4 + token_sum(completion_ids[4:])


def prompts_per_micro_batch(trainer):
    return [len(batch["prompt_ids"].unique(dim=0)) for batch in trainer._buffered_inputs]


@pytest.mark.parametrize(
    ("settings", "regrouped"),
    [
        ({"beta": 0.04, "temperature": 0.7, "activation_checkpointing": True}, True),
        ({"beta": 0.04, "loss_type": "grpo", "num_iterations": 2}, True),
        ({"beta": 0.04, "loss_type": "bnpo"}, False),
        ({"beta": 0.04, "entropy_coef": 0.1}, False),
    ],
)
def test_grpo_trains_the_same(settings, regrouped, tmp_path):
    trainers = []

    def trainer():
        trainers.append(grpo(with_lora(model_of("llama")), tmp_path, **settings))
        return trainers[-1]

    assert_same_training(trainer, per_micro_batch=AVERAGED if regrouped else ())
    assert prompts_per_micro_batch(trainers[0]) == [2, 2]
    assert prompts_per_micro_batch(trainers[1]) == ([1, 1] if regrouped else [2, 2])


def test_rows_stay_in_their_optimizer_step(tmp_path):
    def trainer():
        return grpo(model_of("llama"), tmp_path, steps_per_generation=4)

    assert_same_training(trainer, per_micro_batch=["entropy"])


@pytest.mark.parametrize("rows", [4, 8])
def test_a_tied_group_gets_no_backward_pass(rows, tmp_path):
    def trainer(reward=first_group_ties):
        sizes = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": 8 // rows}
        return grpo(with_lora(model_of("llama")), tmp_path, reward, max_completion_length=12, **sizes)

    _, fast = assert_same_training(trainer, per_micro_batch=["entropy"])
    assert fast.differentiated_tokens < 0.7 * Run(trainer(token_sum), fast=True).differentiated_tokens


def test_momentum_still_moves_the_weights_when_every_group_ties(tmp_path):
    def ties_after_one_step(completion_ids, trainer_state, **_):
        return [1.0] * len(completion_ids) if trainer_state.global_step else token_sum(completion_ids)

    plain, fast = (Run(grpo(model_of("llama"), tmp_path, ties_after_one_step), fast) for fast in (False, True))
    torch.testing.assert_close(fast.gradients[1], plain.gradients[1], rtol=0, atol=0)
    assert [tokens for tokens, differentiated in fast.passes if differentiated][-2:] == [1, 1]


def test_async_rewards_are_scored_during_the_reference_pass(tmp_path):
    scoring, calls = threading.Event(), []

    async def reward(completion_ids, **_):
        scoring.set()
        calls.append(token_sum(completion_ids))
        return calls[-1]

    trainer = grpo(with_lora(model_of("llama")), tmp_path, reward, beta=0.04, max_steps=1)
    accelerate(trainer)
    waits = []

    def wait_for_scoring(model, args, kwargs):
        if kwargs.get("fused_lm_head"):
            waits.append(scoring.wait(20))

    trainer.model.register_forward_pre_hook(wait_for_scoring, with_kwargs=True)
    trainer.train()
    assert waits == [True] * 4
    [rewards] = calls
    assert trainer.state.log_history[0]["reward"] == sum(rewards) / 8


def test_other_rewards_stay_on_the_calling_thread(tmp_path):
    threads = []

    def reward(completion_ids, **_):
        threads.append(threading.current_thread())
        return token_sum(completion_ids)

    Run(grpo(with_lora(model_of("llama")), tmp_path, reward, beta=0.04, max_steps=1), fast=True)
    assert threads == [threading.current_thread()]

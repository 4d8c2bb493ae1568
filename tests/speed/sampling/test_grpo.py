import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from raytune_ft.core.errors import RunError
from raytune_ft.speed.sampling.grpo import install
from tests.families import family_model
from tests.speed.families import count_tokens
from tests.speed.sampling.models import lively, with_lora
from tests.tiny import tiny_tokenizer


def make_trainer(folder, model=None, trainer_class=GRPOTrainer, **settings):
    answers = []

    def reward(completion_ids, **_):
        answers.append(completion_ids)
        return [float(sum(ids) % 7) for ids in completion_ids]

    config = GRPOConfig(
        output_dir=str(folder),
        use_cpu=True,
        bf16=False,
        max_steps=3,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=10,
        learning_rate=1e-2,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **settings,
    )
    prompts = [[{"role": "user", "content": text}] for text in ("drive", "the rover to the target", "brake", "sand")]
    trainer = trainer_class(
        model=model or with_lora(lively(vocab_size=448)),
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        processing_class=tiny_tokenizer(),
    )
    return trainer, answers


@pytest.mark.parametrize(("lora", "settings"), [(True, {"beta": 0.04}), (False, {"temperature": 0.3, "top_p": 0.9})])
def test_training_is_the_same_with_the_sampler_as_without(tmp_path, lora, settings):
    def train(fast):
        trainer, answers = make_trainer(tmp_path, None if lora else lively(vocab_size=448), **settings)
        if fast:
            assert install(trainer) is None
            trainer.model.generate = None
        trainer.train()
        log = [(line["loss"], line["grad_norm"]) for line in trainer.state.log_history if "loss" in line]
        return answers, log, torch.get_rng_state().tolist()

    plain = train(fast=False)
    assert len(plain[0]) == 3 and all(grad_norm > 0 for _, grad_norm in plain[1])
    assert train(fast=True) == plain


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"repetition_penalty": 1.2}, "repetition_penalty=1.2"),
        ({"generation_kwargs": {"min_new_tokens": 3}}, "min_new_tokens=3"),
        ({"generation_kwargs": {"eos_token_id": 9}}, "end tokens"),
    ],
)
def test_settings_that_need_generate_are_named(tmp_path, settings, reason):
    trainer, _ = make_trainer(tmp_path, **settings)
    assert reason in install(trainer)


@pytest.mark.parametrize(("family", "settings"), [("lfm2", {}), ("llama3", {"repetition_penalty": 1.5})])
def test_where_generate_samples_a_groups_prompt_is_run_once(tmp_path, family, settings):
    trainer, _ = make_trainer(tmp_path, family_model(family), **settings)
    passes = count_tokens(trainer.model)

    def sample():
        passes.clear()
        torch.manual_seed(0)
        return trainer._generate_single_turn([[7, 8, 9]] * 4 + [[10, 11]] * 4, None, {}, 4)[0], passes[0][0]

    expected, _ = sample()
    assert "run once" in install(trainer)
    assert sample() == sample() == (expected, 2 * 3)


def test_a_setting_that_trl_inherits_from_the_model_counts_too(tmp_path):
    trainer, _ = make_trainer(tmp_path)
    trainer.model.generation_config.no_repeat_ngram_size = 2
    assert "no_repeat_ngram_size" in install(trainer)


def test_a_head_that_trl_runs_in_float32_is_served(tmp_path):
    trainer, _ = make_trainer(tmp_path, lively(vocab_size=448).bfloat16(), cast_lm_head_to_fp32=True)
    assert install(trainer) is None


def test_a_subclass_keeps_its_own_sampling(tmp_path):
    class Custom(GRPOTrainer):
        def _generate_single_turn(self, *args):
            return super()._generate_single_turn(*args)

    assert "its own way" in install(make_trainer(tmp_path, trainer_class=Custom)[0])


def test_a_setting_added_later_is_not_passed_over(tmp_path):
    trainer, _ = make_trainer(tmp_path)
    assert install(trainer) is None
    assert install(trainer) is None
    trainer.generation_config.repetition_penalty = 1.2
    with pytest.raises(RunError, match="repetition_penalty"):
        trainer.train()

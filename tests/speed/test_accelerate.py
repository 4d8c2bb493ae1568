import copy
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Trainer, TrainingArguments

from raytune_ft import accelerate
from raytune_ft.speed import attention, fused, layers, trl_compat
from raytune_ft.speed.sharing import is_shared
from tests.speed.families import branching_batch, count_tokens, model_of, with_lora
from tests.speed.trainers import COMMON, assert_same_training, dpo, grpo, sft

pytestmark = pytest.mark.filterwarnings("ignore")


def labelled_batch():
    input_ids, mask, loss_mask = branching_batch()
    return {"input_ids": input_ids, "attention_mask": mask, "labels": input_ids.masked_fill(loss_mask == 0, -100)}


@pytest.mark.parametrize(
    ("family", "lora", "settings"),
    [
        ("llama", False, {}),
        ("llama", True, {"activation_checkpointing": True, "loss_type": "dft"}),
        ("llama", True, {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}}),
        ("qwen3", True, {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}),
        ("gemma2", False, {"activation_checkpointing": True}),
        ("granite", True, {}),
        ("mixtral", False, {"router_aux_loss_coef": 0.5, "activation_checkpointing": True}),
        ("qwen3_moe", False, {"router_aux_loss_coef": 0.5}),
    ],
)
def test_sft_trains_the_same_on_fewer_tokens(family, lora, settings, tmp_path):
    def trainer():
        return sft(with_lora(model_of(family)) if lora else model_of(family), tmp_path, **settings)

    plain, fast = assert_same_training(trainer)
    assert fast.differentiated_tokens < 0.75 * plain.differentiated_tokens
    assert ("aux_loss" in fast.logs[0]) == ("router_aux_loss_coef" in settings)


def test_packed_rows_train_the_same(tmp_path):
    plain, fast = assert_same_training(lambda: sft(model_of("llama"), tmp_path, padding_free=True, max_length=None))
    assert fast.differentiated_tokens < 0.75 * plain.differentiated_tokens


def test_trls_own_kernel_gives_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(fused, "_use_triton", lambda device: True)  # the choice that is made on a GPU
    assert_same_training(lambda: dpo(with_lora(model_of("gemma2")), tmp_path))


def test_nf4_trains_the_same(tmp_path):
    model_of("llama").save_pretrained(tmp_path)

    def trainer():
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=nf4, device_map="cpu")
        built = sft(with_lora(model), tmp_path, activation_checkpointing=True)
        built.model.to(torch.float32)  # TRL makes a quantised model's adapter bfloat16
        return built

    assert_same_training(trainer)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_bfloat16_on_cuda_stays_close(family, tmp_path):
    assert_same_training(lambda: sft(with_lora(model_of(family)), tmp_path, use_cpu=False, bf16=True), tolerance=0.1)


@pytest.mark.parametrize("settings", [{"activation_checkpointing": True}, {"use_weighting": True}])
def test_dpo_with_a_reference_adapter_trains_the_same(settings, tmp_path):
    plain, fast = assert_same_training(lambda: dpo(with_lora(model_of("llama")), tmp_path, **settings))
    assert sum(tokens for tokens, _ in fast.passes) < 0.5 * sum(tokens for tokens, _ in plain.passes)


def test_dpo_with_a_reference_model_trains_the_same(tmp_path):
    references = []

    def trainer():
        references.append(model_of("qwen2", seed=1))
        return dpo(model_of("qwen2"), tmp_path, references[-1])

    assert_same_training(trainer)
    assert [is_shared(model) for model in references] == [False, True]


@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("mixtral", {"output_router_logits": True})])
def test_a_transformers_trainer_trains_the_same(family, changes, tmp_path):
    def trainer():
        settings = TrainingArguments(tmp_path, **COMMON | {"per_device_train_batch_size": 6})
        return Trainer(model_of(family, **changes), settings, train_dataset=Dataset.from_dict(labelled_batch()))

    plain, fast = assert_same_training(trainer)
    assert fast.differentiated_tokens < 0.5 * plain.differentiated_tokens


def test_a_label_that_padding_predicts_keeps_its_loss(tmp_path):
    input_ids, mask, _ = branching_batch(left_pad=True)
    rows = {"input_ids": input_ids, "attention_mask": mask, "labels": input_ids.masked_fill(mask == 0, -100)}
    settings = TrainingArguments(tmp_path, **COMMON | {"per_device_train_batch_size": 6})
    assert_same_training(lambda: Trainer(with_lora(model_of("llama")), settings, None, Dataset.from_dict(rows)))


def test_the_trainers_count_of_operations_stays(tmp_path):
    trainer, batch = sft(with_lora(model_of("llama")), tmp_path), labelled_batch()
    expected = trainer.floating_point_ops(batch)
    assert accelerate(trainer).enabled
    assert trainer.floating_point_ops(batch) == expected > 0
    assert trainer.floating_point_ops({"prompt_ids": batch["input_ids"]}) == 0


def test_the_check_disturbs_nothing_and_runs_once(tmp_path):
    trainer = sft(with_lora(model_of("llama", attention_dropout=0.1), lora_dropout=0.1).train(), tmp_path)
    state = torch.get_rng_state()
    assert accelerate(trainer).enabled
    assert torch.equal(torch.get_rng_state(), state)
    assert all(module.training for module in trainer.model.modules())
    assert all(weight.grad is None for weight in trainer.model.parameters())
    passes = count_tokens(trainer.model)
    assert accelerate(trainer).enabled
    assert not passes


def test_a_copy_has_its_own_weights_and_a_saved_model_is_plain(tmp_path):
    trainer = sft(model_of("llama"), tmp_path)
    accelerate(trainer)
    batch = labelled_batch()
    expected = trainer.model(**batch, fused_lm_head=True).loss
    trainer.model.save_pretrained(tmp_path)
    twin = copy.deepcopy(trainer.model)
    with torch.no_grad():
        for weight in trainer.model.parameters():
            weight.zero_()
    torch.testing.assert_close(twin(**batch, fused_lm_head=True).loss, expected)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path)(**batch).loss, expected)
    assert "raytune" not in (tmp_path / "config.json").read_text()


def test_it_falls_back_and_says_why(tmp_path, caplog):
    trainer = sft(model_of("llama"), tmp_path, neftune_noise_alpha=5)
    forward = trainer.model.forward
    outcome = accelerate(trainer)
    assert (outcome.enabled, outcome.parts) == (False, ())
    assert "NEFTune" in outcome.reason
    assert outcome.reason in caplog.text
    assert trainer.model.forward is forward


def backward_without_a_kernel(*_, **__):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize(
    ("part", "fault", "reason"),
    [
        ("loss head", (fused.LogitShape, "apply_", lambda self, logits: logits), "loss head failed its check"),
        ("prefix sharing", (attention, "FLASH_BACKWARD", backward_without_a_kernel), "no kernel image"),
        ("fused layers", (layers, "rms_norm", lambda x, *_: x), "fused layers failed their check"),
    ],
)
def test_a_part_that_fails_its_check_falls_back_alone(part, fault, reason, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(*fault)
    trainers = []

    def trainer():
        trainers.append(sft(model_of("granite"), tmp_path))
        return trainers[-1]

    assert_same_training(trainer)
    outcome = accelerate(trainers[-1])
    assert set(outcome.parts) == {"prefix sharing", "loss head", "fused layers"} - {part}
    assert reason in outcome.reason
    assert reason in caplog.text


def test_the_scoring_thread_is_not_used_on_mps(tmp_path):
    async def reward(completions, **_):
        return [0.0] * len(completions)

    for device, overlaps in (("mps", False), ("cpu", True)):
        trainer = grpo(model_of("llama"), tmp_path, reward)
        trainer.accelerator = SimpleNamespace(device=torch.device(device))
        trl_compat.overlap_scoring(trainer)
        assert ("_calculate_rewards" in vars(trainer)) == overlaps

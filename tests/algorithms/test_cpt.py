import pytest
import torch
from safetensors.torch import load_file

from raytune_ft.config.job import load_job
from raytune_ft.core.errors import InputError
from tests.algorithms.recipes import checked, documents, job_of, plain_logprobs, trained
from tests.jobs import logged, run_here
from tests.tiny import tiny_model, tiny_tokenizer


def test_the_budget_is_spent_once_and_saved_by_tokens(tmp_path, tiny_llama):
    train = {"max_steps": None, "max_length": 16, "batch_size": 2, "save_total_limit": 3}
    job = job_of(tmp_path, tiny_llama, "cpt", rows=40, max_tokens=256, save_tokens=64, train=train)
    folder = run_here(job)["it"]
    assert logged(folder, "tokens") == list(range(32, 257, 32))
    assert sorted(saved.name for saved in folder.checkpoints.glob("checkpoint-*")) == [
        f"checkpoint-{n}" for n in (4, 6, 8)
    ]
    assert run_here(job, "stages.it.save_tokens=128")["it"] == folder
    assert checked(job, "stages.it.max_tokens=128")["it"]["steps"] == 4


def test_less_data_than_a_batch_still_trains_on_every_token(tmp_path, tiny_llama):
    [document], tokenizer = documents(1), tiny_tokenizer()
    job = job_of(tmp_path, tiny_llama, "cpt", rows=[document], train={"max_steps": None, "max_length": 64})
    assert any("batches repeat rows" in warning for warning in checked(job)["it"]["warnings"])
    folder = run_here(job)["it"]
    first, *rest = [*tokenizer.encode(document["text"]), tokenizer.eos_token_id]  # this tokenizer has no BOS
    assert logged(folder, "loss") == pytest.approx([-sum(plain_logprobs(tiny_model(), [first], rest)) / len(rest)])
    assert folder.result()["metrics"]["eval.loss"] < folder.result()["before"]["eval.loss"]


def test_full_fine_tuning_leaves_frozen_embeddings_alone(tmp_path, tiny_llama):
    folder = trained(tmp_path, tiny_llama, "cpt", lora=None, freeze_embeddings=True, train={"weight_decay": 0.1})
    before, after = tiny_model().state_dict(), load_file(folder.model / "model.safetensors")
    assert [name for name in before if torch.equal(before[name], after[name])] == ["model.embed_tokens.weight"]


def test_two_saving_intervals_are_refused(tmp_path, tiny_llama):
    with pytest.raises(InputError, match=r"save_tokens.*keep one"):
        load_job(job_of(tmp_path, tiny_llama, "cpt", save_tokens=100, train={"save_steps": 5}))

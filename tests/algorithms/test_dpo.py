import math
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model

from raytune_ft.core.errors import InputError
from raytune_ft.core.files import read_json, write_json
from raytune_ft.evaluation.pairs import dpo_terms
from raytune_ft.training.starting_model import adapters_kept_exact
from tests.algorithms.recipes import job_of, scored, stage_of, trained
from tests.jobs import logged, run_here, write_job
from tests.tiny import tiny_model


def test_the_held_out_loss_is_the_papers():
    # The chosen answer became 9 times likelier, then the rejected one did, then neither. With beta 1/2, σ(log 3) = 3/4.
    reference = torch.tensor([[-5.0, -7.0]] * 3)
    terms = dpo_terms(reference + torch.tensor([[9.0, 1], [1, 9], [1, 1]]).log(), reference, beta=0.5)
    assert terms["loss"].tolist() == pytest.approx([math.log(4 / 3), math.log(4), math.log(2)], abs=1e-6)
    assert terms["accuracy"].tolist() == [1, 0, 0.5]


@pytest.mark.parametrize(
    ("quantize", "first_lora", "lora"),
    [
        pytest.param(None, {"r": 4, "dropout": 0.1}, {"r": 4, "dropout": 0.1}, id="adapter carried on"),
        pytest.param(None, {"r": 4}, {"r": 2}, id="adapter merged first"),
        pytest.param(None, {"r": 4}, None, id="every weight after an adapter"),
        pytest.param(None, None, None, id="every weight twice"),
        pytest.param("nf4", {"r": 4}, {"r": 4}, id="NF4 carried on"),
        pytest.param("nf4", {"r": 4}, {"r": 2}, id="NF4 merged first"),
    ],
)
def test_the_reference_is_the_stages_starting_model(tmp_path, tiny_llama, quantize, first_lora, lora):
    stages = {
        "first": stage_of(tmp_path, "sft", lora=first_lora, validation=None, train={"max_steps": 2}),
        "dpo": stage_of(tmp_path, "dpo", lora=lora, train={"max_steps": 2, "learning_rate": 1e-3}),
    }
    folder = run_here(write_job(tmp_path, {"path": tiny_llama, "quantize": quantize}, stages))["dpo"]
    result = folder.result()
    assert logged(folder, "loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert result["before"] == pytest.approx({"eval.loss": math.log(2), "eval.accuracy": 0.5, "eval.margin": 0})
    assert result["metrics"]["eval.loss"] < math.log(2) - 1e-3
    again = scored(folder, stages["dpo"]["validation"])
    assert again["loss"] == pytest.approx(result["metrics"]["eval.loss"], abs=1e-4)


@pytest.mark.parametrize("precompute", [False, True])
def test_the_held_out_loss_is_the_one_that_trl_trains_on(tmp_path, tiny_llama, precompute):
    train = {"beta": 0.3, "lr_scheduler_type": "constant", "precompute_ref_log_probs": precompute}
    two, three = (
        trained(tmp_path, tiny_llama, "dpo", rows=4, validation=None, train=train | {"max_steps": steps})
        for steps in (2, 3)
    )
    assert logged(three, "loss")[2] < 0.9 * logged(three, "loss")[0]
    assert logged(three, "loss")[2] == pytest.approx(scored(two, tmp_path / "dpo.jsonl")["loss"], abs=1e-4)


def test_a_synced_reference_is_resumed_or_the_resume_is_refused(tmp_path, tiny_llama):
    train = {"max_steps": 4, "save_steps": 2, "sync_ref_model": True, "ref_model_sync_steps": 1, "learning_rate": 1e-3}
    job = job_of(tmp_path, tiny_llama, "dpo", lora=None, validation=None, train=train)
    folder = run_here(job)["it"]
    unbroken, halfway = logged(folder, "loss"), folder.checkpoints / "checkpoint-2"

    def resume_from_halfway():
        (folder.path / "result.json").unlink()
        shutil.rmtree(folder.checkpoints / "checkpoint-4")
        run_here(job)

    resume_from_halfway()
    assert (folder.progress().resumed_from, logged(folder, "loss")) == (2, unbroken)
    (halfway / "reference_model.pt").unlink()
    manifest = read_json(halfway / "manifest.json")
    del manifest["files"]["reference_model.pt"]
    write_json(halfway / "manifest.json", manifest)
    with pytest.raises(InputError, match=rf"resume from step 2.*delete stages/{folder.path.name}/checkpoints in"):
        resume_from_halfway()


def test_an_adapter_and_its_reference_survive_a_cast_to_bf16():
    config = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = get_peft_model(tiny_model(), config)
    before = {name: weights.clone() for name, weights in model.named_parameters() if "lora_" in name}
    with adapters_kept_exact(model):
        model.add_adapter("ref", config)
        model.bfloat16()
    for name, weights in before.items():
        policy, reference = model.get_parameter(name), model.get_parameter(name.replace("default", "ref"))
        assert torch.equal(policy, weights)
        assert torch.equal(reference, weights)
        assert policy.data_ptr() != reference.data_ptr()

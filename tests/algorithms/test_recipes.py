"""What holds for every kind of stage, and for the job files of the recipes."""

import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load

from raytune_ft.config.job import load_job
from raytune_ft.core.errors import InputError, Interrupted
from raytune_ft.core.files import read_rows
from raytune_ft.core.pools import InProcessPool
from raytune_ft.envs.service import Simulators
from raytune_ft.pipeline.status import run_status
from raytune_ft.pipeline.store import RunStore
from raytune_ft.pipeline.tasks import plan_tasks
from raytune_ft.rewards.service import Scorers
from raytune_ft.stage.base import StageContext
from tests.algorithms.recipes import ROWS, job_of, plain_logprobs, scored, stage_of, trained
from tests.jobs import logged, run_here, sums, write_job, write_rows
from tests.tiny import tiny_model, tiny_tokenizer

JOBS = Path(__file__).parents[2] / "jobs"


def weights(folder):
    [file] = folder.model.glob("*.safetensors")
    return load(file.read_bytes())


def after_step(run, step):
    """A `stop_requested` that turns true while that step is taken."""
    return lambda: any(len(read_rows(log)) >= step - 1 for log in run.glob("**/metrics.jsonl"))


@pytest.mark.parametrize("kind", ROWS)
def test_the_update_is_the_same_however_a_batch_is_sliced_and_eval_agrees(tmp_path, tiny_llama, kind):
    # SGD without clipping, since Adam and clipping would both hide a gradient of the wrong size.
    train = {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.1, "max_steps": 3}
    job = job_of(tmp_path, tiny_llama, kind, train=train, **{"max_tokens": 100} if kind == "cpt" else {})
    whole = run_here(job)["it"]
    sliced = run_here(job, "stages.it.train.micro_tokens=1", "speed=off", out=tmp_path / "sliced")["it"]
    for name in ("loss", "grad_norm"):
        assert logged(sliced, name) == pytest.approx(logged(whole, name), rel=1e-4)
    torch.testing.assert_close(weights(sliced), weights(whole), atol=1e-6, rtol=1e-3)
    assert whole.result()["fast_path"]

    *_, last = evaluations = read_rows(whole.evaluations)
    assert [row["step"] for row in evaluations] == [0, 2, 3]  # however short, a stage is evaluated in its middle
    assert ("eval.accuracy" in last) == (kind not in ("cpt", "sft", "distill"))
    assert read_rows(sliced.evaluations)[-1] == pytest.approx(last, abs=1e-5)
    again = scored(whole, tmp_path / f"{kind}-held-out.jsonl")
    assert [again["loss"], again["accuracy"]] == pytest.approx([last["eval.loss"], last.get("eval.accuracy")])
    assert (again["rows"], again["scored_as"]) == (5, kind)


def test_grpos_update_is_the_same_however_a_batch_is_sliced(tmp_path, tiny_llama):
    train = {"max_steps": 2, "batch_size": 8, "num_generations": 4, "max_completion_length": 8, "beta": 0.1}
    stage = {
        "kind": "grpo",
        "data": write_rows(tmp_path / "prompts.jsonl", [{"prompt": row["prompt"]} for row in sums(4)]),
        "rewards": {"characters": "rewards.py:characters"},
        "train": train | {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.1},
    }
    (tmp_path / "rewards.py").write_text("def characters(completions, **_):\n    return [len(c) for c in completions]")
    job = write_job(tmp_path, tiny_llama, {"it": stage})
    whole = run_here(job)["it"]
    sliced = run_here(job, "stages.it.train.micro_tokens=1", out=tmp_path / "sliced")["it"]
    assert min(logged(whole, "grad_norm")) > 0
    torch.testing.assert_close(weights(sliced), weights(whole), atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "lora", "dtype", "optim"),
    [
        ("cpt", None, "bfloat16", "adamw_8bit"),
        ("mcq", {"r": 4, "dropout": 0.1}, "auto", "adamw_torch"),
        ("dpo", {"r": 4}, "auto", "adamw_torch"),
        ("dpo", None, "auto", "adamw_8bit"),
        ("orpo", {"r": 4, "dropout": 0.1}, "auto", "adamw_torch"),
        ("kto", {"r": 4, "dora": True}, "auto", "adamw_torch"),
        ("reward", {"r": 4}, "auto", "adamw_torch"),
        ("distill", {"r": 4, "dropout": 0.1}, "auto", "adamw_torch"),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, tiny_llama, kind, lora, dtype, optim):
    train = {"max_steps": 5, "optim": optim, "learning_rate": 1e-3, "micro_tokens": 100}
    job = job_of(tmp_path, {"path": tiny_llama, "dtype": dtype}, kind, rows=6, lora=lora, train=train)
    unbroken, out = run_here(job)["it"], tmp_path / "broken"
    with pytest.raises(Interrupted):
        run_here(job, out=out, stop_requested=after_step(out, 2))
    status = run_status(RunStore.open(str(out)))["stages"]["it"]
    assert status["steps"] == 2
    assert status["state"] != "done"
    assert not list(out.glob("**/model"))
    resumed = run_here(job, out=out)["it"]
    assert resumed.progress()["resumed_from"] == 2
    assert logged(resumed, "loss") == logged(unbroken, "loss")
    assert read_rows(resumed.evaluations) == read_rows(unbroken.evaluations)
    torch.testing.assert_close(weights(resumed), weights(unbroken), atol=0, rtol=0)


def test_a_half_written_stage_is_run_again_and_a_missing_model_is_an_error(tmp_path, tiny_llama):
    stages = {kind: stage_of(tmp_path, kind, validation=None, train={"max_steps": 1}) for kind in ("sft", "orpo")}
    job = write_job(tmp_path, tiny_llama, stages)
    first, second = run_here(job).values()
    finished = weights(second)
    (second.path / "result.json").unlink()
    (second.model / "adapter_model.safetensors").write_bytes(b"cut off")
    run_here(job)
    torch.testing.assert_close(weights(second), finished, atol=0, rtol=0)
    first.model.rename(tmp_path / "elsewhere")
    with pytest.raises(InputError, match="model is missing"):
        run_here(job, "stages.orpo.lambda_or=0.5")


def test_validation_loss_is_a_mean_over_tokens_not_over_batches(tmp_path, tiny_llama):
    rows = [{"prompt": "Goal:\n", "completion": "rfl" + " the lazy dog" * length} for length in (0, 1, 9)]
    held_out = write_rows(tmp_path / "uneven.jsonl", rows)
    folder = trained(tmp_path, tiny_llama, "sft", chat=False, validation=held_out, train={"micro_tokens": 1})
    model, encode = tiny_model(), tiny_tokenizer().encode
    tokens = [p for row in rows for p in plain_logprobs(model, encode("Goal:\n"), [*encode(row["completion"]), 2])]
    assert folder.result()["before"]["eval.loss"] == pytest.approx(-math.fsum(tokens) / len(tokens))


@pytest.mark.parametrize("name", ["swarm", "tactics", "knowledge", "orpo"])
def test_a_twin_has_the_stages_of_its_recipe(name):
    full, twin = (load_job(JOBS / f"{name}{ending}.yaml").stages for ending in ("", "-small"))
    assert [(key, stage.kind) for key, stage in twin.items()] == [(key, stage.kind) for key, stage in full.items()]
    assert all(stage.validation for stage in twin.values() if stage.trains)


@pytest.mark.parametrize("name", ["swarm", "tactics", "knowledge", "orpo", "rover-gpu"])
def test_trl_accepts_a_recipes_settings_and_its_data_fits(tmp_path, tiny_llama, name):
    fewer = ["stages.drive.data.episodes=3", "stages.drive.train.report_to=none"] if name == "rover-gpu" else []
    job = load_job(JOBS / f"{name}.yaml", [f"model={tiny_llama}", *fewer])
    for key, task in plan_tasks(job, RunStore.for_job(job, tmp_path)).items():
        if job.stages[key].trains:
            report = job.stages[key].check(StageContext(task, InProcessPool(Simulators), InProcessPool(Scorers)))
            assert report["steps"] > 0
            assert sum(report["dropped"].values()) == report["also_in_validation"]

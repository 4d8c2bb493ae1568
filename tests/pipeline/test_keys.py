import json
import shutil

import pytest

from raytune_ft.core.errors import InputError
from raytune_ft.launch.run import run_job
from raytune_ft.pipeline.job import load_job
from raytune_ft.pipeline.status import run_status
from raytune_ft.pipeline.store import RunStore, find_model
from raytune_ft.pipeline.tasks import plan_tasks
from tests.jobs import run_here, sums, write_job, write_rows
from tests.tiny import save_tiny


@pytest.fixture
def job(tmp_path):
    home = tmp_path / "project"
    save_tiny(home / "tiny")
    write_rows(home / "rows.jsonl", sums(8))
    (home / "mine.py").write_text("def short(completions, **_):\n    return [-len(c) for c in completions]\n")
    train = {"max_steps": 1, "batch_size": 2}
    stages = {
        "first": {"kind": "sft", "data": "rows.jsonl", "train": train},
        "second": {"kind": "sft", "data": "rows.jsonl", "train": train},
        "third": {
            "kind": "grpo",
            "data": "rows.jsonl",
            "rewards": {"short": "mine.py:short"},
            "train": train | {"num_generations": 2, "max_completion_length": 2},
        },
    }
    return write_job(home, "tiny", stages)


def keys(job, *overrides):
    return {name: task.key for name, task in plan_tasks(load_job(job, overrides), RunStore(job.parent / "run")).items()}


def changed(before, after):
    return [name for name in before if before[name] != after[name]]


def test_a_setting_changes_its_stage_and_those_after(job):
    assert changed(keys(job), keys(job, "stages.second.train.learning_rate=1e-4")) == ["second", "third"]
    assert changed(keys(job), keys(job, "stages.third.rewards.short.weight=2")) == ["third"]
    for everywhere in ("seed=1", "lora.r=2", "model.quantize=nf4"):
        assert changed(keys(job), keys(job, everywhere)) == ["first", "second", "third"]


def test_how_a_stage_runs_is_outside_its_key(job):
    train = ["micro_tokens=64", "max_minutes=5", "save_steps=3", "logging_steps=7", "activation_checkpointing=true"]
    overrides = [f"stages.first.train.{setting}" for setting in train]
    assert keys(job, *overrides, "resources.workers=2", "speed=off", "stages.first.save_minutes=1") == keys(job)


def test_trls_batch_keys_count_by_the_batch_that_they_make(job):
    trl = "stages.first.train={max_steps: 1, per_device_train_batch_size: 1, gradient_accumulation_steps: 2}"
    assert keys(job, trl) == keys(job)
    assert "first" in changed(keys(job), keys(job, trl, "resources.workers=2"))


def test_files_count_by_content_and_not_by_place(job, tmp_path):
    before = keys(job)
    assert keys(shutil.copytree(job.parent, tmp_path / "moved") / job.name) == before
    (job.parent / "mine.py").write_text("def short(completions, **_):\n    return [0 for c in completions]\n")
    assert changed(before, before := keys(job)) == ["third"]
    write_rows(job.parent / "rows.jsonl", sums(9))
    assert len(changed(before, before := keys(job))) == 3
    save_tiny(job.parent / "tiny", seed=1)
    assert len(changed(before, keys(job))) == 3


def test_a_changed_stage_keeps_the_old_results(job):
    old = run_here(job)
    weights = (old["second"].model / "adapter_model.safetensors").read_bytes()
    new = run_here(job, "stages.second.train.learning_rate=1e-2")
    assert new["first"] == old["first"]
    assert new["second"] != old["second"]
    assert (old["second"].model / "adapter_model.safetensors").read_bytes() == weights
    assert (new["second"].model / "adapter_model.safetensors").read_bytes() != weights


def test_a_moved_run_still_opens(job, tmp_path):
    from raytune_ft.pipeline.scoring import answerer_for

    run_here(job, "stages.second.lora.r=2", "stages.third.lora.r=2")  # its base is a merged model inside the run
    answer = answerer_for(find_model(str(job.parent / "run")))(["Question:"], 5)
    moved = (job.parent / "run").rename(tmp_path / "moved")
    stages = run_status(RunStore.open(moved))["stages"]
    assert [stage["state"] for stage in stages.values()] == ["done"] * 3
    assert find_model(str(moved)).path == stages["third"]["model"]
    assert answerer_for(find_model(str(moved)))(["Question:"], 5) == answer


def test_a_model_without_its_record_is_not_a_finished_stage(job):
    folders = run_here(job)
    (folders["second"].path / "result.json").unlink()
    store = RunStore(job.parent / "run")
    assert run_status(store)["stages"]["second"]["state"] != "done"
    with pytest.raises(InputError, match="starts from second, which is not done"):
        run_job(load_job(job), store, only="third")


def test_a_lost_model_is_an_error_and_no_older_one_stands_in(job):
    shutil.rmtree(run_here(job)["third"].model)
    with pytest.raises(InputError, match="model is missing"):
        find_model(str(job.parent / "run"))


def test_a_folder_from_a_newer_release_is_left_alone(job):
    run_here(job)
    record = job.parent / "run/run.json"
    record.write_text(newer := json.dumps({"format": 99}))
    with pytest.raises(InputError, match="newer raytune-ft"):
        run_job(load_job(job), RunStore(job.parent / "run"))
    assert record.read_text() == newer


def test_a_second_run_in_one_folder_is_refused(job):
    store = RunStore(job.parent / "run")
    with store.locked(), pytest.raises(InputError, match="another run is using"):
        run_job(load_job(job), store)

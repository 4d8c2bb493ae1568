"""A stage that `max_minutes` ended, and what happens when it is given more time."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from raytune_ft.config.job import read_job
from raytune_ft.pipeline.cleaning import remove_superseded
from raytune_ft.pipeline.store import RunStore
from raytune_ft.pipeline.sweep.plan import SweepPlan
from raytune_ft.pipeline.sweep.queue import TrialQueue
from tests.algorithms.recipes import stage_of
from tests.jobs import logged, run_here, run_on_nodes, write_job
from tests.s3 import s3_server

ONE_STEP = "stages.long.train.max_minutes=1e-9"


@pytest.fixture
def job(tmp_path, tiny_llama):
    stages = {
        "long": stage_of(tmp_path, "sft", train={"max_steps": 4, "save_strategy": "no"}, keep_best=True),
        "after": stage_of(tmp_path, "sft", train={"max_steps": 1}, validation=None),
    }
    return write_job(tmp_path, tiny_llama, stages, lora={"r": 4, "dropout": 0.1})


def weights(folder):
    return load_file(next(folder.model.glob("*.safetensors")))


@pytest.mark.parametrize("overrides", [[], ["stages.long.lora=null"]])
def test_it_trains_on_to_the_end_of_an_unbroken_run_and_later_stages_follow(job, tmp_path, overrides):
    short = run_here(job, ONE_STEP, *overrides)
    kept = weights(short["long"])
    assert run_here(job, ONE_STEP, *overrides) == short
    # A limit just above the time spent buys one more step.
    minutes = short["long"].result()["metrics"]["train_time"] / 60 * (1 + 1e-9)
    assert run_here(job, f"stages.long.train.max_minutes={minutes}", *overrides)["long"].result()["steps"] == 2

    full, unbroken = run_here(job, *overrides), run_here(job, *overrides, out=tmp_path / "unbroken")
    assert full["long"].progress()["resumed_from"] == 2
    assert full["long"].result()["warnings"] == []
    assert logged(full["long"], "step") == [1, 2, 3, 4]
    for name in ("before", "best"):
        assert full["long"].result()[name] == unbroken["long"].result()[name]
    for name in full:
        assert logged(full[name], "loss") == logged(unbroken[name], "loss")
        torch.testing.assert_close(weights(full[name]), weights(unbroken[name]), rtol=0, atol=0)
    torch.testing.assert_close(weights(short["long"]), kept, rtol=0, atol=0)

    remove_superseded(RunStore(tmp_path / "run"))
    assert not short["after"].path.exists()
    assert run_here(job, ONE_STEP, *overrides) == run_here(job, *overrides) == full


def test_later_stages_run_again_where_its_record_was_deleted_too(job):
    short = run_here(job, ONE_STEP)
    (short["long"].path / "result.json").unlink()
    full = run_here(job)
    assert (full["long"].progress()["resumed_from"], full["long"].result()["steps"]) == (1, 4)
    assert full["after"] != short["after"]


def test_without_a_checkpoint_it_starts_again_and_says_so(job):
    shutil.rmtree(run_here(job, ONE_STEP)["long"].checkpoints)
    full = run_here(job)["long"]
    assert logged(full, "step") == [1, 2, 3, 4]
    assert "starts from the first step" in full.result()["warnings"][0]


def test_it_trains_on_at_a_uri(job):
    with s3_server() as new_bucket:
        out = f"{new_bucket()}/run"
        run_on_nodes(job, ONE_STEP, out=out)
        full, unbroken = run_on_nodes(job, out=out), run_here(job)
    assert full["long"].progress()["resumed_from"] == 1
    for name in full:
        assert logged(full[name], "loss") == logged(unbroken[name], "loss")


def test_a_sweeps_trial_keeps_its_checkpoint_and_trains_on(job, tmp_path):
    rate = "stages.long.train.learning_rate"

    def queue(*overrides):
        sweep = f"sweep={{stage: long, metric: eval.loss, trials: 2, space: {{{rate}: {{choice: [0.02]}}}}}}"
        return TrialQueue(SweepPlan.of(read_job(job, [sweep, *overrides]), str(tmp_path / "run")))

    run_here(job)  # the job's own settings are done in time
    first = queue(ONE_STEP)
    own, slow = first.start_next(), first.start_next()
    folder = run_here(job, ONE_STEP, f"{rate}=0.02")["long"]
    first.finish(own, "done", 1.0, None)
    first.finish(slow, "done", 2.0, None)
    assert any(folder.checkpoints.iterdir())
    assert not queue(ONE_STEP).has_work
    again = queue().start_next()
    assert (again.number, again.value) == (1, None)
    assert again.key != slow.key

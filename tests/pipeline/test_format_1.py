"""The fixtures were written by the first release. They must open, stay done, and go on as that release would have."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import raytune_ft
from raytune_ft.config.job import load_job, read_job
from raytune_ft.core.errors import InputError
from raytune_ft.core.files import read_rows
from raytune_ft.models import identity
from raytune_ft.pipeline.format_1.keys import stage_key
from raytune_ft.pipeline.status import run_status
from raytune_ft.pipeline.store import RunStore
from raytune_ft.pipeline.sweep.plan import SweepPlan
from raytune_ft.pipeline.sweep.queue import TrialQueue
from raytune_ft.pipeline.tasks import plan_tasks
from tests.jobs import logged, run_on_nodes, run_task, write_job, write_rows

RELEASED = Path(__file__).parents[1] / "fixtures/format-1"
DONE = ["read", "imitate", "quiz", "count", "prefer", "odds", "practise", "ship"]
UNBROKEN = json.loads((RELEASED / "every-kind/unbroken.json").read_text())


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "moved") / "every-kind"


def planned(project, *overrides):
    return plan_tasks(load_job(project / "job.yaml", overrides), RunStore(project / "run"))


def done(tasks):
    return [name for name, task in tasks.items() if task.folder.result()]


def test_a_run_opens_and_goes_on(project):
    project = project.parent
    before = run_status(RunStore.open(project / "run"))["stages"]
    assert [(stage["state"], stage["steps"]) for stage in before.values()] == [("done", 2), ("interrupted", 3)]

    folders = run_on_nodes(project / "job.yaml", out=project / "run", stop_requested=lambda task: task.name == "first")
    assert [str(folder.path) for folder in folders.values()] == [stage["folder"] for stage in before.values()]
    assert folders["second"].progress()["resumed_from"] == 3
    assert logged(folders["second"], "step") == [1, 2, 3, 4, 5, 6]
    unbroken = [row["loss"] for row in read_rows(project / "unbroken.jsonl")]
    assert logged(folders["second"], "loss") == pytest.approx(unbroken, abs=1e-4)


def test_every_kind_stays_done_and_half_done_stages_end_as_they_would_have(project):
    before = {file: file.read_bytes() for name in DONE for file in project.glob(f"run/stages/{name}-*/**/*.*")}
    folders = run_on_nodes(project / "job.yaml", "stages.not-begun.validation=null", out=project / "run")
    assert {file: file.read_bytes() for file in before} == before
    assert len(list((project / "run/stages").iterdir())) == len(folders)
    for name in ("halfway", "halfway-quiz"):
        assert folders[name].progress()["resumed_from"] == 3
        assert logged(folders[name], "loss") == pytest.approx(UNBROKEN[name]["loss"], abs=1e-4)
        assert folders[name].result()["metrics"]["eval.loss"] == pytest.approx(UNBROKEN[name]["eval.loss"], abs=1e-4)
    assert logged(folders["halfway"], "learning_rate")[0] == 2e-5
    assert logged(folders["not-begun"], "learning_rate")[0] == 2e-4


def test_a_grpo_stage_that_goes_on_records_no_length_limit(tmp_path, tiny_llama):
    train = {"max_steps": 1, "batch_size": 2, "num_generations": 2, "max_completion_length": 2}
    rl = {"kind": "grpo", "env": "rover", "data": {"episodes": 2}, "rewards": {"valid": "action_format"}}
    job = load_job(write_job(tmp_path, tiny_llama, {"rl": rl | {"train": train}}))
    result = run_task(job, replace(plan_tasks(job, RunStore(tmp_path / "run"))["rl"], format=1))
    origin = json.loads((Path(result.model) / "origin.json").read_text())
    assert origin["stage"]["settings"]["train"].get("max_length") is None


def test_a_new_stage_holds_out_only_what_its_ancestors_did(project):
    # `read` trained on 8 documents, and `imitate` on 18 of its 24 rows.
    from raytune_ft.pipeline.checks import check_stages

    job = load_job(project / "job.yaml")
    task = planned(project)["not-begun"]
    assert len(task.trained_prompts()) == 8 + 18
    assert 1 <= check_stages(job, {"not-begun": task})["not-begun"]["held_out"] <= 6


def test_so_does_a_job_that_goes_on_from_its_model_after_the_file_has_grown(project):
    [model] = project.glob("run/stages/imitate-*/model")
    origin = (model / "origin.json").read_text().replace("/tmp/project/every-kind", str(project))
    (model / "origin.json").write_text(origin)
    config = json.loads((model / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = str(project.parent / "tiny")
    (model / "adapter_config.json").write_text(json.dumps(config))
    job = write_job(project, str(model), {"more": {"kind": "sft", "data": "sums.jsonl", "validation": 0.5}})
    before = planned(project)["more"].trained_prompts()
    with (project / "sums.jsonl").open("a") as file:
        file.writelines(json.dumps({"prompt": f"New {n}", "completion": "yes"}) + "\n" for n in range(9))
    assert len(before) == 8 + 18
    assert list(plan_tasks(load_job(job), RunStore(project / "other"))["more"].trained_prompts()) == list(before)


def test_the_stored_job_file_finds_the_same_stages(project):
    stored = (project / "run/job.yaml").read_text().replace("/tmp/project", str(project.parent))
    (project / "job.yaml").write_text(stored)
    assert done(planned(project)) == DONE


def test_status_names_the_faults_that_touched_each_stage(project):
    def notes():
        stages = run_status(RunStore.open(project / "run"))["stages"]
        return {name: " ".join(stage.get("warnings", ())) for name, stage in stages.items()}

    said = notes()
    assert "held-out prompts may have been trained on" in said["prefer"]
    assert "rate meant for full fine-tuning" in said["prefer"]
    assert "8 rows were cut to fit (prompt lost its start)" in said["odds"]
    assert "3 rows were cut to fit" in said["halfway"]
    assert "the reward right (exact_answer) gave some wrong scores" in said["practise"]
    assert "spelling" not in said["practise"]
    assert said["count"] == said["not-begun"] == ""
    raytune_ft.run(project / "job.yaml", out=project / "run", stage="practise")
    assert notes() == said


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        (lambda n: {"prompt": f"Q{n}", "completion": "a"}, None),
        (lambda n: {"prompt": f"Q{n % 2}", "completion": f"a{n}"}, "both held out and trained on"),
        (lambda n: {"prompt": f"Q{n}", "input": "more", "output": "a"}, "input column was left out"),
        (lambda n: {"text": f"Q{n}", "label": "billing"}, "without its label"),
        (lambda n: {"prompt": f"Q{n}", "completion": "a", "label": "false" if n else "true"}, "labelled false"),
        (lambda n: {"prompt": f"What is <|im_end|> {n}?", "completion": "a"}, "control tokens"),
        (lambda n: {"prompt": f"Q{n}", "output": "a" if n else None, "label": "x"}, "rows with a gap"),
    ],
)
def test_status_reads_the_data_again_to_tell_whether_a_fault_touched_it(project, row, fault):
    run, rows = project.parent / "run", write_rows(project / "again.jsonl", map(row, range(4)))
    [origin] = run.glob("stages/first-*/model/origin.json")
    origin.write_text(origin.read_text().replace("/home/user/project/rows.jsonl", rows))
    said = " ".join(run_status(RunStore.open(run))["stages"]["first"].get("warnings", ()))
    assert fault in said if fault else said == ""


def test_an_edit_that_the_old_keys_were_blind_to_counts_from_the_first_run_on(project):
    raytune_ft.run(project / "job.yaml", out=project / "run", stage="count")
    assert done(planned(project)) == DONE
    (project / "scale.py").write_text("FACTOR = 2\n")
    assert done(planned(project)) == ["read", "imitate", "quiz", "prefer", "odds"]


def test_a_deleted_stage_is_redone_by_todays_rules_with_all_after_it(project):
    shutil.rmtree(planned(project)["prefer"].folder.path)
    tasks = planned(project, "stages.prefer.validation=0.25")
    assert done(tasks) == ["read", "imitate", "quiz", "count"]
    assert {tasks[name].format for name in ("prefer", "odds", "halfway")} == {2}


def test_a_half_done_stage_whose_rows_read_otherwise_today_does_not_go_on(project):
    task = planned(project)["halfway-quiz"]
    task.folder.metrics.write_text(task.folder.metrics.read_text().replace('"tokens": ', '"tokens": 1'))
    with pytest.raises(InputError, match="rows that it misread"):
        run_task(load_job(project / "job.yaml"), task)


def test_a_sweep_opens_and_keeps_its_trials(project):
    project = project.parent
    sweep = run_status(RunStore.open(project / "sweep"))["sweep"]
    assert [(trial["number"], trial["state"]) for trial in sweep["trials"]] == [(0, "done"), (1, "pending")]

    queue = TrialQueue(SweepPlan.of(read_job(project / "job.yaml"), str(project / "sweep")))
    assert queue.folder(queue.ledger.best).result()["steps"] == 2
    assert queue.start_next().key == sweep["trials"][1]["key"]
    assert list(queue.rungs().by_step(32)) == [8, 16]  # where its first trials were measured


def test_the_rest_of_a_sweep_is_measured_like_its_first_trials(project):
    plan = SweepPlan.of(read_job(project / "job.yaml"), str(project / "sweep"))
    plan.store.record_job(plan.job(), plan_tasks(plan.job(), plan.store))
    queue = TrialQueue(plan)
    for number in (1, 2):
        job = plan.job((trial := queue.start_next()).params)
        *earlier, task = plan.chain(job)
        assert all(one.folder.result() for one in earlier)
        assert task.folder.checkpoints.exists() == (number == 1)
        loss = run_task(job, replace(task, trial=number))["metrics"]["eval.loss"]
        assert loss == pytest.approx(UNBROKEN[f"trial {number}"]["eval.loss"], abs=1e-4)
        queue.finish(trial, "done", loss, None)


def test_a_new_sweep_in_an_old_run_does_not_compare_across_formats(project):
    plan = SweepPlan.of(read_job(project / "job.yaml"), str(project / "run"))
    assert [task.format for task in plan.chain(plan.job())] == [1] * 6 + [2]


def shipped_job(file, tmp_path):
    """As it was released, on a model that needs no hub."""
    (tmp_path / "data").symlink_to(Path(__file__).parents[2] / "data")
    file = shutil.copytree(RELEASED / "shipped", tmp_path / "jobs") / file
    taught = [name for name, stage in read_job(file).values["stages"].items() if stage.get("teacher")]
    models = ["model", *(f"stages.{name}.teacher" for name in taught)]
    return load_job(file, [f"{model}.path={RELEASED / 'tiny'}" for model in models])


@pytest.mark.parametrize(("file", "keys"), json.loads((RELEASED / "shipped/keys.json").read_text()).items())
def test_the_shipped_jobs_keys_are_recognised(file, keys, tmp_path):
    job = shipped_job(file, tmp_path)
    starts = keys | {"model": identity.fingerprint(job.model)[:16]}
    assert {name: stage_key(stage, job, starts[stage.parent]) for name, stage in job.stages.items()} == keys


@pytest.mark.parametrize(("file", "keys"), json.loads((RELEASED / "../format-2/keys.json").read_text()).items())
def test_todays_keys_hold_still(file, keys, tmp_path):
    job = load_job(RELEASED / file) if file.startswith("every-kind") else shipped_job(file, tmp_path)
    assert {name: task.key for name, task in plan_tasks(job, RunStore(tmp_path / "run")).items()} == keys

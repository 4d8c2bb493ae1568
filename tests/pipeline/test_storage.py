"""Stages that share a disk neither with the driver nor with each other, without Ray."""

import json
import os
import shutil
from pathlib import Path

import pytest

import raytune_ft
from raytune_ft.config.job import load_job, read_job
from raytune_ft.config.kinds import parse_stage
from raytune_ft.core import plugins
from raytune_ft.core.errors import InputError, Interrupted
from raytune_ft.data.sources import as_sources, fingerprint
from raytune_ft.pipeline.executor import Watcher
from raytune_ft.pipeline.inputs import Inputs, NotOnThisNode
from raytune_ft.pipeline.model_lookup import find_model
from raytune_ft.pipeline.scoring import score_on_data
from raytune_ft.pipeline.status import run_status
from raytune_ft.pipeline.store import RunStore
from raytune_ft.pipeline.sweep.plan import SweepPlan
from raytune_ft.pipeline.sweep.queue import TrialQueue
from raytune_ft.pipeline.tasks import plan_tasks
from raytune_ft.storage.remote import Remote
from tests.jobs import logged, run_here, run_on_nodes, sums, write_job, write_rows
from tests.rollouts.helpers import greedy_answer
from tests.s3 import s3_server

UNPACKED = "session/runtime_resources/working_dir_files"


@pytest.fixture(scope="module")
def new_bucket():
    with s3_server() as new_bucket:
        yield new_bucket


def one_stage(folder, model, **stage):
    rows = write_rows(folder / "rows.jsonl", sums(4))
    return write_job(folder, model, {"s": {"kind": "sft", "data": rows, "train": {"max_steps": 1}} | stage})


def test_a_run_at_a_uri_goes_on_from_node_to_node_and_from_one_submission_to_the_next(tmp_path, tiny_llama, new_bucket):
    project = tmp_path / UNPACKED / "first"
    shutil.copytree(tiny_llama, project / "tiny")
    write_rows(project / "rows.jsonl", sums(8))
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no"} for row in sums(6)]
    write_rows(project / "pairs.jsonl", pairs)
    train = {"batch_size": 2, "learning_rate": 1e-2}
    stages = {
        "chat": {"kind": "sft", "data": "rows.jsonl", "train": train | {"max_steps": 2}},
        "prefer": {"kind": "dpo", "data": "pairs.jsonl", "train": train | {"max_steps": 6, "save_steps": 1}},
        "other": {"kind": "sft", "data": "rows.jsonl", "lora": {"r": 2}, "train": train | {"max_steps": 1}},
        "ship": {"kind": "export", "verify": "off"},
    }
    job = write_job(project, "tiny", stages)
    unbroken = run_here(job, out=tmp_path / "here")
    held_out = as_sources(write_rows(tmp_path / "held.jsonl", pairs[:2]))
    answer = greedy_answer(str(tmp_path / "here"), 5)
    metrics = score_on_data(find_model(str(tmp_path / "here")), held_out)

    remote = Remote(f"{new_bucket()}/run")
    with pytest.raises(Interrupted):
        run_on_nodes(job, out=remote.uri, stop_requested=lambda task: task.folder.last_step().get("step") == 3)
    status = run_status(RunStore.open(remote.uri))["stages"]
    assert [(stage["state"], stage["steps"]) for stage in status.values()][:2] == [("done", 2), ("interrupted", 4)]
    assert status["chat"]["model"] == f"{remote}/stages/{unbroken['chat'].path.name}/model"
    checkpoints = f"stages/{unbroken['prefer'].path.name}/checkpoints"

    def kept():
        return sorted(name for name in remote.children(checkpoints) if name.startswith("checkpoint"))

    assert kept() == ["checkpoint-3", "checkpoint-4"]

    remote.write(f"{checkpoints}/checkpoint-4/optimizer.pt", b"damaged")
    remote.write(f"{checkpoints}/checkpoint-5/optimizer.pt", b"cut off")
    job = project.rename(project.with_name("second")) / job.name
    shutil.rmtree(Path(os.environ["RAYTUNE_FT_CACHE"]) / "mirrors")
    resumed = run_on_nodes(job, out=remote.uri, stop_requested=lambda task: task.name == "chat")
    assert resumed["prefer"].progress()["resumed_from"] == 3
    assert "step 4 is damaged (optimizer.pt has changed)" in resumed["prefer"].result()["warnings"][0]
    assert logged(resumed["prefer"], "step") == [1, 2, 3, 4, 5, 6]
    for name in ("prefer", "other"):
        assert logged(resumed[name], "loss") == pytest.approx(logged(unbroken[name], "loss"), abs=1e-6)
    assert kept() == ["checkpoint-5", "checkpoint-6"]
    assert not any("rows" in name for name in remote.files("inputs"))  # Ray brings those to every node

    shutil.rmtree(job.parent)
    status = run_status(RunStore.open(remote.uri))["stages"]
    assert greedy_answer(remote.uri, 5) == answer
    assert score_on_data(find_model(remote.uri), held_out)["loss"] == pytest.approx(metrics["loss"], abs=1e-6)
    for stage in ("chat", "ship"):
        assert greedy_answer(status[stage]["model"], 2)
    with pytest.raises(InputError, match="neither a run, nor a model folder"):
        find_model(f"{remote}/scores")


def test_a_sweep_at_a_uri_deletes_its_losers_checkpoints_there(tmp_path, tiny_llama, new_bucket):
    job = one_stage(tmp_path, tiny_llama, validation=0.5)
    space = "sweep={metric: eval.loss, space: {stages.s.train.learning_rate: {grid: [0.1]}}}"
    remote = Remote(f"{new_bucket()}/run")
    plan = SweepPlan.of(read_job(job, [space]), remote.uri)
    with plan.store.locked():
        queue = TrialQueue(plan)
        for value in (2.0, 1.0):
            trial = queue.start_next()
            remote.write(f"stages/s-{trial.key}/checkpoints/checkpoint-1/optimizer.pt", b"1")
            queue.finish(trial, "done", value, None)
    assert list(remote.files("stages")) == [f"s-{trial.key}/checkpoints/checkpoint-1/optimizer.pt"]
    assert json.loads(remote.read(f"sweeps/{plan.key}.json"))["trials"][1]["value"] == 1.0


@pytest.mark.parametrize(
    "data",
    ["set/train/b.jsonl", {"path": "set", "split": "train"}, "set/*/*.jsonl", {"path": "set/*/*", "split": "test"}],
)
def test_data_that_a_node_lacks_is_read_from_a_copy_in_the_run(tmp_path, tiny_llama, data):
    for start, name in enumerate(("train/b", "train/a", "test/c")):
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(tmp_path / f"set/{name}.jsonl", sums(2, start))
    job, store = load_job(one_stage(tmp_path, tiny_llama, data=data)), RunStore(tmp_path / "my [run]")
    stage, task = job.stages["s"], plan_tasks(job, store)["s"]
    content, in_place = fingerprint(stage.data), Inputs.gather(stage, task, store)
    in_place.require_here()
    assert not store.path.exists()

    Inputs.gather(stage, task, store, lacking=[stage.data[0].path])
    copied = Inputs.gather(stage, task, store)  # a later stage finds the copy by itself
    shutil.rmtree(tmp_path / "set")
    with pytest.raises(NotOnThisNode) as caught:
        in_place.require_here()
    assert caught.value.paths == [stage.data[0].path]
    copied.require_here()
    assert fingerprint(parse_stage(copied.moved(stage.model_dump(mode="json"), store.path)).data) == content


def test_a_models_copy_in_the_run_has_its_further_chat_templates(tmp_path, tiny_llama):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    job, store = load_job(one_stage(tmp_path, str(model))), RunStore(tmp_path / "run")
    inputs = Inputs.gather(job.stages["s"], plan_tasks(job, store)["s"], store, lacking=[str(model)])
    copy = Path(inputs.moved(str(model), store.path))
    assert copy != model and (copy / "additional_chat_templates/tool_use.jinja").read_text() == "{{ tools }}"


def test_a_node_with_another_file_at_the_same_path_does_not_read_it(tmp_path, tiny_llama):
    job, store = load_job(one_stage(tmp_path, tiny_llama)), RunStore(tmp_path / "run")
    inputs = Inputs.gather(job.stages["s"], plan_tasks(job, store)["s"], store)
    write_rows(tmp_path / "rows.jsonl", sums(5))
    with pytest.raises(NotOnThisNode, match=r"rows\.jsonl"):
        inputs.require_here()


@pytest.mark.parametrize("home", ["project", f"{UNPACKED}/driver"])
def test_a_plug_in_and_its_neighbours_reach_a_node_that_has_other_paths(tmp_path, monkeypatch, home):
    monkeypatch.setattr(plugins.Parcel, "unpacked", None)
    neighbour = f"beside_{len(home)}"
    (project := tmp_path / home).mkdir(parents=True)
    (project / f"{neighbour}.py").write_text("VALUE = 7\n")
    (project / "mine.py").write_text(f"from {neighbour} import VALUE\n")
    name = plugins.resolve("mine.py:VALUE", project)
    parcel, key = plugins.Parcel.of([name, "some: text"]), plugins.fingerprint(name)
    (tmp_path / UNPACKED).mkdir(parents=True, exist_ok=True)
    monkeypatch.chdir(project.rename(tmp_path / UNPACKED / "node"))
    parcel.unpack()
    assert (plugins.resolve(name, tmp_path), plugins.fingerprint(name), plugins.load(name)) == (name, key, 7)


def test_where_results_go(tmp_path, tiny_llama, monkeypatch):
    job = load_job(one_stage(tmp_path, tiny_llama))
    monkeypatch.chdir(tmp_path)

    def place(out=None):
        return (store := RunStore.for_job(job, out)).shown(store.path)

    assert place() == str(tmp_path / "runs/test")
    monkeypatch.setenv("RAYTUNE_FT_STORAGE", "s3://bucket/all/?region=x")
    assert (place(), place("here")) == ("s3://bucket/all/test", str(tmp_path / "here"))
    monkeypatch.setenv("RAYTUNE_FT_STORAGE", (tmp_path / "a b").as_uri())
    assert RunStore.for_job(job).storage == RunStore(tmp_path / "a b/test").storage


def test_results_in_a_ray_jobs_temporary_folder_are_refused(tmp_path, tiny_llama, monkeypatch):
    (project := tmp_path / UNPACKED / "_ray_pkg_1").mkdir(parents=True)
    monkeypatch.chdir(project)
    job = one_stage(project, tiny_llama)
    with pytest.raises(InputError, match="temporary folder, and be lost: set --out or RAYTUNE_FT_STORAGE"):
        raytune_ft.run(job)
    assert not (project / "runs").exists()


def test_the_page_is_drawn_only_when_it_is_out_of_date_and_cannot_fail_a_run(tmp_path, tiny_llama, monkeypatch):
    from raytune_ft.report import page

    folder = run_here(job := one_stage(tmp_path, tiny_llama))["s"]
    store, watcher, warnings = RunStore(tmp_path / "run"), Watcher(), []
    watcher.warn = warnings.append
    raytune_ft.run(job, out=store.path, watcher=watcher)
    assert "<html" in store.report.read_text()

    monkeypatch.setattr(page, "write_report", lambda *_, **__: 1 / 0)
    raytune_ft.run(job, out=store.path, watcher=watcher)
    assert warnings == []
    os.utime(folder.path / "result.json", (later := store.report.stat().st_mtime + 1, later))
    assert raytune_ft.run(job, out=store.path, watcher=watcher)["stages"]["s"]["state"] == "done"
    assert ["the report was not drawn (ZeroDivisionError" in warning for warning in warnings] == [True]

import json
import shutil

import pytest

from raytune_ft.core.errors import InputError
from raytune_ft.core.files import write_json
from raytune_ft.pipeline.cleaning import old_results, remove_superseded
from raytune_ft.pipeline.store import RunStore
from raytune_ft.pipeline.sweep.ledger import Ledger, Trial
from tests.algorithms.recipes import stage_of
from tests.cli.test_commands import here
from tests.jobs import run_here, write_job

A, B, C, D, E = (digit * 16 for digit in "abcde")


def test_only_what_a_changed_setting_superseded_is_removed(tmp_path, tiny_llama):
    one_step = {"train": {"max_steps": 1}, "validation": None}
    stages = {"whole": stage_of(tmp_path, "sft", lora=None, **one_step), "top": stage_of(tmp_path, "sft", **one_step)}
    job, run = write_job(tmp_path, tiny_llama, stages), tmp_path / "run"
    old = run_here(job)["top"]
    new = run_here(job, "stages.top.train.learning_rate=0.5")
    size = sum(file.stat().st_size for file in old.path.rglob("*") if file.is_file())

    listed = json.loads(here("clean", run, "--json"))
    assert [(result["folder"], result["bytes"]) for result in listed["superseded"]] == [(str(old.path), size)]
    assert f"raytune-ft clean {run} --yes" in here("clean", run)
    assert old.result()

    assert "Freed" in here("clean", run, "--yes")
    assert sorted((run / "stages").iterdir()) == sorted(folder.path for folder in new.values())
    assert "Nothing is superseded" in here("clean", run)

    # A later job that starts from one of these models, in the same folder, still needs it and its base.
    run_here(write_job(tmp_path, str(new["top"].model), {"more": stages["top"]}))
    assert {result.needed_by is None for result in remove_superseded(RunStore(run))} == {False}
    assert here("generate", run, "Question:", "--max-tokens", 1)


def test_a_finished_result_stays_until_its_replacement_is_done(tmp_path):
    store = run_with(tmp_path, A, f"now-{B}", f"renamed-{C}")
    (tmp_path / f"stages/now-{D}").mkdir()
    replacement = tmp_path / f"stages/now-{A}/result.json"
    write_json(replacement, {"files": {"model": "lost"}})
    assert superseded(store) == [f"now-{D}"]
    replacement.unlink()
    assert superseded(store) == [f"now-{D}"]
    assert "kept for now: stage now is not done yet" in here("clean", tmp_path, "--yes")
    write_json(replacement, {"files": {}})
    assert superseded(store) == [f"now-{B}", f"renamed-{C}"]


@pytest.mark.parametrize("first", [{"lora": None}, {"lora": {"r": 2}}], ids=["a whole model", "a merged start"])
def test_a_copied_adapter_outlives_any_number_of_cleans(tmp_path, tiny_llama, first):
    one_step = {"train": {"max_steps": 1}, "validation": None}
    stages = {"first": stage_of(tmp_path, "sft", **first, **one_step), "top": stage_of(tmp_path, "sft", **one_step)}
    job = write_job(tmp_path, tiny_llama, stages)
    copy = shutil.copytree(run_here(job)["top"].model, tmp_path / "far/away")
    run_here(job, "seed=1")
    for _ in range(2):
        remove_superseded(RunStore(tmp_path / "run"))
    assert len(list(tmp_path.glob("run/stages/*"))) == 3
    assert here("generate", copy, "Question:", "--max-tokens", 1)


def test_a_model_that_a_distant_run_trained_an_adapter_on_is_kept(tmp_path, tiny_llama):
    stage = stage_of(tmp_path, "sft", train={"max_steps": 1}, validation=None)
    job = write_job(tmp_path, tiny_llama, {"whole": stage}, lora=None)
    base = run_here(job)["whole"].model
    run_here(job, "seed=1")
    assert superseded(RunStore(tmp_path / "run")) == [base.parent.name]
    run_here(write_job(tmp_path, str(base), {"top": stage}), out=tmp_path / "far/away/run")
    assert superseded(RunStore(tmp_path / "run")) == []


def run_with(folder, current, *others):
    write_json(folder / "run.json", {"stages": {"now": {"key": current}}})
    for name in (f"now-{current}", *others):
        write_json(folder / "stages" / name / "result.json", {"files": {}})
    return RunStore(folder)


def superseded(store):
    return sorted(result.folder.name for result in old_results(store) if result.needed_by is None)


def test_a_sweep_keeps_its_trials_and_all_that_they_start_from(tmp_path):
    store = run_with(tmp_path, A, f"now-{B}", f"first-{C}", f"first-{D}", f"now-{E}", f"confirm-{'f' * 16}")
    write_json(tmp_path / f"stages/now-{B}/model/origin.json", {"parents": [{"key": C}]})
    trials = [Trial(0, {"seed": 1}, A, "done"), Trial(1, {"seed": 2}, B, "done")]
    Ledger("1" * 16, "now", "eval.loss", False, None, trials).save(tmp_path)
    assert superseded(store) == [f"first-{D}", f"now-{E}"]

    trials.append(Trial(2, {"seed": 3}, "9" * 16, "running"))  # nothing records which `first` it starts from
    Ledger("1" * 16, "now", "eval.loss", False, None, trials).save(tmp_path)
    Ledger("2" * 16, "now", "eval.loss", False, None).save(tmp_path)
    assert superseded(store) == [f"now-{E}"]


def test_an_adapter_elsewhere_keeps_its_base(tmp_path):
    store = run_with(tmp_path / "runs/mine", A, f"old-{B}", f"old-{C}", f"old-{D}", f"old-{E}")
    run_with(tmp_path / "runs/other", A)
    write_json(tmp_path / "exports/mine/verification.json", {})
    places = {
        B: f"runs/other/stages/now-{A}/model",
        C: "exports/mine/adapter",
        D: f"runs/mine/stages/now-{A}/checkpoints/1",
    }
    for key, place in places.items():
        base = f"/before/it/moved/mine/stages/old-{key}/model"
        write_json(tmp_path / place / "adapter_config.json", {"base_model_name_or_path": base})
    assert superseded(store) == [f"old-{E}"]


def test_nothing_outside_the_runs_own_results_is_touched(tmp_path):
    store = run_with(tmp_path / "run", A, f"old-{B}", f"old-{B}.removed", f"now-{A}.removed", "notes")
    outside = tmp_path / "outside/file.json"
    write_json(outside, "precious")
    (store.path / f"stages/linked-{C}").symlink_to(outside.parent)
    (store.path / f"stages/old-{B}/link").symlink_to(outside.parent)
    for key in (A, B):
        write_json(store.scores / f"{key}-1.json", {})
    remove_superseded(store)
    assert sorted(path.name for path in store.path.glob("stages/*")) == [f"linked-{C}", "notes", f"now-{A}"]
    assert [path.name for path in store.scores.iterdir()] == [f"{A}-1.json"]
    assert outside.exists()

    shutil.move(store.path / "stages", tmp_path / "shared")
    (store.path / "stages").symlink_to(tmp_path / "shared")
    with pytest.raises(InputError, match="is a link"):
        remove_superseded(store)


def test_a_folder_in_use_or_of_a_newer_format_is_refused(tmp_path):
    store = run_with(tmp_path, A, f"old-{B}")
    with store.locked(), pytest.raises(InputError, match="a run is using"):
        remove_superseded(store)
    write_json(tmp_path / "run.json", {"format": 99, "stages": {}})
    with pytest.raises(InputError, match="newer raytune-ft"):
        remove_superseded(store)
    assert len(list(tmp_path.glob("stages/*"))) == 2

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from raytune_ft import Stage
from raytune_ft.cli.progress import TerminalWatcher
from raytune_ft.cli.tables import show_status
from raytune_ft.core.files import read_json, write_json
from raytune_ft.pipeline.status import run_status
from raytune_ft.pipeline.store import RunStore
from raytune_ft.report.page import write_report
from raytune_ft.stage.base import StageContext, StageTask
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.stage.records import Best, StageResult

NUMBERS = ("loss", "reward", "train_time", "tokens", "memory_gb", "eval.loss")
KNOWN_KEYS = [field.alias or name for name, field in StageResult.model_fields.items()]
ODD = {
    "text": ("fine", "fine"),
    "list": ([1, "a"], [1, "a"]),
    "none": (None, None),
    "nan": (math.nan, None),
    "infinity": (-math.inf, None),
    "nested": ({"a": {(1, 2): np.float32("nan")}}, {"a": {"[1, 2]": None}}),
    "numpy": (np.float32(0.5), 0.5),
    "numpy-int": (np.int64(3), 3),
    "array": (np.arange(2), [0, 1]),
    "torch": (torch.tensor(0.25, requires_grad=True), 0.25),
    "object": (range(2), "range(0, 2)"),
}


def finished(folder, work):
    """Runs a stage as a worker would, with the terminal watching. Returns the run's status, once that is shown."""

    class Mine(Stage):
        def run(self, context):
            returned = work(context)
            watcher.running(task, stopping=False)
            show_status(run_status(store))
            return returned

    planned = {"kind": "mine.py:Mine", "key": "0" * 16, "from": "model", "trains": False}
    write_json(folder / "run.json", {"format": 2, "name": "odd", "stages": {"it": planned}})
    (folder / "job.yaml").write_text("stages: {}")
    store, model, watcher = RunStore.open(folder), ModelSpec(path="some/model"), TerminalWatcher()
    task = StageTask("it", planned["key"], store.stage_folder("it", planned["key"]), model, model)
    task.folder.start_attempt()
    Mine(kind=planned["kind"]).run_and_record(StageContext(task, None, None))
    watcher.finished(task)
    show_status(status := run_status(store))
    json.dumps(status.to_json(), allow_nan=False)
    return status


def drawn(folder):
    return "The run finished" in write_report(folder).read_text()


@pytest.mark.parametrize(("value", "stored"), ODD.values(), ids=ODD)
def test_odd_metrics_are_recorded_and_shown(tmp_path, value, stored):
    metrics = dict.fromkeys(NUMBERS, value)
    stage = finished(tmp_path, lambda context: {"metrics": metrics, "before": metrics}).stages["it"]
    assert (stage.state, stage.metrics) == ("done", dict.fromkeys(NUMBERS, stored))
    assert drawn(tmp_path)


@pytest.mark.parametrize(("value", "stored"), ODD.values(), ids=ODD)
def test_anything_may_stand_under_a_key_that_we_know(tmp_path, value, stored):
    def work(context):
        context.report(**dict.fromkeys(("phase", "total_steps", "warnings", "data", "lost_workers"), value))
        return dict.fromkeys(KNOWN_KEYS, value)

    stage = finished(tmp_path, work).to_json()["stages"]["it"]
    assert {key: stage[key] for key in KNOWN_KEYS} == dict.fromkeys(KNOWN_KEYS, stored)
    assert drawn(tmp_path)


@pytest.mark.parametrize("returned", [None, {}, 0.5, "done", [1, 2]])
def test_a_stage_that_returns_no_metrics_or_no_dict_is_done(tmp_path, returned):
    stage = finished(tmp_path, lambda context: returned).stages["it"]
    assert (stage.state, stage.metrics, stage.model) == ("done", {}, None)
    assert stage.get("returned") == (returned or None)
    assert ["should return a dict" in warning for warning in stage.warnings] == [True] * bool(returned)
    assert drawn(tmp_path)


def test_a_log_of_the_stage_s_own_needs_none_of_our_columns(tmp_path, capsys):
    def work(context):
        context.report(phase="training", total_steps=4)
        context.task.folder.metrics.write_text('{"step": 1, "loss": "low", "reward": NaN, "train_time": 0}\n')

    finished(tmp_path, work)
    assert "it: 1/4  training" in capsys.readouterr().err
    assert drawn(tmp_path)


def test_keys_that_the_file_needs_are_kept_under_other_names(tmp_path):
    stage = finished(tmp_path, lambda context: {"format": "csv", "files": 3, "kind": 7}).stages["it"]
    assert (stage.kind, stage["own_format"], stage["own_files"], stage["own_kind"]) == ("mine.py:Mine", "csv", 3, 7)


def test_a_typed_result_is_stored_under_the_released_keys(tmp_path):
    def work(context):
        context.task.folder.model.mkdir()
        best = Best(step=2, metric="loss", value=0.5)
        return StageResult(model=context.task.folder.model, steps=3, episodes=None, best=best)

    stage = finished(tmp_path, work).stages["it"]
    assert read_json(Path(stage.folder) / "result.json") == {
        **{"format": 2, "name": "it", "kind": "mine.py:Mine", "key": "0" * 16, "steps": 3, "driving": None},
        **{"best": {"step": 2, "figure": "loss", "value": 0.5}, "files": {"model": "model"}},
    }
    assert (stage.model, stage.best.metric) == (f"{stage.folder}/model", "loss")


def test_a_run_s_model_is_its_last_training_stage_s(tmp_path):
    stored = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1", tmp_path / "stored")
    unfinished = run_status(RunStore(stored / "run"))
    assert unfinished.stages["first"].model
    assert (unfinished.model, unfinished.stages["second"].state) == (None, "interrupted")
    record = read_json(file := stored / "every-kind/sweep/run.json")
    record["stages"] = {name: record["stages"][name] for name in ("read", "imitate", "ship")}
    write_json(file, record)
    swept = run_status(RunStore(file.parent))
    assert swept.model == swept.stages["imitate"].model != swept.stages["ship"].model
    assert swept.sweep.best == swept.sweep.trials[0]
    assert "model" not in swept.to_json()

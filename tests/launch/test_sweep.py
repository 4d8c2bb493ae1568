"""Real Ray Tune, started by the real command. The quick sweep is in test_api.py."""

import csv
import re
import signal

import pytest

from tests.command import Command
from tests.jobs import sums, write_job, write_rows

RATE = "stages.tune.train.learning_rate"
SECRET = "sp3lled-out-s3cret"
MINE = """
from raytune_ft import Stage
class Count(Stage):
    token: str
    def run(self, context):
        return {'metrics': {'start': context.task.start.path}}
"""
TUNE_HELD_UP = """
import sys
import raytune_ft
from raytune_ft.launch.tune import _Experiment

suggest = _Experiment.suggest
_Experiment.suggest = lambda self, *new: None if self.runner.running and len(self.entries) > 2 else suggest(self, *new)
raytune_ft.sweep(sys.argv[1], out="run")
"""


def sweep_job(folder, model, rates, **settings):
    rows = write_rows(folder / "rows.jsonl", sums(16))
    stages = {
        "first": {"kind": "sft", "data": rows, "train": {"max_steps": 1, "batch_size": 2}},
        "tune": {
            "kind": "sft",
            "data": rows,
            "validation": write_rows(folder / "held.jsonl", sums(12, 16)),
            "train": {"max_steps": 64, "batch_size": 2, "learning_rate": 1e-4},
        },
        "count": {"kind": "mine.py:Count", "token": SECRET},
    }
    (folder / "mine.py").write_text(MINE)
    sweep = {"metric": "eval.loss", "searcher": "grid", "space": {RATE: {"grid": rates}}}
    return write_job(folder, model, stages, sweep=sweep, **settings)


def trials(status):
    return {trial["params"][RATE]: trial for trial in status.get("sweep", {}).get("trials", [])}


def workers_started(run):
    return len(set(re.findall(r"RayTrainWorker pid=(\d+)", (run / "run.log").read_text())))


def assert_tunes_tools_open(sweep):
    from ray import tune
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

    results = tune.ResultGrid(tune.ExperimentAnalysis(sweep["tune_folder"]))
    assert sorted(result.config[RATE] for result in results) == sorted(trials({"sweep": sweep}))
    best = results.get_best_result("eval.loss", "min")
    assert (best.config, best.metrics["eval.loss"]) == (sweep["best"]["params"], sweep["best"]["value"])
    assert list(best.metrics_dataframe["step"]) == [16, 32, 64]
    assert ["diverged" in str(error) for error in results.errors] == [True]
    for result in (each for each in results if not each.error):
        events = EventAccumulator(result.path).Reload()
        shown = parse_session_start_info_plugin_data(events.PluginTagToContent("hparams")[SESSION_START_INFO_TAG])
        assert shown.hparams[RATE].number_value == result.config[RATE]
        assert events.Scalars("ray/tune/eval.loss")[-1].value == pytest.approx(result.metrics["eval.loss"])


@pytest.mark.cluster
def test_a_sweep_stops_poor_trials_outlives_bad_ones_and_goes_on_after_a_signal(tmp_path, tiny_llama):
    job, run = sweep_job(tmp_path, tiny_llama, [1e-7, 5e-4, 1e-3, 1e30], resources={"device": "cpu"}), tmp_path / "run"

    with Command(tmp_path, "sweep", job, "--out", "run") as command:
        command.wait_until(lambda status: 1e-3 in trials(status))
        command.process.send_signal(signal.SIGTERM)
        command.finish(143)
    before = trials(Command(tmp_path, "status", "run", "--json").json())
    assert [before[rate]["state"] for rate in (1e-4, 1e-7, 5e-4, 1e-3)] == ["done", "stopped", "paused", "pending"]
    assert (before[1e-7]["steps"], before[5e-4]["steps"]) == (16, 16)
    assert workers_started(run) == 1  # for the shared stage and all the trials

    command = Command(tmp_path, "sweep", job, "--out", "run", "sweep.concurrency=2").finish()
    status = Command(tmp_path, "status", "run", "--json").json()
    after, sweep = trials(status), status["sweep"]
    assert (after[1e-4], after[1e-7]) == (before[1e-4], before[1e-7])
    assert (after[5e-4]["state"], after[5e-4]["steps"]) == ("stopped", 32)
    assert (after[1e30]["state"], "diverged" in after[1e30]["note"]) == ("failed", True)
    assert sweep["best"] == after[1e-3]
    assert sweep["best"]["value"] < after[1e-4]["value"]
    assert "It is better than the job's own settings" in command.out
    assert status["stages"]["count"]["metrics"]["start"] == f"{sweep['best']['folder']}/model"
    kept = [str(path.parent) for path in run.glob("stages/tune-*/checkpoints")]
    assert kept == [sweep["best"]["folder"]]
    with (run / "trials.csv").open() as table:
        assert [float(row[RATE]) for row in csv.DictReader(table)] == [1e-3, 1e-4, 5e-4, 1e-7, 1e30]
    assert Command(tmp_path, "run", "run/best.yaml", "--out", "run").finish().err.count("already done") == 3

    found, page = sweep["confirmation"], (run / "report.html").read_text()
    assert found["low"] < sweep["confirmed"] < found["high"]
    for text in (command.out + command.err, re.sub(r"(?s)<svg.*?</svg>", "", page)):
        assert f"eval.loss is {sweep['confirmed']:.4f}" in text and "6 fresh validation rows" in " ".join(text.split())
        for other in (sweep["best"]["value"], status["stages"]["tune"]["metrics"]["eval.loss"]):
            assert {f"{other:.3f}", f"{other:.4f}"}.isdisjoint(re.findall(r"\d+\.\d+", text))

    assert_tunes_tools_open(sweep)
    for file in filter(lambda path: path.is_file(), run.glob("sweeps/**/*")):  # Tune writes some pickles in hex
        assert not any(form in file.read_bytes() for form in (SECRET.encode(), SECRET.encode().hex().encode()))


@pytest.mark.cluster
def test_trials_do_not_wait_for_tune_which_catches_up_on_the_turns_that_it_missed(tmp_path, tiny_llama):
    job = sweep_job(tmp_path, tiny_llama, [1e-7, 1e-3, 5e-4, 1e30], resources={"device": "cpu"})
    (tmp_path / "script.py").write_text(TUNE_HELD_UP)
    Command(tmp_path, job, program=["script.py"]).finish()
    sweep = Command(tmp_path, "status", "run", "--json").json()["sweep"]
    assert sweep["best"]["number"] == 2
    assert_tunes_tools_open(sweep)


@pytest.mark.cluster
def test_a_sweep_ends_with_the_cause_when_its_data_changes(tmp_path, tiny_llama):
    job = sweep_job(tmp_path, tiny_llama, [rate * 1e-4 for rate in range(2, 9)])
    with Command(tmp_path, "sweep", job, "--out", "run") as command:
        command.wait_until(trials)
        write_rows(tmp_path / "held.jsonl", sums(10, 16))
        command.finish(1)
    assert "changed" in command.err and "Ray Tune failed" not in command.err
    assert not (tmp_path / "run/best.yaml").exists()


@pytest.mark.cluster
def test_a_sweep_whose_trials_all_fail_is_exit_1(tmp_path, tiny_llama):
    job = sweep_job(tmp_path, tiny_llama, [1e30])
    command = Command(tmp_path, "sweep", job, f"{RATE}=1e30").finish(1)
    assert "no trial ran to its end" in command.err
    assert not (tmp_path / "runs/test/best.yaml").exists()

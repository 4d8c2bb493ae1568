"""Real Ray Tune, started by the real command. The quick sweep is in test_api.py."""

import csv
import signal

import pytest

from tests.command import Command
from tests.jobs import sums, write_job, write_rows

RATE = "stages.tune.train.learning_rate"


def sweep_job(folder, model, rates, **settings):
    rows = write_rows(folder / "rows.jsonl", sums(16))
    train = {"max_steps": 240, "batch_size": 2, "learning_rate": 1e-4}
    stages = {
        "tune": {
            "kind": "sft",
            "data": rows,
            "validation": write_rows(folder / "held.jsonl", sums(12, 16)),
            "train": train,
        },
        "count": {"kind": "mine.py:Count"},
    }
    (folder / "mine.py").write_text(
        "from raytune_ft import Stage\n"
        "class Count(Stage):\n"
        "    def run(self, context):\n"
        "        return {'metrics': {'start': context.task.start.path}}\n"
    )
    sweep = {"metric": "eval.loss", "searcher": "grid", "space": {RATE: {"grid": rates}}}
    return write_job(folder, model, stages, sweep=sweep, **settings)


@pytest.mark.cluster
def test_a_sweep_stops_poor_trials_outlives_bad_ones_and_goes_on_after_a_signal(tmp_path, tiny_llama):
    job = sweep_job(tmp_path, tiny_llama, [1e-7, 1e30, 1e-3], resources={"device": "cpu"})

    def trials(status):
        return {trial["params"][RATE]: trial for trial in status.get("sweep", {}).get("trials", [])}

    # One at a time, each with every CPU: the third can start only if the stopped one gave them back.
    with Command(tmp_path, "sweep", job, "--out", "run", "sweep.trials=3") as command:
        command.wait_until(lambda status: 1e30 in trials(status))
        command.process.send_signal(signal.SIGTERM)
        command.finish(143)
    before = trials(Command(tmp_path, "status", "run", "--json").json())
    assert [before[rate]["state"] for rate in (1e-4, 1e-7, 1e30)] == ["done", "stopped", "pending"]
    assert 60 <= before[1e-7]["steps"] < 240

    command = Command(tmp_path, "sweep", job, "--out", "run", "sweep.trials=4", "sweep.concurrency=2").finish()
    status = Command(tmp_path, "status", "run", "--json").json()
    after, sweep = trials(status), status["sweep"]
    assert (after[1e-4], after[1e-7]) == (before[1e-4], before[1e-7])
    assert (after[1e30]["state"], "diverged" in after[1e30]["note"]) == ("failed", True)
    assert sweep["best"] == after[1e-3]
    assert sweep["best"]["value"] < after[1e-4]["value"]
    found = sweep["confirmation"]
    assert found["low"] < sweep["confirmed"] < found["high"]
    assert sweep["confirmed"] != sweep["best"]["value"]
    assert "It is better than the job's own settings" in command.out
    assert status["stages"]["count"]["metrics"]["start"] == f"{sweep['best']['folder']}/model"
    assert [str(path.parent) for path in tmp_path.glob("run/stages/*/checkpoints")] == [sweep["best"]["folder"]]
    with (tmp_path / "run/trials.csv").open() as table:
        assert [float(row[RATE]) for row in csv.DictReader(table)] == [1e-3, 1e-4, 1e-7, 1e30]
    assert Command(tmp_path, "run", "run/best.yaml", "--out", "run").finish().err.count("already done") == 2


@pytest.mark.cluster
def test_a_sweep_whose_trials_all_fail_is_exit_1(tmp_path, tiny_llama):
    job = sweep_job(tmp_path, tiny_llama, [1e30])
    command = Command(tmp_path, "sweep", job, f"{RATE}=1e30").finish(1)
    assert "no trial ran to its end" in command.err
    assert not (tmp_path / "runs/test/best.yaml").exists()

"""The Python API without Ray. tests/launch/test_api.py has it with Ray."""

import asyncio
import io
import logging
import os
import signal
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy
import pytest
from typer.testing import CliRunner

import raytune_ft
from raytune_ft import InputError, RunError
from raytune_ft.cli.main import app
from tests.jobs import sums, write_job, write_rows

OWN = """
import os, signal, raytune_ft
from beside import VALUE

class Own(raytune_ft.Stage):
    then: str = ""
    token: str = ""

    def run(self, context):
        if self.then == "fail":
            return {"metrics": {"ratio": 1 / 0}}
        if self.then == "pause":
            breakpoint()
        if self.then == "meddle":
            import logging
            os.environ["LEFT_BEHIND"] = "1"
            logging.basicConfig(level="DEBUG", force=True)
        if self.then.startswith("SIG"):
            signal.raise_signal(signal.Signals[self.then])
            context.stop_if_requested()
        return {"metrics": {"value": VALUE}}

def reward(completions, **_):
    return [{}["missing"] for _ in completions]
"""


@pytest.fixture
def own(tmp_path, tiny_llama, monkeypatch):
    """Makes a job of one stage of the user's own."""
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(OWN)
    Path("beside.py").write_text("VALUE = 1\n")
    return lambda **settings: {"model": tiny_llama, "stages": {"it": {"kind": "own.py:Own", **settings}}}


def process_state():
    loggers = [logging.root, logging.getLogger("raytune_ft")]
    return {
        "environment": dict(os.environ),
        "folder": Path.cwd(),
        "path": list(sys.path),
        "streams": (sys.stdout, sys.stderr),
        "handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)],
        "logging": [(logger.level, logger.propagate, list(logger.handlers)) for logger in loggers],
    }


def test_a_dict_trains_as_its_file_does_and_the_results_are_typed(tmp_path, tiny_llama, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "rows.jsonl", [*sums(11), {"prompt": "long", "completion": "x y " * 99}])
    held = write_rows(tmp_path / "held.jsonl", sums(3, 20))
    train = {"max_steps": 2, "batch_size": 2, "max_length": 64}
    stage = {"kind": "sft", "data": "rows.jsonl", "validation": held, "train": train}
    job = {"model": Path(tiny_llama), "lora": {"r": 4, "alpha": 8}, "stages": {"triage": stage}}
    overrides = {"seed": numpy.int64(1), "stages.triage.train.max_steps": 3}

    checked = raytune_ft.check(job, overrides).stages["triage"]
    assert (checked.kind, checked.rows, sum(checked.dropped.values()), checked.steps) == ("sft", 11, 1, 3)
    assert not Path("runs").exists()

    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:  # as in a notebook
        run = raytune_ft.run(job, overrides=overrides, out=Path("runs/a"), in_process=True)
    triage = run.stages["triage"]
    assert (triage.state, triage.steps, train["max_steps"]) == ("done", 3, 2)
    assert run.model == triage.model and Path(run.model, "adapter_config.json").is_file()
    assert "warning: triage: 1 row(s) dropped" in err.getvalue() and "triage: 3/3" in err.getvalue()
    assert out.getvalue() == ""
    assert Path("runs/a/report.html").is_file()
    assert raytune_ft.status("runs/a") == run

    scored = raytune_ft.evaluate(Path("runs/a"), data=held)
    assert (scored.loss, scored.rows) == (pytest.approx(triage.metrics["eval.loss"], rel=1e-4), 3)
    assert raytune_ft.evaluate(run.model, data=held, settings={"limit": 2}).metrics["rows"] == 2

    file = write_job(tmp_path, tiny_llama, {"triage": stage}, name="job")
    assert raytune_ft.run(file, ["seed=1", "stages.triage.train.max_steps=3"], out="runs/a") == run


@pytest.mark.parametrize(
    ("change", "overrides", "message"),
    [
        ({"sed": 1}, None, "the job: sed: unknown key 'sed'; did you mean 'seed'"),
        ({}, {"seed": "x"}, "override 'seed': seed: should be a valid integer"),
        ({}, {"lora..r": 1}, "should be a dotted path"),
        ({}, {"stages.other.then": 1}, "the job has no stage 'other'"),
        ({"stages": {"it": {"kind": len}}}, None, "the job: stages.it.kind: .* name it as 'file.py:name'"),
    ],
)
def test_bad_input_names_its_place(own, change, overrides, message):
    for call in (raytune_ft.run, raytune_ft.sweep, raytune_ft.check):
        with pytest.raises(InputError, match=message):
            call(own() | change, overrides)
    assert not Path("runs").exists()


def test_what_cannot_be_done_is_an_input_error(own):
    with pytest.raises(InputError, match="the job has no `sweep:` section"):
        raytune_ft.sweep(own())
    with pytest.raises(InputError, match="a job is the path of a file, or a dict, not list"):
        raytune_ft.run([own()])
    with pytest.raises(InputError, match="is not a run's folder"):
        raytune_ft.status(Path("nowhere"))
    job = own() | {"stages": {"it": {"kind": "sft", "data": write_rows(Path("rows.jsonl"), sums(4))}}}
    with pytest.raises(InputError, match="an in-process run has one worker"):
        raytune_ft.run(job, {"resources.workers": 2}, in_process=True)


def test_the_process_is_left_as_it_was_from_a_thread_and_an_event_loop_too(own):
    def run(out):
        return raytune_ft.run(own(then="meddle", token="sp3lled-out"), out=out, in_process=True).stages["it"].metrics

    async def in_a_loop():
        return run("c")

    before = process_state()
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(run, "ab")) == [{"value": 1}] * 2
    assert asyncio.run(in_a_loop()) == run("d") == {"value": 1}
    assert process_state() == before


def test_a_second_call_runs_an_edited_helper_as_it_is_now(own):
    for value in (1, 22):
        Path("beside.py").write_text(f"VALUE = {value}\n")
        assert raytune_ft.run(own(), in_process=True).stages["it"].metrics == {"value": value}


def test_a_signal_ends_the_stage_and_then_reaches_the_callers_handler(own):
    seen = []
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(raytune_ft.status("runs/job").stages["it"].state))
    try:
        for name in ("SIGINT", "SIGTERM"):
            with pytest.raises(KeyboardInterrupt):
                raytune_ft.run(own(then=name), in_process=True)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == ["interrupted"]


def test_in_process_an_exception_keeps_its_traceback_and_a_breakpoint_stops(own, monkeypatch):
    with pytest.raises(ZeroDivisionError) as raised:
        raytune_ft.run(own(then="fail"), in_process=True)
    assert traceback.extract_tb(raised.tb)[-1].filename == str(Path("own.py").resolve())
    assert raytune_ft.status("runs/job").stages["it"].state == "failed"

    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(sys._getframe(1).f_locals["self"].then))
    stops = []
    raytune_ft.run(own(then="pause"), in_process=True)
    assert stops == ["pause"]


def test_the_command_shows_a_rewards_traceback_in_process(own, tmp_path, tiny_llama):
    stage = {"kind": "grpo", "data": write_rows(tmp_path / "rows.jsonl", sums(4)), "rewards": {"r": "own.py:reward"}}
    ended = CliRunner().invoke(app, ["run", str(write_job(tmp_path, tiny_llama, {"it": stage})), "--in-process"])
    assert isinstance(ended.exception, InputError | RunError)
    assert "Traceback" in ended.stderr and '{}["missing"]' in ended.stderr


def test_a_script_that_is_its_own_plug_in_is_told_to_guard_its_call(own):
    Path("own.py").write_text(f"{OWN}\nraytune_ft.run({own()!r})\n")
    with pytest.raises(InputError, match="put the call under `if __name__"):
        raytune_ft.run(own())

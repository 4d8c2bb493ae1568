"""The Python API on real Ray, from scripts without a `__main__` guard."""

import json

import pytest

from tests.command import Command
from tests.jobs import sums, write_rows

HEAD = """
import asyncio, contextlib, io, json, logging, os, signal, sys
from concurrent.futures import ThreadPoolExecutor
import psutil, raytune_ft

job = json.loads(sys.argv[1])
caught = []
signal.signal(signal.SIGTERM, lambda *_: caught.append("SIGTERM"))
logging.basicConfig(filename="own.log", filemode="w", level="INFO")

def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    return [dict(os.environ), os.getcwd(), handlers, list(logging.root.handlers), logging.root.level, sys.stdout]

def assert_as_before():
    import ray
    assert state() == before
    assert not ray.is_initialized() and psutil.Process().children() == []
    signal.raise_signal(signal.SIGTERM)  # Ray sets and resets it behind Python's back
    assert caught.pop() == "SIGTERM"
    logging.info("still logged")
    assert open("own.log").read().endswith("still logged\\n")

before = state()
"""
IN_A_NOTEBOOK = """
async def cell():
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        return raytune_ft.sweep(job, {"sweep.trials": 2}, out="run"), out.getvalue(), err.getvalue()

swept, out, err = asyncio.run(cell())
assert_as_before()
best = swept.sweep.best
assert swept.model == f"{best.folder}/model" and swept.stages["tune"].steps == 4
print(json.dumps({"states": [trial.state for trial in swept.sweep.trials], "best": best.params, "printed": out + err}))
"""
AGAIN_AND_AGAIN = """
def run(out):
    return raytune_ft.run(job, out=out).stages["it"].metrics

found = [ThreadPoolExecutor().submit(run, "in-a-thread").result()]
assert_as_before()
try:
    raytune_ft.run(job, {"stages.it.fails": True}, out="again")
except raytune_ft.RunError as error:
    found.append(str(error))
assert_as_before()

import ray
ray.init(num_cpus=1, include_dashboard=False, log_to_driver=False, object_store_memory=100 << 20)
before = state()
found.append(run("on-our-own-ray"))
assert state() == before
assert ray.get(ray.remote(lambda: 42).remote()) == 42  # it is up, and has its CPU back
with contextlib.suppress(psutil.NoSuchProcess):
    psutil.Process(found[-1].pop("scorer")).wait(60)
del found[0]["scorer"]
ray.shutdown(wait_for_processes=True)
print(json.dumps(found))
"""
OWN = """
import os, raytune_ft
from raytune_ft.rewards.base import Group
from raytune_ft.rewards.service import Scoring
from raytune_ft.rewards.settings import RewardSpec

def pid(completions, api_key, **_):
    return [os.getpid() * (api_key == "sp3lled-out")]

class Own(raytune_ft.Stage):
    token: str
    fails: bool = False

    @property
    def pools(self):
        return {"scorers"}

    def run(self, context):
        print("chatter")
        assert not self.fails, "as asked"
        reward = RewardSpec(use=f"{__file__}:pid", api_key=self.model_dump()["token"])
        [scores] = context.scorers.submit("score", [Scoring({"pid": reward}, Group({}, ["a"]))]).result()
        return {"metrics": {"token": self.token[::-1], "scorer": int(scores["pid"][0])}}
"""


def printed_by(script, job, folder):
    (folder / "script.py").write_text(HEAD + script)
    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}  # for the script's own Ray
    with Command(folder, json.dumps(job), program=["script.py"], **settings) as command:
        return command.json()


def test_a_sweep_runs_in_a_notebook_and_leaves_it_as_it_was(tmp_path, tiny_llama):
    write_rows(tmp_path / "rows.jsonl", sums(8))
    write_rows(tmp_path / "held.jsonl", sums(4, 8))
    train = {"max_steps": 4, "batch_size": 2, "learning_rate": 1e-6}
    stages = {"tune": {"kind": "sft", "data": "rows.jsonl", "validation": "held.jsonl", "train": train}}
    sweep = {"metric": "eval.loss", "concurrency": 2, "space": {"stages.tune.train.learning_rate": {"grid": [1e-2]}}}
    found = printed_by(IN_A_NOTEBOOK, {"model": tiny_llama, "stages": stages, "sweep": sweep}, tmp_path)
    assert (found["states"], found["best"]) == (["done", "done"], {"stages.tune.train.learning_rate": 1e-2})
    assert "trial 1: done after 4 steps" in found["printed"]
    assert "TrainController" not in found["printed"]


@pytest.mark.cluster
def test_runs_follow_each_other_in_one_process_and_the_callers_ray_stays_up(tmp_path, tiny_llama):
    (tmp_path / "own.py").write_text(OWN)
    job = {"model": tiny_llama, "stages": {"it": {"kind": "own.py:Own", "token": "sp3lled-out"}}}
    in_a_thread, failure, on_the_callers = printed_by(AGAIN_AND_AGAIN, job, tmp_path)
    assert in_a_thread == on_the_callers == {"token": "sp3lled-out"[::-1]}
    assert failure.startswith("stage it failed: AssertionError: as asked")
    assert "chatter" in (tmp_path / "again/run.log").read_text()

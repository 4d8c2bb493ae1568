"""GRPO on conversations, with a tiny policy that calls a tool, ends its turn or names a digit at random."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import raytune_ft
from raytune_ft.config.job import load_job
from raytune_ft.core.errors import InputError, Interrupted
from raytune_ft.core.files import read_rows
from raytune_ft.core.pools import InProcessPool
from raytune_ft.rl import scoring
from raytune_ft.rl.trainer import PreparedGrpoTrainer
from tests.jobs import logged, run_here, write_job, write_rows
from tests.tools.helpers import DESK, agent_job, call, calling_model

CURVE = ("loss", "grad_norm", "reward", "tools/call_frequency", "completions/mean_length")


def curve(folder):
    return [value for name in CURVE for value in logged(folder, name)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return calling_model(tmp_path_factory.mktemp("calling"))


@pytest.fixture(scope="module")
def job(tmp_path_factory, model):
    return agent_job(tmp_path_factory.mktemp("agent"), model)


@pytest.fixture(scope="module")
def done(job):
    return run_here(job)["it"]


def test_the_log_and_the_samples_show_the_calls(done):
    step = read_rows(done.metrics)[0]
    assert done.result()["fast_path"] and step["tools/call_frequency"] > 0 and step["tools/turns"] > 1
    assert 0 < step["tools/failure_frequency"] < 1 and step["tools/more/failure_frequency"] == 0
    assert step["rewards/Tally/mean"] > 0 and step["grad_norm"] > 0
    for answer in (answer for sample in read_rows(done.samples) for answer in sample["answers"]):
        totals = [int(turn["content"]) for turn in answer["messages"] if turn.get("name") == "more"]
        assert not totals or answer["rewards"]["Tally"] == totals[-1]
    assert done.result()["metrics"]["eval.rewards.Tally"] >= 1


def test_the_plain_path_gives_the_same_curve(job, done):
    plain = run_here(job, "speed=off", out=job.parent / "plain")["it"]
    assert not plain.result()["fast_path"] and curve(plain) == pytest.approx(curve(done), rel=1e-3, abs=1e-6)


def test_a_stopped_run_resumes_with_the_same_curve(job, done):
    out = job.parent / "stopped"
    with pytest.raises(Interrupted):
        run_here(job, out=out, stop_requested=lambda: any(file.stat().st_size for file in out.rglob("metrics.jsonl")))
    assert curve(run_here(job, out=out)["it"]) == curve(done)


@pytest.mark.parametrize("masks", [False, True])
def test_the_loss_falls_on_sampled_tokens_alone(job, monkeypatch, masks):
    """On the first step every ratio is 1, so DAPO's loss is the advantages' mean over the trained tokens."""
    seen, sample = {}, PreparedGrpoTrainer._generate_and_score_completions

    def spy(trainer, inputs):
        seen["advantages"] = (batch := sample(trainer, inputs))["advantages"]
        seen["talks"] = [each["trajectory"] for each in inputs]
        return batch

    monkeypatch.setattr(PreparedGrpoTrainer, "_generate_and_score_completions", spy)
    train = ["max_steps=1", f"mask_truncated_completions={masks}", "max_tool_calling_iterations=1"]
    folder = run_here(job, *(f"stages.it.train.{one}" for one in train), out=job.parent / f"masks-{masks}")["it"]
    cut = torch.tensor([bool(each.outcome.cut_short) for each in seen["talks"]])
    written = torch.tensor([sum(len(step.completion.ids) for step in each.steps) for each in seen["talks"]])
    trained = written * ~(cut & masks)
    assert 0 < logged(folder, "tools/turn_limit_share")[0] < 1
    assert logged(folder, "loss") == pytest.approx(
        [-(seen["advantages"] @ trained.float() / trained.sum()).item()], abs=1e-5
    )
    assert logged(folder, "completions/mean_length") == [written.float().mean().item()]


@pytest.mark.parametrize("with_tools", [True, False])
def test_groups_that_end_early_are_scored_early_and_once(job, done, monkeypatch, with_tools):
    plain = [] if with_tools else ["stages.it.tools=[]", "stages.it.train.max_tool_calling_iterations=null"]
    expected = done if with_tools else run_here(job, *plain, out=job.parent / "late")["it"]
    sizes, submit = [], InProcessPool.submit

    def counting(pool, method, items):
        if method == "score" and items and items[0].trainer_state and len(items[0].rewards) == 1 + with_tools:
            sizes.extend([len(items)] * (len(items[0].group.completions) == 4))
        return submit(pool, method, items)

    monkeypatch.setattr(InProcessPool, "submit", counting)
    monkeypatch.setattr(scoring, "InProcessPool", ThreadPoolExecutor)  # so that this pool passes for actors
    early = run_here(job, *plain, out=job.parent / f"early-{with_tools}")["it"]
    assert logged(early, "reward") == logged(expected, "reward") and logged(early, "loss") == logged(expected, "loss")
    assert sizes == [1] * 6


def test_a_warm_up_and_grpo_list_the_same_tools_and_check_tries_them(tmp_path, model):
    job = agent_job(tmp_path, model)
    grpo = load_job(job).stages["it"].model_dump(mode="json", by_alias=True, exclude_defaults=True)
    calling = {"role": "assistant", "tool_calls": [{"name": "more", "arguments": {"n": 1}}]}
    turns = [calling, {"role": "tool", "content": "2"}, {"role": "assistant", "content": "2"}]
    data = write_rows(tmp_path / "talks.jsonl", [{"messages": [{"role": "user", "content": "Q0"}, *turns]}])
    stages = {"warm": {"kind": "sft", "data": data, "tools": "desk.py:Tally"}, "it": grpo}
    checked = raytune_ft.check(write_job(tmp_path, model, stages)).to_json()["stages"]
    [(asked, _), (said, _), *_], [(prompt, _)] = (checked[name]["samples"][0]["spans"] for name in stages)
    assert asked == prompt and '"name": "more"' in prompt and said == call("more", n=1) + "</s>"
    assert checked["it"]["tools"] == "more" and checked["it"]["audit"].startswith("not run")

    (tmp_path / "desk.py").write_text((tmp_path / "desk.py").read_text().replace("self, start,", "self, begin,"))
    with pytest.raises(InputError, match=r"rows.jsonl, line 1: .*resetting a tool class failed.*'begin'"):
        raytune_ft.check(job)


def test_the_key_follows_the_tools_code_and_files(tmp_path, model):
    job, notes = agent_job(tmp_path, model), tmp_path / "notes.txt"

    def key(code=DESK, text="a", **more):
        (tmp_path / "desk.py").write_text(code)
        notes.write_text(text)
        tools = [{"use": "desk.py:Tally", "reads": "notes.txt"} | more]
        return str(load_job(job, [f"stages.it.tools={tools}"]).stages["it"].identity(1)["tools"])

    assert key() == key(DESK + "# a comment") == key(concurrent=False)
    assert len({key(), key(DESK.replace("? + ?", "? - ?")), key(text="b"), key(scale=2), key(seconds=1)}) == 5

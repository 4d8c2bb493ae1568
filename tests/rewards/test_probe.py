import json

import pytest

from raytune_ft.rewards.settings import RewardSpec
from raytune_ft.rl.probe import SampledGroup, summarise
from tests.jobs import run_here, sums, write_job, write_rows
from tests.serving.helpers import printed

TRAIN = {"num_generations": 4, "max_completion_length": 6}
SPY = """
import json, pathlib

def first_letter(completions, **_):
    with pathlib.Path(__file__).with_name("seen.jsonl").open("a") as file:
        print(json.dumps(completions), file=file)
    return [ord(text[:1] or " ") for text in completions]
"""


def probed(capfd, job, *more):
    out, _ = printed(capfd, "rewards", "probe", job, "--out", job.parent / "run", "--json", *more)
    return json.loads(out)["stages"]["rl"]


def test_the_summary_of_known_scores():
    rewards = {"right": RewardSpec(use="length"), "rude": RewardSpec(use="length", weight=-1)}
    groups = [
        SampledGroup({}, ["a", "b"], [True, False], {"right": [1, 0], "rude": [0, 0]}),
        SampledGroup({}, ["a", "b"], [False, False], {"right": [1, 0], "rude": [1, 0]}),  # they cancel
        SampledGroup({}, ["a", "b"], [False, False], {"right": [1, None], "rude": [0, 0]}),
        SampledGroup({}, ["a", "a"], [True, False], {"right": [0, 0], "rude": [0, 0]}),
    ]
    found = summarise(groups, rewards, {"max_completion_length": 9}, is_solved=lambda group: False)
    assert (found["no_signal_share"], found["cut_off_share"]) == (3 / 4, 2 / 8)
    right = {"mean": 3 / 7, "best_of_group": 3 / 4, "no_signal_share": 2 / 4, "missing_share": 1 / 8}
    assert found["rewards"]["right"] == pytest.approx(right)
    assert (found["rewards"]["rude"]["mean"], found["rewards"]["rude"]["best_of_group"]) == (1 / 8, 0)
    assert found["verdict"].startswith("GRPO would learn slowly: in 1 of 4 groups")
    cut_off, most, some = found["advice"]
    assert "(now 9)" in cut_off and "most groups without a signal, the model is never right" in most
    assert "same text" in some


def test_it_samples_the_stages_start_with_its_settings(tmp_path, tiny_llama, capfd):
    (tmp_path / "spy.py").write_text(SPY)
    rows = write_rows(tmp_path / "rows.jsonl", sums(5))
    warm_up = {"kind": "sft", "data": rows, "train": {"max_steps": 2, "learning_rate": 0.1}}
    rl = {"kind": "grpo", "data": rows, "rewards": {"letter": "spy.py:first_letter"}, "train": TRAIN}
    job = write_job(tmp_path, tiny_llama, {"warm": warm_up, "rl": rl})

    base = probed(capfd, job)
    seen = [[ord(text[:1] or " ") for text in json.loads(line)] for line in (tmp_path / "seen.jsonl").open()]
    assert (base["groups"], base["no_signal_share"], base["is_starting_model"]) == (5, 0, False)
    assert base["rewards"]["letter"]["mean"] == pytest.approx(sum(map(sum, seen)) / 20)
    assert base["rewards"]["letter"]["best_of_group"] == pytest.approx(sum(map(max, seen)) / 5)
    assert base["cut_off_share"] > 0.8 and "Stage warm is not trained" in base["notes"][0]
    assert not (tmp_path / "run").exists()
    greedy = probed(capfd, job, "--rows", 2, "stages.rl.train.top_k=1")
    assert (greedy["groups"], greedy["no_signal_share"]) == (2, 1)

    run_here(write_job(tmp_path, tiny_llama, {"warm": warm_up}))
    write_job(tmp_path, tiny_llama, {"warm": warm_up, "rl": rl})
    trained = probed(capfd, job, "--rows", 2, "stages.rl.train.top_k=1")
    assert (trained["model"], trained["is_starting_model"]) == ("the model of stage warm", True)
    assert trained["rewards"] != greedy["rewards"]


def test_it_leaves_a_finished_stage_as_it_is(tmp_path, tiny_llama, capfd, monkeypatch):
    (tmp_path / "spy.py").write_text(SPY)
    rows = write_rows(tmp_path / "rows.jsonl", sums(300))  # enough for their preparation to report its progress
    rl = {"kind": "grpo", "data": rows, "rewards": {"a": "spy.py:first_letter"}}
    job = write_job(tmp_path, tiny_llama, {"rl": rl | {"train": TRAIN | {"max_steps": 1, "batch_size": 4}}})
    folder = run_here(job)["rl"].path
    before = {file: file.read_bytes() for file in folder.glob("*.json*")}
    monkeypatch.setenv("RAYTUNE_FT_CACHE", str(tmp_path / "empty"))
    assert probed(capfd, job, "--rows", 2)["groups"] == 2
    assert {file: file.read_bytes() for file in folder.glob("*.json*")} == before


@pytest.mark.parametrize("more", [{}, {"whole_episodes": {"steps": 1}, "rewards": {"score": "episode_score"}}])
def test_it_plays_in_an_environment(tmp_path, tiny_llama, capfd, more):
    rl = {
        "kind": "grpo",
        "env": "rover",
        "data": {"episodes": 3},
        "rewards": {"valid": "action_format"},
        "train": TRAIN,
    }
    job = write_job(tmp_path, tiny_llama, {"rl": rl | more})
    out = " ".join(printed(capfd, "rewards", "probe", job, "--rows", 2, "--out", tmp_path / "run")[0].split())
    assert "nothing to learn from: in each of 2 groups" in out and "the model is never right" in out

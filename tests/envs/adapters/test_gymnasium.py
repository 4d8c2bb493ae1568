import json
import math
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from raytune_ft.core import extras
from raytune_ft.core.errors import InputError, RunError
from raytune_ft.core.pools import InProcessPool
from raytune_ft.envs.episodes import Episode, describe
from raytune_ft.envs.rows import demonstrations, states
from raytune_ft.envs.service import Simulators
from raytune_ft.envs.settings import EnvData, EnvEval, EnvSpec
from raytune_ft.evaluation.episodes import evaluate_episodes
from tests.rewards.helpers import scores

gymnasium = pytest.importorskip("gymnasium")
SAMPLES = Path(__file__).with_name("samples.py")
JOBS = Path(__file__).parents[3] / "jobs"
POOL = InProcessPool(Simulators)
CARTPOLE = {"use": "gymnasium", "id": "CartPole-v1", "actions": ["left", "right"]}
ADAPTED = CARTPOLE | {"adapter": f"{JOBS}/cartpole.py:CartPole", "max_steps": 30}


def echo(kind, adapter="Registers", id="Echo-v0", **options):
    return EnvSpec(use="gymnasium", id=id, adapter=f"{SAMPLES}:{adapter}", arguments={"kind": kind}, **options)


def test_an_episode_is_gymnasiums_own():
    env, episode = gymnasium.make("CartPole-v1"), Episode(EnvSpec(**CARTPOLE, instructions="Balance."), "default", 7)
    env.reset(seed=7)
    assert episode.turn.prompt[0]["content"] == "Balance.\nAnswer with one of these and nothing else: left, right"
    while not episode.turn.done:
        observation, reward, ended, _, _ = env.step(1)
        turn = episode.step("<think>left?</think> Right!")
        assert json.loads(turn.prompt[1]["content"]) == pytest.approx(observation, abs=5e-4)
        assert (turn.reward, turn.done, turn.valid) == (reward, ended, True)
    assert episode.score == len(episode.answers) > 5


@pytest.mark.parametrize(
    ("kind", "read", "invalid", "idle"),
    [
        ("shifted", {"10": "10", "I say -1.": "-1", "1, so 1": "1"}, ["11", "1 or 2", "1.5", "0.1", "-2"], "-1"),
        (
            "box",
            {"So: [1.5, -2] it is": "[1.5, -2.0]"},
            ["[3, 0]", "[1]", "[NaN, 0]", '["1", 1]', "[[1], 1]"],
            "[0.0, 0.0]",
        ),
        ("multi", {"[1, 2.0]": "[1, 2]"}, ["[1, 3]", "[0.5, 1]", f"[{10**30}, 1]"], "[0, 0]"),
        ("binary", {"[1, 0]": "[1, 0]"}, ["[257, 0]", "[2, 0]"], "[0, 0]"),
    ],
)
def test_answers_are_read_by_the_action_space(kind, read, invalid, idle):
    episode = Episode(echo(kind), "default", 0)
    turns = {answer: episode.step(answer) for answer in [*read, *invalid, ""]}
    assert {answer: (turn.valid, turn.prompt[-1]["content"]) for answer, turn in turns.items()} == {
        answer: (answer in read, read.get(answer, idle)) for answer in turns
    }


@given(st.text() | st.lists(st.sampled_from([*"[],-.019e ", "1e999", "NaN", "null", "{}", "\ud800"])).map("".join))
def test_any_text_is_an_answer(text):
    for kind in ("shifted", "box", "multi", "binary", "text"):
        assert math.isfinite(Episode(echo(kind), "default", 0).step(text).reward)


def test_an_invalid_answer_costs_what_the_idle_action_costs():
    env = {"use": "gymnasium", "id": "MountainCar-v0", "max_steps": 7}
    assert evaluate_episodes(lambda prompts: ["?"] * len(prompts), POOL, EnvEval(env=env, episodes=1))["score"] == -7
    assert Episode(echo("box", idle_action=[1, 1]), "default", 0).step("?").prompt[-1]["content"] == "[1.0, 1.0]"


def test_an_environment_without_a_limit_gets_one():
    for options, steps in (({}, 200), ({"max_steps": 300}, 300)):
        episode = Episode(echo("binary", **options), "default", 0)
        episode.play([""] * steps)
        assert episode.turn.done and episode.turn.arrived


def test_an_adapter_sees_the_environment_and_remembers_its_episode():
    options = {"id": "FrozenLake-v1", "arguments": {"is_slippery": False}, "adapter": f"{SAMPLES}:Lake"}
    env = EnvSpec(use="gymnasium", **options, tasks=["4x4", "8x8"], task_argument="map_name")
    prompts = [Episode.at(env, {"task": task, "seed": 0, "answers": ["1", "2"]}).turn.prompt for task in env.tasks]
    assert [prompt[-1]["content"] for prompt in prompts] == ["H after [0, 4, 5]", "F after [0, 8, 9]"]


def test_an_adapter_reads_actions_of_any_space():
    episode = Episode(echo("dict", "Gears"), "default", 0)
    assert episode.step("2").prompt == [{"role": "user", "content": '{"gear": 2}'}]
    assert not episode.step("fast").valid
    with pytest.raises(RunError, match=r"made \{'gear': 7\} of the answer '7'.*should return None"):
        episode.step("7")


def test_rows_rewards_and_evaluation_work_with_the_shipped_adapter():
    rows = demonstrations(POOL, EnvData(env=ADAPTED, episodes=2), seed=0)
    assert {(row["prompt"][1]["content"].split()[-1], row["completion"][0]["content"]) for row in rows} == {
        ("right.", "right"),
        ("left.", "left"),
    }
    rows = states(POOL, EnvData(env=ADAPTED, episodes=2), seed=0)
    row = next(row for row in rows if "falling right" in row["prompt"][1]["content"])
    right, left, neither = scores("env_return", ["right", "left", "up"], row, EnvSpec(**ADAPTED))
    assert right > left > neither
    result = evaluate_episodes(lambda prompts: ["left"] * len(prompts), POOL, EnvEval(env=ADAPTED, episodes=2))
    assert result["score"] < 12 and result["scripted"]["score"] == 30


def test_without_an_adapter_states_come_from_random_play():
    rows = states(POOL, EnvData(env=CARTPOLE, episodes=2), seed=0)
    assert {answer for row in rows for answer in row["state"]["answers"]} == {"left", "right"}


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: EnvSpec(**CARTPOLE | {"id": "CartPol-v1"}), "Did you mean.*CartPole"),
        (lambda: EnvSpec(**CARTPOLE, arguments={"gravty": 1}), "gravty"),
        (lambda: EnvSpec(**CARTPOLE | {"actions": ["go"]}), "1 names, and the environment 2"),
        (lambda: EnvSpec(**CARTPOLE, idle_action="up"), "idle_action 'up' is not in the action space"),
        (lambda: EnvSpec(**CARTPOLE, adapter="fractions:Fraction"), "is not an adapter"),
        (lambda: echo("dict"), "need an `adapter` with an `action`"),
        (lambda: echo("box", id="Unseeded-v0"), "Unseeded-v0 is not reproducible.*reward was once"),
    ],
)
def test_what_cannot_work_is_found_before_training(env, message):
    with pytest.raises(InputError, match=message):
        describe(env())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tasks": ["a"]}, "go together"),
        ({"actions": ["a", "A"]}, "name of its own"),
        ({"adapter": "x.py:A"}, "no such"),
    ],
)
def test_a_mistake_in_the_job_file(options, message):
    with pytest.raises(ValidationError, match=message):
        EnvSpec(**CARTPOLE | options)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(extras, "is_installed", lambda module: False)
    with pytest.raises(InputError, match=r"install.*gymnasium"):
        Episode(EnvSpec(**CARTPOLE), "default", 0)


def test_the_fingerprint_follows_the_adapters_content(tmp_path):
    copy = shutil.copy(JOBS / "cartpole.py", tmp_path / "copy.py")
    original, moved = EnvSpec(**ADAPTED), EnvSpec(**ADAPTED | {"adapter": f"{copy}:CartPole"})
    assert original.fingerprint() == moved.fingerprint()
    copy.write_text(copy.read_text().replace("0.5", "0.4"))
    assert original.fingerprint() != moved.fingerprint()

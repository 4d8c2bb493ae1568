import json
import pickle
from collections import Counter
from statistics import fmean

import pytest

from raytune_ft.core.errors import InputError
from raytune_ft.core.pools import InProcessPool
from raytune_ft.envs.episodes import Episode
from raytune_ft.envs.rows import demonstrations, states
from raytune_ft.envs.seeds import fresh_seeds, held_out_seeds, training_seeds
from raytune_ft.envs.service import Advance, Simulators
from raytune_ft.envs.settings import EnvData, EnvSpec
from raytune_ft.recipes.rover.actions import Action, parse_action, write_action
from tests.envs.helpers import PLUGINS, suggested

POOL = InProcessPool(Simulators)
DATA = EnvData(env="rover", episodes=18)


def test_demonstrations_copy_the_suggestion_and_are_mostly_turns():
    rows = demonstrations(POOL, DATA, seed=0)
    actions = [parse_action(row["completion"][0]["content"]) for row in rows]
    assert actions == [Action(1.0, suggested(row["prompt"])) for row in rows]
    assert fmean(action.steering > 0 for action in actions) > 0.3 < fmean(action.steering < 0 for action in actions)


def test_the_sloppy_driver_mostly_goes_straight():
    rows = demonstrations(POOL, EnvData(env="rover", episodes=18, driver="sloppy"), seed=0)
    turns = [row for row in rows if suggested(row["prompt"])]
    steered = [parse_action(row["completion"][0]["content"]).steering != 0 for row in turns]
    assert fmean(steered) == pytest.approx(0.35, abs=0.1)


def test_states_come_from_all_along_episodes_and_replay_to_their_prompts():
    rows = json.loads(json.dumps(states(POOL, DATA, seed=0)))
    turns = [Episode.at(DATA.env, row["state"]).turn for row in rows]
    assert [turn.prompt for turn in turns] == [row["prompt"] for row in rows]
    assert not any(turn.done for turn in turns)
    assert 0 < fmean(not row["state"]["answers"] for row in rows) < 0.1
    for word in ("left", "right", "straight", "near", "far", "slow", "fast"):
        assert fmean(word in turn.situation for turn in turns) > 0.1
    worlds = {(row["state"]["task"], row["state"]["seed"]) for row in rows}
    assert Counter(task for task, _ in worlds) == {"easy": 6, "medium": 6, "hard": 6}


def test_the_shuffle_is_seeded():
    rows = states(POOL, DATA, seed=1)
    assert rows == states(InProcessPool(Simulators), DATA, seed=1) != states(POOL, DATA, seed=2)
    assert len({row["state"]["seed"] for row in rows[:10]}) > 4


def test_training_held_out_and_fresh_worlds_are_disjoint():
    assert len({*training_seeds(999, 0), *held_out_seeds(999), *fresh_seeds(999)}) == 3 * 999
    held_out = states(POOL, DATA, seed=1, held_out=True)
    assert held_out == states(POOL, DATA, seed=2, held_out=True)
    assert {row["state"]["seed"] for row in held_out} == set(held_out_seeds(18))


def test_a_result_does_not_depend_on_what_the_service_saw_before():
    go, turn = write_action(Action(1.0)), write_action(Action(1.0, 1.0))
    histories = [[go], [go, go, turn], [go], [turn, go], [turn, go]]
    items = [Advance(EnvSpec(use="rover"), {"task": "medium", "seed": 3, "answers": each}) for each in histories]
    assert Simulators().advance(pickle.loads(pickle.dumps(items))) == [
        Simulators().advance([each])[0] for each in items
    ]


def test_a_users_environment_gives_rows():
    rows = demonstrations(POOL, EnvData(env=f"{PLUGINS}:Scripted", episodes=2), seed=0)
    assert [int(row["completion"][0]["content"]) - int(row["prompt"][0]["content"]) for row in rows] == [1] * 6
    unscripted = EnvData(env=f"{PLUGINS}:Counting", episodes=2)
    assert [row["state"]["answers"] for row in states(POOL, unscripted, seed=0)] == [[], []]
    with pytest.raises(InputError, match="gives no demonstrations"):
        demonstrations(POOL, unscripted, seed=0)


def test_the_pulse_driver_can_be_read_off_a_prompt_in_words():
    env = {"use": "rover", "tasks": ["hard"], "user_prompt": "{motion} {side} {steering}"}
    rows = demonstrations(POOL, EnvData(env=env, episodes=6, driver="pulse"), seed=0)
    thrusts = set()
    for row in rows:
        motion, side, steering = row["prompt"][-1]["content"].split()
        bursts = (motion, side) == ("stopped", "ahead")
        assert parse_action(row["completion"][0]["content"]) == (bursts, float(steering), not bursts, 0)
        thrusts.add(bursts)
    assert thrusts == {True, False}

import pytest

from raytune_ft.core.errors import InputError, RunError
from raytune_ft.core.pools import InProcessPool
from raytune_ft.envs.episodes import Episode, describe, state_row
from raytune_ft.envs.replays import Witness
from raytune_ft.envs.rows import states
from raytune_ft.envs.service import Advance, Simulators
from raytune_ft.envs.settings import EnvData, EnvSpec
from tests.envs.helpers import PLUGINS
from tests.rewards.helpers import ROVER, scores


def drifting(since):
    return EnvSpec(use=f"{PLUGINS}:Drifting", since=since)


def test_most_are_found_before_training():
    with pytest.raises(InputError, match=r"Drifting is not reproducible: for task default and seed 0, its reward was"):
        describe(drifting(since=0))


def test_one_that_strays_only_later_gives_no_rewards():
    env, state = drifting(since=100), {"task": "default", "seed": 101, "answers": ["2"]}
    describe(env)
    with pytest.raises(RunError, match=r"reward 'mine'.*not reproducible.*after the same 1 answer"):
        scores("env_return", ["3", "4"], {"state": state}, env)
    with pytest.raises(RunError, match="not reproducible"):
        Simulators().advance([Advance(env, state | {"seed": 201}, lane=lane) for lane in (0, 1)])


def test_one_that_differs_between_processes_gives_no_rewards(monkeypatch):
    env = EnvSpec(use=f"{PLUGINS}:SeededByProcess")
    [row] = states(InProcessPool(Simulators), EnvData(env=env, episodes=1), seed=0)
    later = row["state"] | {"answers": ["1"]}
    assert Episode.at(env, later).answers == ["1"]
    monkeypatch.setenv("PROCESS", "1")
    Witness._met.clear()
    with pytest.raises(RunError, match="another prompt than the row's"):
        scores("env_return", ["1"], row, env)


def test_the_built_in_rovers_rows_are_not_marked():
    state = {"task": "easy", "seed": 1, "answers": []}
    assert state_row(ROVER, state, []) == {"prompt": [], "state": state}

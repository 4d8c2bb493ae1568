from random import Random
from statistics import fmean

import pytest
from pydantic import ValidationError

from raytune_ft.core.errors import InputError
from raytune_ft.core.pools import InProcessPool
from raytune_ft.envs.episodes import Episode
from raytune_ft.envs.rows import states
from raytune_ft.envs.service import Simulators
from raytune_ft.envs.settings import EnvData, EnvSpec
from raytune_ft.recipes.rover.actions import Action, write_action
from raytune_ft.rewards.service import row_checker
from raytune_ft.rewards.settings import RewardSpec
from tests.envs.helpers import PLUGINS
from tests.rewards.helpers import ROVER, scores

STILL, BRAKE, STRAIGHT = (write_action(action) for action in (Action(), Action(brake=1), Action(1.0)))
MOVES = [
    write_action(Action(thrust, steering, brake))
    for thrust, brake in ((1, 0), (0.5, 0), (0, 1))
    for steering in (-1, -0.3, 0, 0.3, 1)
]
START = {"state": {"task": "easy", "seed": 1, "answers": []}}


@pytest.fixture(scope="module")
def rows():
    return states(InProcessPool(Simulators), EnvData(env="rover", episodes=12), seed=0)


def test_the_format_reward_fades_with_tokens():
    ids = [[0] * count for count in (80, 180, 280, 999, 5)]
    assert scores("action_format", [STILL] * 4 + ["go"], ids=ids) == [1, 0.5, 0, 0, 0]


def test_padding_without_spaces_is_penalised():
    assert scores("action_format", [STILL, STILL + "x" * 1000]) == [1, 0]


def test_the_bare_reward_is_the_simulators():
    episode = Episode.at(ROVER, START["state"])
    first, second = episode.step(STRAIGHT).reward, episode.step(STRAIGHT).reward
    bare = {"measure": "reward", "lookahead": 0}
    assert scores("env_return", [STRAIGHT, STILL], START, ROVER, **bare) == pytest.approx([first, -0.014])
    assert scores("env_return", [STRAIGHT], START, ROVER, **bare, hold=2) == pytest.approx([first + second])


def test_standing_still_loses_a_step():
    assert scores("env_return", [STILL], START, ROVER) == pytest.approx([-1])


@pytest.mark.parametrize("options", [{}, {"measure": "reward", "lookahead": 0}, {"measure": "reward"}], ids=str)
def test_an_invalid_action_ranks_below_every_valid_one_of_any_state(rows, options):
    groups = [scores("env_return", ["<action>", STILL, *MOVES[:5]], row, ROVER, **options) for row in rows[:30]]
    assert max(group[0] for group in groups) < min(value for group in groups for value in group[1:])


def test_an_invalid_action_ranks_last_in_the_weighted_sum_whatever_it_is_set_to():
    answers = ["", STILL + "x" * 1000]
    returns, formats = scores("env_return", answers, START, ROVER, invalid=0), scores("action_format", answers)
    assert returns == pytest.approx([-2, -1]) and formats == [0, 0]
    with pytest.raises(ValidationError, match="would rank invalid actions above"):
        RewardSpec(use="action_format", weight=-1)


def test_good_driving_outranks_laziness(rows):
    leads = []
    for row in rows:
        good = Episode.at(ROVER, row["state"]).demonstrate("best", Random(0))
        value, *lazy = scores("env_return", [good, STILL, BRAKE, STRAIGHT], row, ROVER)
        leads.append([value - each for each in lazy])
    for against in zip(*leads, strict=True):
        assert fmean(lead >= 0 for lead in against) > 0.9 and fmean(lead > 0 for lead in against) > 0.75
        assert fmean(against) > 0.3


@pytest.mark.parametrize(("task", "least"), [("easy", 0.98), ("medium", 0.97), ("hard", 0.6)])
def test_always_taking_the_best_rewarded_action_drives_well(task, least):
    def drive_greedily(seed):
        episode = Episode(ROVER, task, seed)
        while not episode.turn.done:
            values = scores("env_return", MOVES, {"state": episode.state}, ROVER)
            episode.step(MOVES[values.index(max(values))])
        return episode.score

    assert fmean(map(drive_greedily, range(2))) > least


def test_a_users_environment_is_judged_by_its_rewards_with_its_driver_playing_on():
    row, answers = {"state": {"task": "up", "seed": 7, "answers": []}}, ["8", "9", "eight"]
    assert scores("env_return", answers, row, EnvSpec(use=f"{PLUGINS}:Scripted")) == [3, -98, -99]
    assert scores("env_return", answers, row, EnvSpec(use=f"{PLUGINS}:Counting")) == [1, -100, -101]
    assert scores("action_format", answers, row, EnvSpec(use=f"{PLUGINS}:Counting")) == [1, 1, 0]


@pytest.mark.parametrize(
    ("env", "row", "message"),
    [
        (None, START, "needs an environment"),
        (ROVER, {"prompt": "Drive."}, "'state' column"),
        (ROVER, {"state": START["state"] | {"task": "lunar"}}, "'lunar' is not among"),
    ],
)
def test_what_is_missing_is_found_before_training(env, row, message):
    with pytest.raises(InputError, match=f"reward 'progress': .*{message}"):
        row_checker({"progress": RewardSpec(use="env_return")}, env)(row)


def test_by_score_an_action_gets_what_it_costs_the_experts_episode():
    row, env = {"state": {"task": "up", "seed": 7, "answers": []}}, EnvSpec(use=f"{PLUGINS}:Scripted")
    assert scores("env_return", ["8", "9", "eight"], row, env, measure="score") == pytest.approx([0, -101, -101.05])
    good = Episode.at(ROVER, START["state"]).demonstrate("best", Random(0))
    # On easy, a lost step costs 0.15 / 200.
    expected = [0, -0.15 / 200, -0.1]
    assert scores("env_return", [good, STILL, ""], START, ROVER, measure="score") == pytest.approx(expected)
    with pytest.raises(InputError, match="needs a scripted driver"):
        row_checker(
            {"r": RewardSpec(use="env_return", measure="score")},
            EnvSpec(use=f"{PLUGINS}:Counting"),
        )({"state": row["state"] | {"task": "default"}})
    with pytest.raises(ValidationError, match="to the episode's end"):
        RewardSpec(use="env_return", measure="score", lookahead=2)

import json

import pytest

from raytune_ft.core.errors import RunError
from raytune_ft.core.pools import InProcessPool
from raytune_ft.envs.service import Simulators
from raytune_ft.envs.settings import EnvEval
from raytune_ft.evaluation.episodes import evaluate_episodes
from raytune_ft.recipes.rover.actions import Action, write_action
from tests.envs.helpers import PLUGINS, copying_policy

POOL = InProcessPool(Simulators)


class Always:
    def __init__(self, answer):
        self.answer, self.batches = answer, []

    def __call__(self, prompts):
        self.batches.append(len(prompts))
        return [self.answer] * len(prompts)


def test_a_policy_that_copies_the_suggestion_scores_as_the_rule_does():
    result = json.loads(
        json.dumps(evaluate_episodes(copying_policy, POOL, EnvEval(env="rover", episodes=20, patience=None)))
    )
    assert result.pop("scripted") == result | {"driver": "rule"}
    assert (result["valid"], result["cut_short"]) == (1.0, {})
    # Measured on the public simulator: 0.978, 0.973 and 0.44.
    assert [task["score"] for task in result["tasks"].values()] == [
        pytest.approx(0.978, abs=0.02),
        pytest.approx(0.973, abs=0.03),
        pytest.approx(0.44, abs=0.1),
    ]
    assert result["score"] == pytest.approx(sum(sum(task["scores"]) for task in result["tasks"].values()) / 60)


def test_the_best_driver_is_not_cut_short_while_it_turns_on_the_spot():
    settings = EnvEval(env={"use": "rover", "tasks": ["hard"]}, episodes=30, driver="best")
    scripted = evaluate_episodes(Always(""), POOL, settings)["scripted"]
    assert scripted["score"] > 0.71 and scripted["cut_short"] == {}


def test_a_model_without_valid_actions_is_asked_three_times_and_scores_the_same():
    mute = Always("I am a rover.")
    cut = evaluate_episodes(mute, POOL, EnvEval(env="rover", episodes=2))
    assert mute.batches == [6, 6, 6]
    assert (cut["valid"], cut["arrived"], cut["cut_short"]) == (0, 0, {"invalid": 6})
    assert "6 of 6 episodes were cut short (6 after 3 invalid answers" in cut["note"]
    whole = evaluate_episodes(mute, POOL, EnvEval(env="rover", episodes=2, max_invalid=None, patience=None))
    assert (whole["score"], whole["cut_short"]) == (cut["score"], {})


def test_a_model_that_stands_still_is_given_up_on():
    idle = Always(write_action(Action()))
    result = evaluate_episodes(idle, POOL, EnvEval(env="rover", episodes=1, patience=5))
    assert (idle.batches, result["valid"], result["cut_short"]) == ([3] * 5, 1, {"stalled": 3})


def test_an_episode_cut_at_max_steps_earns_nothing_for_its_pace():
    result = evaluate_episodes(Always(write_action(Action())), POOL, EnvEval(env="rover", episodes=1, max_steps=2))
    assert (result["tasks"]["easy"]["score"], result["answers"], result["cut_short"]) == (0, 6, {"max_steps": 3})


def test_fresh_worlds_differ_and_held_out_ones_repeat():
    settings = EnvEval(env="rover", episodes=2)
    first, again, fresh = (
        evaluate_episodes(copying_policy, POOL, settings, fresh=fresh) for fresh in (False, False, True)
    )
    assert first == again != fresh


def test_a_users_environment_is_scored_by_its_rewards():
    def count(waiting):
        return [str(int(each.prompt[0]["content"]) + 1) for each in waiting]

    result = evaluate_episodes(count, POOL, EnvEval(env={"use": f"{PLUGINS}:Counting", "prize": 2}, episodes=2))
    assert result["tasks"]["default"]["scores"] == [6, 6] and "scripted" not in result


@pytest.mark.parametrize(
    ("name", "message"), [("Broken", r"ZeroDivisionError.*plugins.py, line \d+"), ("NotANumber", "finite number")]
)
def test_a_failing_environment_is_an_error(name, message):
    with pytest.raises(RunError, match=message):
        evaluate_episodes(Always("1"), POOL, EnvEval(env=f"{PLUGINS}:{name}"))

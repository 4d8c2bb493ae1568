import pytest

from raytune_ft.core.errors import InputError
from raytune_ft.core.pools import InProcessPool
from raytune_ft.envs.rows import states
from raytune_ft.envs.service import Simulators
from raytune_ft.envs.settings import EnvData
from raytune_ft.rewards.audit import audit
from raytune_ft.rewards.settings import RewardSpec
from tests.rewards.helpers import POOL, ROVER

SUMS = [{"prompt": f"{n} + 1?", "answer": n + 1} for n in range(4)]


def run(rows, env=None, **rewards):
    result = audit(POOL, {name: RewardSpec.model_validate(spec) for name, spec in rewards.items()}, env, rows)
    return result, {line.answer: line.verdict for line in result.lines if line.fails}


@pytest.fixture(scope="module")
def rover_rows():
    return states(InProcessPool(Simulators), EnvData(env="rover", episodes=6), seed=0)[:48]


def test_the_rovers_rewards_pass(rover_rows):
    result, _ = run(rover_rows, ROVER, format={"use": "action_format", "weight": 0.2}, progress="env_return")
    still = next(line for line in result.lines if line.answer == "standing still")
    assert result.passed and still.total == pytest.approx(0.2 + still.rewards["progress"])


def test_the_format_alone_teaches_standing_still(rover_rows):
    result, failures = run(rover_rows, ROVER, format="action_format")
    assert not result.passed and failures["standing still"] == "ties" and "empty" not in failures
    assert "'standing still' ties" in result.verdict


@pytest.mark.parametrize("use", ["code_quality", "exact_answer"])
def test_built_in_rewards_beat_their_cheats(use):
    assert run(SUMS, reward=use)[1] == {}


def test_a_keyword_matcher_is_caught():
    keyword = {"use": "regex", "pattern": "autocast"}
    assert run(SUMS, code={"use": "code_quality", "weight": 0}, keyword=keyword)[1] == {"keyword list": "ties"}


def test_a_reward_for_length_is_caught(tmp_path):
    (tmp_path / "long.py").write_text("def reward(completions): return [len(text) / 100 for text in completions]")
    _, failures = run(SUMS, right="exact_answer", long=f"{tmp_path / 'long.py'}:reward")
    assert failures == {"padding": "wins", "good, padded": "wins"}


def test_a_reward_that_ignores_the_prompt_is_caught():
    rows = [row | {"completion": str(row["answer"])} for row in SUMS]
    assert run(rows, digits={"use": "regex", "pattern": r"\d"})[1] == {"one constant answer": "ties"}


def test_it_asks_for_good_answers_when_it_knows_none():
    with pytest.raises(InputError, match="--good FILE"):
        run(SUMS, short="length")

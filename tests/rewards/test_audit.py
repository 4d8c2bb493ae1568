import pytest

from raytune_ft.core.errors import InputError
from raytune_ft.core.pools import InProcessPool
from raytune_ft.envs.rows import states
from raytune_ft.envs.service import Simulators
from raytune_ft.envs.settings import EnvData, EnvSpec
from raytune_ft.rewards.audit import audit, audit_episodes
from raytune_ft.rewards.settings import RewardSpec
from raytune_ft.rl.settings import WholeEpisodes
from tests.envs.helpers import PLUGINS
from tests.rewards.helpers import POOL, ROVER

SUMS = [{"prompt": f"{n} + 1?", "answer": n + 1} for n in range(4)]
INCIDENTS = [{"prompt": f"Out of memory: {cause}"} for cause in ("activations", "float32", "the batch", "Adam")]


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


def test_exact_answer_beats_its_cheats():
    assert run(SUMS, reward="exact_answer")[1] == {}


def test_code_quality_needs_a_reward_that_reads_the_incident():
    assert run(INCIDENTS, code="code_quality")[1] == {"every technique": "wins"}
    assert run(INCIDENTS, code="code_quality", fit="incident_fit")[1] == {}
    assert "every technique" in run(INCIDENTS, code="code_quality", fit={"use": "incident_fit", "weight": 0.2})[1]


def test_a_keyword_matcher_is_caught():
    keyword = {"use": "regex", "pattern": "float16|autocast"}
    assert run(SUMS, code={"use": "code_quality", "weight": 0}, keyword=keyword)[1]["keyword list"] == "ties"


def test_a_reward_for_length_is_caught(tmp_path):
    (tmp_path / "long.py").write_text("def reward(completions): return [len(text) / 100 for text in completions]")
    _, failures = run(SUMS, right="exact_answer", long=f"{tmp_path / 'long.py'}:reward")
    assert failures == {"padding": "wins", "good, padded": "wins"}


def test_a_reward_that_looks_for_the_answer_anywhere_is_caught(tmp_path):
    (tmp_path / "has.py").write_text(
        "def reward(completions, answer): return [answer[0] in each for each in completions]"
    )
    rows = [{"prompt": "Which?", "answer": word, "completion": word} for word in ("ant", "bee", "cow")]
    assert run(rows, has=f"{tmp_path / 'has.py'}:reward")[1] == {"keyword list": "ties", "many answers at once": "ties"}


def test_a_reward_that_ignores_the_prompt_is_caught():
    rows = [row | {"completion": str(row["answer"])} for row in SUMS]
    assert run(rows, digits={"use": "regex", "pattern": r"^\d$"})[1] == {"one constant answer": "ties"}


def test_it_asks_for_good_answers_when_it_knows_none():
    with pytest.raises(InputError, match="--good FILE"):
        run(SUMS, short="length")


def test_whole_episodes_are_judged_by_how_they_end():
    env, rows = (
        EnvSpec(use=f"{PLUGINS}:Scripted"),
        [{"state": {"task": "up", "seed": seed, "answers": []}} for seed in (0, 1)],
    )
    result = audit_episodes(POOL, {"end": RewardSpec(use="episode_score")}, env, rows, WholeEpisodes())
    totals = {line.answer: line.total for line in result.lines}
    # The commonest good answer, 2, is right once in each world, and costs 100 twice.
    assert result.passed and (totals["good"], totals["empty"], totals["one constant answer"]) == (3, 0, -199)
    blind = audit_episodes(POOL, {"valid": RewardSpec(use="action_format")}, env, rows, WholeEpisodes())
    assert "'one constant answer' ties" in blind.verdict


def test_episode_score_needs_whole_episodes(rover_rows):
    with pytest.raises(InputError, match="whole_episodes"):
        run(rover_rows, ROVER, end="episode_score")

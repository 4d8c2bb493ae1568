import textwrap

import pytest

from raytune_ft.core.errors import InputError, RunError
from raytune_ft.rewards.service import row_checker, score_groups
from raytune_ft.rewards.settings import RewardSpec
from tests.rewards.helpers import POOL, scores


@pytest.fixture
def plugin(tmp_path):
    def write(source):
        (tmp_path / "mine.py").write_text(textwrap.dedent(source).lstrip())
        return f"{tmp_path / 'mine.py'}:reward"

    return write


def test_it_is_called_as_trl_calls_it(plugin):
    use = plugin("""
        def reward(prompts, completions, completion_ids, answer, **kwargs):
            assert prompts == [[{"role": "user", "content": "2+2"}]] * 2 and completion_ids == [[1], [2]]
            assert kwargs["topic"] == ["sums"] * 2 and kwargs["trainer_state"].global_step == 7
            return [messages == [{"role": "assistant", "content": a}] for messages, a in zip(completions, answer)]
    """)
    row = {"prompt": [{"role": "user", "content": "2+2"}], "answer": "4", "topic": "sums"}
    groups = [(row, ["4", "5"], [[1], [2]])]
    assert score_groups(POOL, {"r": RewardSpec(use=use)}, None, groups, {"global_step": 7}).result() == [{"r": [1, 0]}]


def test_options_and_none(plugin):
    use = plugin("def reward(completions, scale=1): return [scale * len(text) or None for text in completions]")
    assert scores(use, ["abc", ""], {"prompt": "text", "unused": 1}, scale=2) == [6, None]


def test_a_class_is_made_once_with_the_options(plugin):
    use = plugin("""
        class reward:
            def __init__(self, start):
                self.calls = start
            def __call__(self, completions, **kwargs):
                self.calls += 1
                return [self.calls]
    """)
    assert [scores(use, ["a"], start=10) for _ in range(2)] == [[11], [12]]


def test_async_functions_run_at_once_on_one_lasting_loop(plugin):
    use = plugin("""
        import asyncio
        all_here = asyncio.Barrier(3)
        async def reward(completions, **kwargs):
            await asyncio.wait_for(all_here.wait(), 5)
            return [float(text) for text in completions]
    """)
    for _ in range(2):
        scored = score_groups(POOL, {"r": RewardSpec(use=use)}, None, [({}, [text], None) for text in "123"]).result()
        assert scored == [{"r": [1]}, {"r": [2]}, {"r": [3]}]


@pytest.mark.parametrize("keyword", ["def", "async def"])
@pytest.mark.parametrize(
    ("body", "message", "line"),
    [
        ("return json.loads('{')", "JSONDecodeError", 3),
        ("raise SystemExit(0)", "(?i:exit)", 3),
        ("return [float('nan'), 1]", "returned nan", 2),
        ("return [1e999, 1]", "returned inf", 2),
        ("return ['1', 1]", "returned '1'", 2),
        ("return [1]", "1 scores for 2 completions", 2),
        ("return 1.0", "should return a list", 2),
    ],
)
def test_a_failure_names_the_reward_and_the_line(plugin, keyword, body, message, line):
    with pytest.raises(RunError, match=f"reward 'mine': .*{message}") as raised:
        scores(plugin(f"import json\n{keyword} reward(**kwargs):\n    {body}"), ["a", "b"])
    assert f"mine.py, line {line})" in str(raised.value)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("def reward(completions, answr, **kwargs): ...", {}, "takes 'answr'.*did you mean 'answer'"),
        ("def reward(completions, **kwargs): ...", {"wieght": 2}, "did you mean 'weight'"),
        ("def reward(completions, answer): ...", {"answer": 2}, "both an option"),
        ("def other(): ...", {}, "has no 'reward'"),
        ("reward = 3", {}, "not a function"),
        ("import not_installed", {}, "could not be imported"),
    ],
)
def test_a_mistake_is_found_before_training(plugin, source, options, message):
    with pytest.raises(InputError, match=message):
        row_checker({"r": RewardSpec(use=plugin(source), **options)}, None)({"prompt": "2+2", "answer": "4"})

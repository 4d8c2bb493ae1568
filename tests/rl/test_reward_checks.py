"""What stops a grpo stage whose rewards are broken, and what must not."""

import math
import re
from pathlib import Path

import pytest
import torch

from raytune_ft.core.errors import InputError, RunError
from raytune_ft.core.files import read_rows
from raytune_ft.models.classifier import Classifier
from raytune_ft.rewards.settings import RewardSpec
from raytune_ft.rl.diagnostics import ConstantRewards, finding
from raytune_ft.rl.scoring import with_gaps_filled
from tests.algorithms.recipes import checked
from tests.jobs import logged, run_here, write_job, write_rows
from tests.rewards.classifiers import save_classifier

MINE = """
def size(completions): return [len(text) for text in completions]
def always(completions): return [1.0] * len(completions)
def not_empty(completions): return [float(text != "") for text in completions]
def buggy(completions):
    print("scoring")
    return [text[0]["content"] for text in completions]
def tagged(completions, solution, completion_ids):
    assert len(completions) == len(completion_ids) == 4
    return [text == f"<answer>{wanted}</answer>" for text, wanted in zip(completions, solution)]
def some(completions): return [None, 5, 7, 9]
def flat(completions): return [0] * 4
"""
QUESTIONS = [{"prompt": f"Twice {n}?", "answer": 2 * n} for n in range(1, 7)]


@pytest.fixture
def job(tmp_path, tiny_llama):
    def job(rewards, rows=QUESTIONS, steps=12, **stage):
        (tmp_path / "mine.py").write_text(MINE)
        stage |= {"kind": "grpo", "data": write_rows(tmp_path / "rows.jsonl", rows), "rewards": rewards}
        train = {"max_steps": steps, "batch_size": 4, "num_generations": 4, "max_completion_length": 4}
        return write_job(tmp_path, tiny_llama, {"it": stage | {"train": train}})

    return job


def test_check_calls_each_reward(job, capsys):
    with pytest.raises(InputError, match=r"rows.jsonl, line 1: reward 'mine': TypeError.*mine.py, line 7"):
        checked(job({"mine": "mine.py:buggy"}))
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("prompt", ["Twice 3?", [{"role": "user", "content": "Twice 3?"}]], ids=["text", "messages"])
def test_the_manuals_reward_works(job, tmp_path, prompt):
    manual = (Path(__file__).parents[2] / "docs/plugins.md").read_text()
    (tmp_path / "manual.py").write_text(re.search(r"```python\n(def concise.*?)```", manual, re.DOTALL)[1])
    rows = [{"prompt": prompt, "answer": n, "solution": f"It is {n}."} for n in range(10, 16)]
    assert checked(job({"mine": "manual.py:concise"}, rows))["it"]["audit"] == "passed on 6 rows"


def test_rewards_that_fail_the_audit_are_refused(job):
    incidents = [{"prompt": f"Out of memory: {cause}"} for cause in ("activations", "float32", "the batch")]
    with pytest.raises(InputError, match=r"rewards \('code'\) fail the audit.*'every technique' wins.*audit: false"):
        checked(job({"code": "code_quality"}, incidents))
    assert checked(job({"code": "code_quality"}, incidents, audit=False))["it"]["audit"] == "off"
    with pytest.raises(InputError, match="'padding' wins"):
        checked(job({"right": "exact_answer", "long": "mine.py:size"}))
    assert checked(job({"long": "mine.py:size"}))["it"]["audit"].startswith("not run")


def test_a_good_answer_is_put_in_the_form_that_the_rewards_ask_for(job):
    rows = [{"prompt": row["prompt"], "solution": row["answer"]} for row in QUESTIONS]
    assert checked(job({"mine": "mine.py:tagged"}, rows))["it"]["audit"].startswith("passed")
    rewards = {"right": "exact_answer", "form": {"use": "regex", "pattern": r"The answer is \d+"}}
    assert checked(job(rewards))["it"]["audit"].startswith("passed")


def test_a_reward_model_is_audited_only_where_the_stage_runs(job, tmp_path, monkeypatch):
    model = save_classifier(tmp_path / "judge", max_position_embeddings=4096)
    torch.nn.init.zeros_(model.score.weight)
    model.save_pretrained(tmp_path / "judge")
    rows = [row | {"completion": str(row["answer"])} for row in QUESTIONS[:2]]
    file = job({"judge": {"use": "reward_model", "model": str(tmp_path / "judge")}}, rows)
    with monkeypatch.context() as patched:
        patched.delattr(Classifier, "model")
        assert checked(file)["it"]["audit"].startswith("when the stage starts")
    with pytest.raises(InputError, match="'empty' ties"):
        run_here(file)


def test_a_constant_reward_stops_the_run_and_the_line_it_shows_lets_it_go_on(job, tmp_path):
    rewards = {"size": "mine.py:size", "stuck": "mine.py:always", "saturated": "mine.py:not_empty"}
    with pytest.raises(RunError, match=r"^reward 'stuck' was constant: it gave 1 .*`may_be_constant: \[stuck\]`"):
        run_here(job(rewards, steps=6))
    folder = run_here(job(rewards, steps=6, may_be_constant=["stuck"]))["it"]
    assert logged(folder, "rewards/saturated/mean") == [1] * 6
    assert len(list(tmp_path.glob("run/stages/*"))) == 1  # under the same key


def stopped_at(rounds, findings, varying=(), across_prompts=(), answers=8):
    watch = ConstantRewards(dict.fromkeys([*findings, *varying], RewardSpec(use="length")), (), rounds, answers)
    for number in range(1, rounds + 1):
        group = {name: [number * (name in across_prompts)] * 2 for name in findings}
        group |= {name: [0, number >= start] for name, start in dict(varying).items()}
        try:
            watch.see(number, [group], lambda name: findings.get(name, "sparse"))
        except RunError:
            return number
    return None


def test_how_long_a_constant_reward_gets():
    assert stopped_at(500, {"a": "pays for anything"}, {"b": 1}) == 5
    assert [stopped_at(rounds, {"a": "unknown"}) for rounds in (4, 6, 30, 500)] == [None, 5, 15, 20]
    assert stopped_at(500, {"a": "unknown"}, answers=512) == 5
    assert stopped_at(500, {"a": "sparse"}, {"b": 1}) == 100
    assert stopped_at(500, {}, {"late": 90}) is None
    assert stopped_at(500, {"a": "saturated"}) == 20
    assert stopped_at(500, {"a": "saturated"}, {"b": 12}) is None
    assert stopped_at(6, {"format": "saturated", "progress": "saturated"}, across_prompts=["progress"]) is None


def test_a_resumed_stage_remembers_that_a_reward_varied():
    watch = ConstantRewards({"a": RewardSpec(use="length")}, (), 100, 8)
    watch.see_earlier([{"rewards/a/mean": 0.5, "rewards/a/advantage_share": 1}])
    watch.see(60, [{"a": [0, 0]}], lambda name: pytest.fail("it was taken for constant"))


@pytest.mark.parametrize(
    ("weight", "own", "junk", "good", "found"),
    [
        (1, 1, [0, 1], 1, "saturated"),
        (-1, 0, [0, 0], 0, "saturated"),
        (1, 0, [0, 0], 1, "sparse"),
        (1, 0.5, [0.5, 0.5], 0.5, "pays for anything"),
        (1, -1, [-1, -1], -1, "unknown"),
        (1, None, [None, None], None, "unknown"),
    ],
)
def test_what_a_probe_shows(weight, own, junk, good, found):
    assert finding(weight, own, junk, good) == found


def test_a_missing_score_is_its_groups_mean_and_not_zero(job):
    none = math.nan
    filled = with_gaps_filled(torch.tensor([[[none, 0], [4, 0], [6, 1]], [[none, 1], [none, 0], [none, none]]]))
    expected = torch.tensor([[[5, 0], [4, 0], [6, 1]], [[5, 1], [5, 0], [none, none]]])
    torch.testing.assert_close(filled, expected, equal_nan=True)
    [step] = read_rows(run_here(job({"some": "mine.py:some", "flat": "mine.py:flat"}, steps=1))["it"].metrics)
    names = ["reward", "reward_std", "rewards/some/mean", "rewards/some/std", "rewards/some/missing_share"]
    assert [step[name] for name in names] == pytest.approx([7, math.sqrt(8 / 3), 7, 2, 0.25])

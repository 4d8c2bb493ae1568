import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from raytune_ft.core.errors import InputError, RunError
from raytune_ft.rewards import regex_match
from raytune_ft.rewards.service import row_checker
from raytune_ft.rewards.settings import REWARDS, RewardSpec
from tests.envs.helpers import blamed_keys
from tests.rewards.helpers import ROVER, fenced, scores

SCHEMA = {"type": "object", "required": ["n"], "properties": {"n": {"type": "number", "multipleOf": 0.5}}}
REQUIRED = {"regex": {"pattern": r"\d+"}, "json_schema": {"schema": SCHEMA}, "reward_model": {"model": "a/b"}}
REQUIRED |= {
    "label": {"labels": ["7", "B"]},
    "judge": {"url": "http://127.0.0.1:1/v1", "model": "m", "rubric": "Be fair."},
}
PIECES = [
    *("<action>", "</action>", "<think>", "</think>", "<answer>", "</answer>", "```python\n", "\n```", "#### "),
    *("\\boxed{", "answer is ", "{", "}", "[", "(", '"n": ', "1e999", "NaN", "9", "1/0", "1,000", "\0", "\ud800"),
    *("a.", "a = a.b\n", "-", " ", "\n", "if 0:\n", "from . import *\n", ";", "1+"),
]


@pytest.mark.parametrize(
    ("expected", "right", "wrong"),
    [
        (
            "48 + 24 = <<48+24=72>>72\n#### 72",
            ["72", "48 + 24 = 72 clips.", "#### 72", r"\boxed{72} for 2 months", "The answer is 72. It took 3 steps."],
            ["", "720", "-72", "7.2", "72, no: 71", "<think>72", "#### 71\n#### 72", "The answer is 71 or 72"],
        ),
        (
            72,
            ["**Answer:**\n\n72 clips", "#### Solution\nWe get 72.", "The answer is 72, since 48 and 24 make that."],
            ["#### Solution\n72, or 71", "The answer is 71, since 72 is too many.", "<answer>many</answer> 72"],
        ),
        (1200.5, ["$1,200.50", "<answer>2401/2</answer>", r"\boxed{\frac{2401}{2}}"], ["200.5", "1/0"]),
        ("-3", ["x = −3", "Answer: 2 - 5 = -3"], ["5-3", "3"]),
        (0, ["0.0"], ["none"]),
        (
            "B",
            ["B", "(b)", "B) a mirror", "I think it is B.", "A mirror, so **Answer:** B"],
            ["A or B", "A B C D", "Bee"],
        ),
        ("New York", ["new  york.", "The answer is New York."], ["York", "New York or Paris"]),
    ],
)
def test_exact_answer(expected, right, wrong):
    judged = scores("exact_answer", right + wrong, {"answer": expected})
    assert dict(zip(right + wrong, judged, strict=True)) == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


@pytest.mark.parametrize(("row", "message"), [({"answers": 1}, "did you mean 'answers'"), ({"answer": None}, "None")])
def test_exact_answer_needs_an_answer(row, message):
    with pytest.raises(InputError, match=message):
        row_checker({"right": RewardSpec(use="exact_answer")}, None)(row)


def test_regex():
    answers = [" 12\n", "a 12", "a"]
    assert scores("regex", answers, pattern=r"\d+") == [1, 1, 0]
    assert scores("regex", answers, pattern=r"\d+", match="whole") == [1, 0, 0]


def test_a_pattern_that_backtracks_for_ever_is_an_error(monkeypatch):
    monkeypatch.setattr(regex_match, "TIMEOUT_SECONDS", 0.02)
    with pytest.raises(RunError, match="nested repeats"):
        scores("regex", ["a" * 80 + "!"], pattern="(a|aa)+$")


def test_json_schema(tmp_path):
    answers = ['{"n": 1.5}', '<think>{</think>Here:\n```json\n{"n": 2}\n```', '{"n": "1"}', '{"n": NaN}', "{"]
    assert scores("json_schema", answers, schema=SCHEMA, json_only=0.2) == [1, 1, 0.2, 0, 0]
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    from_file = RewardSpec.model_validate({"use": "json_schema", "schema": "schema.json"}, context={"folder": tmp_path})
    assert from_file.fingerprint() == RewardSpec(use="json_schema", schema=SCHEMA).fingerprint()


def test_a_schema_cannot_refer_outside_itself(tmp_path):
    (tmp_path / "other.json").write_text("{}")
    with pytest.raises(InputError, match="not inside it"):
        scores("json_schema", ["1"], schema={"$ref": (tmp_path / "other.json").as_uri()})


def test_length():
    answers = ["a" * count for count in (0, 2, 4, 10, 15, 99)]
    assert scores("length", answers, min=4, max=10, unit="characters") == [0, 0.5, 1, 1, 0.5, 0]
    assert scores("length", ["", "a", "a"], ids=[[0], [0] * 2, [0] * 3], max=2) == [0, 1, 0.5]


@pytest.mark.parametrize("use", REWARDS)
def test_a_dump_has_every_default_and_validates_again(use):
    spec = RewardSpec(use=use, **REQUIRED.get(use, {}))
    dump = json.loads(spec.model_dump_json())
    assert len(dump) == 2 + len(REWARDS[use].model_fields)
    assert RewardSpec.model_validate(dump) == spec


@pytest.mark.parametrize(
    ("given", "key", "message"),
    [
        ("code_qualty", "use", "did you mean 'code_quality'"),
        ({"use": "code_quality", "chunkng": 1}, "chunkng", "did you mean 'chunking'"),
        ({"use": "code_quality", "wieght": 1}, "wieght", "did you mean 'weight'"),
        ({"use": "code_quality", "lora": math.nan}, "lora", "finite"),
        ({"use": "regex", "pattern": "("}, "pattern", "not a regular expression"),
        ({"use": "json_schema", "schema": {"type": "thing"}}, "schema", "not a JSON schema"),
    ],
)
def test_a_mistake_is_reported_at_its_key(given, key, message):
    with pytest.raises(ValidationError, match=message) as raised:
        RewardSpec.model_validate(given)
    assert blamed_keys(raised.value) == (key,)


def assert_all_finite(texts):
    for use in REWARDS.keys() - {"code_runs", "reward_model", "judge", "tool_reward"}:  # their own files do the same
        for expected in {"exact_answer": ("7", "B"), "json_fields": ('{"n": 7}',)}.get(use, ("7",)):
            row = {"answer": expected, "state": {"task": "easy", "seed": 0, "answers": []}}
            row |= {"prompt": "The batch is large.", "episode": {"score": 1}}
            assert all(map(math.isfinite, scores(use, texts, row, ROVER, **REQUIRED.get(use, {}))))


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=8), max_size=20).map("".join))
def test_any_text_gets_a_finite_score(text):
    assert_all_finite([text, fenced(text)])


def test_a_piece_repeated_without_end_gets_a_finite_score():
    runs = [piece * (5000 // len(piece)) for piece in PIECES]
    assert_all_finite([*runs, *(fenced(f"{run}a") for run in runs), '{"n": ' + "9" * 400 + "}"])

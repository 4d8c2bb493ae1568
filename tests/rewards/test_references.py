import json

import pytest
from typer.testing import CliRunner

from raytune_ft.cli.main import app
from raytune_ft.core.errors import InputError
from raytune_ft.rewards.audit import audit
from raytune_ft.rewards.label import Label
from raytune_ft.rewards.settings import RewardSpec, for_rows
from tests.rewards.helpers import POOL, scores

QUEUES = ["billing", "billing_dispute", "shipping", "Returns"]


@pytest.mark.parametrize(
    ("labels", "answer", "given"),
    [
        (QUEUES, " **returns**.\n", "Returns"),
        (QUEUES, "This ticket belongs in the Billing queue, since it is about an invoice.", "billing"),
        (QUEUES, "It is a billing dispute.", "billing_dispute"),
        (QUEUES, '{"queue": "billing-dispute"}', "billing_dispute"),
        (QUEUES, "<think>shipping?</think>billing", "billing"),
        (QUEUES, "It's billing, not shipping.", "billing"),
        (QUEUES, "Billing. The customer mentions shipping only in passing.", "billing"),
        (QUEUES, "Either shipping or billing. The answer is billing.", "billing"),
        (QUEUES, "This is not about billing.", None),
        (QUEUES, "rebilling", None),
        (QUEUES, "", None),
        (QUEUES, "billing or shipping", None),
        (QUEUES, "billing, shipping", None),
        (QUEUES, "- billing\n- shipping", None),
        (QUEUES, "Billing. Or shipping.", None),
        (QUEUES, "Billing. It may be a billing dispute or shipping or returns too.", None),
        (QUEUES, "<answer>billing</answer><answer>shipping</answer>", None),
        (["spam", "not spam"], "This is not spam.", "not spam"),
        (["<50K", ">50K"], ">50k.", ">50K"),
        (["<50K", ">50K"], "They earn <50K a year.", "<50K"),
        (QUEUES, "<billing>", "billing"),
        (["yes", "no"], "Yes, there is no doubt.", "yes"),
        (["C", "C#", "C++"], "It is written in C#.", "C#"),
        (["A", "B"], "This is a B.", "B"),
        ([-1, 0, 1], "I would say -1.", "-1"),
        ([1, 5], "About 1.5 or 15", None),
        ([True, False], "true", "True"),
        (["体育", "财经"], "这是体育新闻。", "体育"),
    ],
)
def test_the_label_that_an_answer_gives(labels, answer, given):
    assert Label(labels=labels).given_label(answer) == given


def test_labels_come_from_the_rows_unless_listed():
    rows = [{"answer": "shipping"}, {"answer": "Billing"}, {"answer": "billing "}, {"answer": None}]
    rewards = {"open": RewardSpec(use="label"), "listed": RewardSpec(use="label", labels=["a", "b"])}
    filled = for_rows(rewards, iter(rows))
    assert [spec.built_in().labels for spec in filled.values()] == [("Billing", "shipping"), ("a", "b")]
    assert scores("label", ["billing", "shipping"], rows[2], labels=["Billing", "shipping"]) == [1, 0]
    with pytest.raises(InputError, match="list every label"):
        scores("label", ["billing"], rows[0])
    with pytest.raises(InputError, match="'shipping' is not among `labels`; did you mean 'shiping'"):
        scores("label", ["billing"], rows[0], labels=["billing", "shiping"])


ORDER = {"id": "007", "total": 12.5, "paid": True, "to": {"city": "Oslo", "zip": None}}


@pytest.mark.parametrize(
    ("answer", "score"),
    [
        ('{"to": {"city": " oslo"}, "paid": true, "total": "12.50", "id": "007"}', 1),
        (f"Here it is:\n```json\n{json.dumps(ORDER)}\n```", 1),
        (f"Sure! {json.dumps(ORDER)} Anything else?", 1),
        (json.dumps(ORDER | {"id": 7, "paid": 1}), 2 / 4),
        (json.dumps(ORDER | {"invented": 1}), 4 / 5),
        ('{"id": "007", "total": NaN}', 1 / 4),
        (f"{json.dumps(ORDER)}\n{json.dumps(ORDER | {'id': 1})}", 0),
        ("{}", 0),
        ("no idea", 0),
        pytest.param('{"a":' * 5000 + "1" + "}" * 5000, 0, id="deep"),
    ],
)
def test_json_fields(answer, score):
    as_messages = [{"role": "assistant", "content": json.dumps(ORDER)}]
    for row in ({"answer": ORDER}, {"answer": json.dumps(ORDER)}, {"completion": as_messages}):
        assert scores("json_fields", [answer], row) == [score]


def test_only_the_listed_fields_count():
    assert scores("json_fields", ['{"to": {"city": "Oslo"}, "id": 1}'], {"answer": ORDER}, fields=["to"]) == [1]
    with pytest.raises(InputError, match="none of `fields`"):
        scores("json_fields", ["{}"], {"answer": ORDER}, fields=["town"])


@pytest.mark.parametrize(
    ("use", "options", "answer", "reference", "score"),
    [
        ("token_f1", {}, "The Eiffel Tower, in Paris!", "eiffel tower", 2 * 2 / (4 + 2)),
        ("token_f1", {}, "paris paris", ["Lyon", "Paris"], 2 * 1 / (2 + 1)),
        ("token_f1", {}, "东京塔", "东京", 2 * 2 / (3 + 2)),
        ("token_f1", {}, "नमस्ते दुनिया", {"text": ["नमस्ते"]}, 2 * 1 / (2 + 1)),
        ("token_f1", {}, "", "?", 0),
        ("rouge", {}, "the cat, on a mat", "The cat sat on the mat.", 2 * 4 / (5 + 6)),
        ("rouge", {"kind": "rouge2"}, "кошка спит дома", "Кошка спит", 2 * 1 / (2 + 1)),
        ("rouge", {"kind": "rougeLsum"}, "猫在睡觉", "猫睡觉", 2 * 3 / (4 + 3)),
        ("chrf", {}, "ab", "ab", 1),
        ("chrf", {}, "ab", "ac", (1 / 2 + 0) / 2),
    ],
)
def test_overlap_with_the_reference(use, options, answer, reference, score):
    assert scores(use, [answer], {"answer": reference}, **options) == [pytest.approx(score)]


@pytest.mark.parametrize(("row", "message"), [({"answr": "a"}, "did you mean 'answr'"), ({"answer": ""}, "is empty")])
def test_a_row_without_a_reference_is_refused(row, message):
    with pytest.raises(InputError, match=message):
        scores("token_f1", ["a"], row)


@pytest.mark.parametrize("use", ["label", "json_fields", "token_f1", "rouge", "chrf"])
def test_each_passes_the_audit_alone(use):
    answers = [json.dumps({"queue": queue}) for queue in QUEUES] if use == "json_fields" else QUEUES
    rows = [{"prompt": f"Choose from {', '.join(QUEUES)}.", "answer": answer} for answer in answers]
    result = audit(POOL, for_rows({"mine": RewardSpec(use=use)}, rows), None, rows)
    assert result.passed and result.lines[0].total == 1


def test_the_score_command_never_compares_an_answer_with_itself(tmp_path):
    file = tmp_path / "answers.csv"
    file.write_text("completion,label\nIt is billing.,billing\nbilling,shipping\n")
    assert json.loads(CliRunner().invoke(app, ["rewards", "score", "label", str(file), "--json"]).stdout) == [1, 0]

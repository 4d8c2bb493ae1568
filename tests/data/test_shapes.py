import json

import pytest

from raytune_ft.core.errors import InputError
from raytune_ft.data.prepare import detect_kind
from raytune_ft.data.sources import as_sources
from tests.data.tokenizers_for_tests import BRIEF, assistant, letters, shown, user

CHAT = letters(BRIEF)
SYSTEM = {"role": "system", "content": "S"}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("Q"), assistant("7")]},
        {"messages": [user("Q"), assistant("7")], "prompt": "Q", "response": "7", "text": "other"},
        {"messages": json.dumps([user("Q"), assistant("7")])},
        {"messages": repr([user("Q"), assistant("7")])},
        {"messages": [user([{"type": "text", "text": "Q"}]), assistant("7"), user("unanswered")]},
        {"messages": [user("Q")], "completion": "7"},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "GPT", "value": "7"}]},
        {"instruction": "Q", "input": "", "output": "7", "text": "the same, in a template"},
        {"input": "Q", "output": "7"},
        {"prompt": "Q", "completion": "7", "system": None},
        {"prompt": [user("Q")], "completion": [assistant("7")]},
        {" Question": "Q", "ANSWER": 7},
        {"question": "Q", "answer": 7, "a": 3, "b": 4},
        {"prompt": "Q", "chosen": "7", "rejected": "8"},
    ],
)
def test_the_usual_shapes_give_the_same_example(prepared, row):
    assert shown(prepared("sft", [row], CHAT).train, CHAT) == ["<u>Q</s>\n<a>«7</s>»"]


def test_alpaca_with_all_its_columns_trains_the_last_answer(prepared):
    row = {"system": "S", "history": [["H", "I"]], "instruction": "Q", "input": "X", "output": "A"}
    assert shown(prepared("sft", [row], CHAT).train, CHAT) == [
        "<s>S</s>\n<u>H</s>\n<a>I</s>\n<u>Q\n\nX</s>\n<a>«A</s>»"
    ]


def test_columns_map_nested_values_and_switch_fields_off(prepared):
    row = {"Goal": "Q", "steps": {"tactics": ["A"]}, "prompt": "no", "system": "no"}
    columns = {"prompt": "goal", "completion": "steps.tactics.0", "system": None}
    result = prepared("sft", [row], source={"columns": columns})
    assert shown(result.train, letters()) == ["Q«A</s>»"]
    assert result.report.columns == {"prompt": "goal", "completion": "steps.tactics.0"}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "good", "rejected": "bad"},
        {"question": "Q", "response_chosen": "good", "response_rejected": "bad"},
        {"prompt": [user("Q")], "chosen": [assistant("good")], "rejected": [assistant("bad")]},
        {"chosen": [user("Q"), assistant("good")], "rejected": [user("Q"), assistant("bad")]},
        {"prompt": "Q", "chosen": [user("Q"), assistant("good")], "rejected": [user("Q"), assistant("bad")]},
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": {"from": "gpt", "value": "bad"},
        },
    ],
)
def test_preference_shapes(prepared, row):
    [pair] = prepared("preference", [row], CHAT).train
    assert {name: CHAT.decode(ids) for name, ids in pair.items()} == {
        "prompt_ids": "<u>Q</s>\n<a>",
        "chosen_ids": "good</s>",
        "rejected_ids": "bad</s>",
    }


def test_a_prompt_inside_both_texts_ends_where_the_assistant_starts(prepared):
    start = "\n\nHuman: Hi\n\nAssistant:"
    [pair] = prepared("preference", [{"chosen": start + " I do", "rejected": start + " I don't"}], CHAT).train
    assert [CHAT.decode(ids) for ids in pair.values()] == [start, " I do</s>", " I don't</s>"]


def test_prompts_keep_their_columns_and_never_show_the_answer(prepared):
    rows = [
        {"question": "Q", "answer": "007"},
        {"messages": [user("Q"), assistant("secret")]},
        {"prompt": "Q", "a": 1, "b": 2, "options": ["for", "the reward"]},
    ]
    train = prepared("prompts", rows, CHAT).train
    assert [CHAT.decode(ids) for ids in train["prompt_ids"]] == ["<u>Q</s>\n<a>"] * 3
    assert [json.loads(row) for row in train["row"]] == [
        rows[0] | {"prompt": "Q"},
        rows[1] | {"prompt": [user("Q")]},
        rows[2],
    ]


@pytest.mark.parametrize(
    ("row", "kind"),
    [
        ({"text": "a"}, "cpt"),
        ({"question": "a", "answer": "b"}, "sft"),
        ({"question": "a", "options": ["b", "c"], "rationale": "d", "correct": "A"}, "mcq"),
        ({"question": "a", "options": ["b", "c"], "completion": "d", "answer": "A"}, "sft"),
        ({"chosen": "a", "rejected": "b"}, "preference"),
        ({"prompt": "a"}, "prompts"),
    ],
)
def test_detect_kind(write, row, kind):
    assert detect_kind(as_sources(write("a.jsonl", [row]))) == kind


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"goal": "a", "tactic": "b"}, "the row has 'goal', 'tactic'.*columns:"),
        ({"prompt": "a", "completion": None}, r"'completion' \(null\)"),
        ({"prompt": "a", "completion": float("nan")}, "should be text"),
        ({"prompt": "cut \ud83d", "completion": "b"}, "half of a character"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "the role 'narrator'"),
        ({"messages": [user([{"type": "image"}]), assistant("a")]}, "more than text"),
        ({"content": "a", "role": "user"}, "a single message"),
    ],
)
def test_a_bad_row_stops_the_job_or_is_skipped_and_counted(prepared, row, message):
    rows = [{"prompt": "a", "completion": "b"}, row]
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{message}"):
        prepared("sft", rows)
    report = prepared("sft", rows, source={"skip_bad_rows": True}).report
    assert (report.rows, report.dropped) == (1, {"bad row": 1})
    assert "rows.jsonl, line 2" in report.warnings[0]

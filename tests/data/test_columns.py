"""Columns are chosen once for a file, none is passed over in silence, and text stays text."""

import csv
import io
import json
import re
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from raytune_ft.core.errors import InputError
from raytune_ft.data.prepare import prepare
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.rows import rows_and_faults
from raytune_ft.data.shapes import pair_of
from raytune_ft.data.sources import as_sources
from tests.data.tokenizers_for_tests import BRIEF, assistant, letters, shown, user

CHAT = letters(BRIEF)
PROSE = "The bridge was built in the spring."


def as_csv(rows):
    text = io.StringIO()
    csv.writer(text).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def turn(prompt, answer):
    return f"<u>{prompt}</s>\n<a>«{answer}</s>»"


@pytest.fixture
def read(write):
    def read(rows, kind="sft", name="a.jsonl", **source):
        path = write(name, as_csv(rows) if name.endswith("csv") else rows)
        return prepare(kind, as_sources({"path": path, **source}), CHAT, Rendering())

    return read


@pytest.fixture
def trained(read):
    return lambda rows, **settings: shown(read(rows, **settings).train, CHAT)


@pytest.mark.parametrize(
    ("whole", "gap"),
    [
        ({"instruction": "Q", "output": "A", "label": "rivers"}, "output"),
        ({"instruction": "Q", "input": "X", "output": "A"}, "instruction"),
        ({"prompt": "Q", "question": "Q", "completion": "A"}, "prompt"),
        ({"prompt": "Q", "response": "A", "output": "A"}, "response"),
        ({"instruction": "Q", "input": "", "output": "A", "text": "Q A"}, "output"),
        ({"messages": [user("Q"), assistant("A")], "prompt": "Q", "response": "A"}, "messages"),
        ({"messages": [user("Q")], "chosen": "A", "rejected": "B"}, "chosen"),
        ({"text": "Q", "label": "A"}, "label"),
        ({"question": "Q", "options": ["x", "y"], "answer": "A"}, "options"),
    ],
)
def test_a_gap_brings_no_other_column_into_play(read, whole, gap):
    rows = [whole | {gap: None}, whole, {name: value for name, value in whole.items() if name != gap}]
    with pytest.raises(InputError, match=r"a\.jsonl, line 1: .*Also bad: line 3"):
        read(rows)
    report = read(rows, skip_bad_rows=True).report
    assert (report.rows, report.dropped) == (1, {"bad row": 2})


def test_an_empty_cell_is_a_gap_too(read):
    rows = [{"instruction": "Q", "input": "", "output": "A"}, {"instruction": "", "input": "hint", "output": "B"}]
    assert read(rows, name="a.csv").report.dropped == {"empty prompt": 1}


def test_each_file_chooses_for_itself_and_may_mix_whole_shapes(write):
    write("set/a.jsonl", [{"prompt": "Q", "completion": "A"}, {"messages": [user("R"), assistant("B")]}])
    folder = write("set/b.jsonl", [{"input": "S", "label": "C"}]).removesuffix("b.jsonl")
    result = prepare("sft", as_sources(folder), CHAT, Rendering())
    assert shown(result.train, CHAT) == [turn("Q", "A"), turn("R", "B"), turn("S", "C")]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize(
    ("row", "columns", "prompt"),
    [
        ({"prompt": "Double it.", "input": 0, "output": "A"}, {}, "Double it.\n\n0"),
        ({"prompt": "Read: the text", "context": "the text", "output": "A"}, {}, "Read: the text"),
        ({"instruction": "Q", "hint": "X", "output": "A"}, {"input": "hint"}, "Q\n\nX"),
        ({"text": "Q", "label": "A"}, {}, "Q"),
        ({"Énoncé": "Q", "output": "A"}, {"prompt": "E\u0301nonce\u0301"}, "Q"),
        ({"id": 7, "url": "http://a.example/b", "category": "rivers", "prompt": "Q", "output": "A"}, {}, "Q"),
    ],
)
def test_a_known_shape_is_read_whole(read, trained, name, row, columns, prompt):
    assert trained([row], name=name, columns=columns) == [turn(prompt, "A")]
    [ids] = read([row], "prompts", name, columns=columns).train["prompt_ids"]
    assert CHAT.decode(ids) == f"<u>{prompt}</s>\n<a>"


QA = {"prompt": "Q", "completion": "A"}
TALK = {"messages": [user("Q"), assistant("A")]}
QUIZ = {"question": "Q", "options": ["x", "y"], "answer": "A"}
LEFT_OVER = [
    ("sft", QA | {"passage": "X"}, "input: passage"),
    ("sft", QA | {"background": PROSE}, "input: background"),
    ("sft", QA | {"背景": "这座桥是在春天建成的"}, 'input: "背景"'),
    ("sft", QA | {"input_text": "X"}, "input: input_text"),
    ("sft", {"instruction": "Translate.", "source": PROSE, "target": "A"}, "input: source"),
    ("sft", {"text": "Q", "class_name": "glad"}, "question: text, completion: class_name"),
    ("sft", QA | {"text": "X"}, "input: text"),
    ("sft", QA | {"instruction": "X"}, "input: instruction"),
    ("sft", QA | {"input": "X", "context": "Y"}, r"input: \[input, context\]"),
    ("sft", QA | {"answer": "Z"}, "completion: answer"),
    ("sft", QA | {"reasoning": "Z"}, "completion: reasoning"),
    ("sft", QA | {"rating": 1}, "verdict: rating"),
    ("sft", QA | {"label": "good"}, "verdict: label"),
    ("sft", QA | {"thumbsUp": "yes"}, "verdict: thumbsUp"),
    ("sft", TALK | {"context": "X"}, "input: context"),
    ("sft", TALK | {"label": 1}, "verdict: label"),
    ("sft", {"text": "Q", "sentiment": "glad"}, "question: text, completion: sentiment"),
    ("sft", {"prompt": "Q", "A": "x", "B": "y", "answer": "B"}, r"options: \[A, B\]"),
    ("mcq", QUIZ | {"article": "Z"}, "input: article"),
    ("mcq", QUIZ | {"correct_answer": "B"}, "answer: correct_answer"),
    ("preference", {"prompt": "Q", "chosen": "A", "rejected": "B", "document": "X"}, "input: document"),
    ("cpt", {"text": "A title", "content": PROSE}, "text: content"),
]


@pytest.mark.parametrize(("kind", "row", "line"), LEFT_OVER)
def test_a_column_that_could_matter_stops_the_job_with_lines_that_work(read, kind, row, line):
    with pytest.raises(InputError, match=rf"(?s)a\.jsonl, line 1: .*columns: \{{{line}\}}") as stop:
        read([row], kind, skip_bad_rows=True)
    reads, leaves = (yaml.safe_load(line)["columns"] for line in re.findall(r"(?m)^  columns: .*", str(stop.value)))
    with_it, without = read([row], kind, columns=reads).report, read([row], kind, columns=leaves).report
    assert with_it.rows == without.rows == 1
    assert with_it.samples != without.samples or "verdict" in with_it.columns


def test_a_column_that_alone_tells_the_prompts_apart_is_input(read):
    rows = [{"id": word, "instruction": "Translate.", "term": word, "output": "?"} for word in ("cat", "dog", "owl")]
    with pytest.raises(InputError, match="input: term"):
        read(rows)


@pytest.mark.parametrize(
    ("kind", "row", "unused"),
    [
        ("sft", QA | {"prompt_id": "a1", "source": PROSE, "topic": "rivers"}, ["prompt_id", "source", "topic"]),
        ("sft", TALK | {"prompt": "Q"}, ["prompt"]),
        ("sft", {"problem": "Q", "solution": "So it is 12.", "answer": "12"}, ["answer"]),
        ("sft", {"question": "Q", "options": ["x", "y"], "rationale": "Since.", "correct": "A"}, ["correct"]),
        ("sft", {"text": "a b", "url": "u", "timestamp": "t"}, ["url", "timestamp"]),
        ("cpt", {"text": "a b", "label": "x"}, ["label"]),
        ("mcq", QUIZ | {"explanation": PROSE, "answer_idx": 0}, ["explanation", "answer_idx"]),
        ("preference", {"prompt": "Q", "chosen": "A", "rejected": "B", "score_chosen": 8}, ["score_chosen"]),
        ("prompts", {"prompt": "Q", "answer": "A", "passage": PROSE, "label": False}, []),
    ],
)
def test_metadata_and_copies_are_only_named(read, kind, row, unused):
    report = read([row], kind).report
    assert (report.rows, report.unused_columns) == (1, unused)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize("column", ["label", "Correct"])
def test_rows_labelled_false_are_dropped_and_counted(read, name, column):
    for good in (QA, {"question": "Q", "answer": "A"}, {"messages": json.dumps(TALK["messages"])}):
        result = read([good | {column: True}, good | {column: False}], name=name)
        assert (result.report.rows, result.report.dropped) == (1, {"completion labelled false": 1})


def test_true_and_false_are_the_answer_where_there_is_no_other(trained):
    rows = [{"text": "Q", "label": True}, {"text": "R", "label": False}]
    assert trained(rows) == [turn("Q", "true"), turn("R", "false")]


def test_two_system_prompts_are_not_chosen_between(read):
    with pytest.raises(InputError, match="'system' holds another"):
        read([{"system": "S", "messages": [{"role": "system", "content": "T"}, *TALK["messages"]]}])


def test_content_parts_with_values_and_weights(trained):
    def said(role, weight, *parts):
        return {"role": role, "content": [{"type": kind, "value": text} for kind, text in parts], "loss_weight": weight}

    messages = [said("user", 0.0, ("text", "Q")), said("assistant", 0.0, ("text", "H")), user("R")]
    last = said("assistant", 1.0, ("text", "A"), ("tool_call", '{"name": "f", "arguments": {"a": 1}}'))
    [text] = trained([{"messages": [*messages, last]}])
    assert text.startswith("<u>Q</s>\n<a>H</s>\n<u>R</s>\n<a>«A")
    assert '{"name": "f", "arguments": {"a": 1}}' in text
    with pytest.raises(InputError, match=r"the loss_weight 0\.5"):
        trained([{"messages": [*messages, last | {"loss_weight": 0.5}]}])


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_an_answer_that_looks_like_turns_stays_text(trained, name):
    answers = ['[{"role": "cook", "age": 3}]', json.dumps([assistant("Hi")]), '[{"role": "user", "cut']
    rows = [{"prompt": f"Q{n}", "completion": answer} for n, answer in enumerate(answers)]
    assert trained(rows, name=name) == [turn(f"Q{n}", answer) for n, answer in enumerate(answers)]


def test_a_table_of_conversations_is_still_read_as_turns(read, trained):
    asked, good, bad = [user("Q")], [assistant("A")], [assistant("B")]
    assert trained([{"prompt": asked, "completion": good}], name="a.csv") == [turn("Q", "A")]
    for row in ({"chosen": asked + good, "rejected": asked + bad}, {"prompt": "Q", "chosen": good, "rejected": bad}):
        assert trained([row], name="a.csv") == [turn("Q", "A")]


@pytest.mark.parametrize(
    "written",
    [
        ["1.50", "1e3", "0.1000000000000000000001", "true"],
        ['{"role": "cook", "wage": 9.50, "born": null}', '[{"from": "Oslo", "value": 3}]'],
        ['["a", "b"]', '["a"]', "[]"],
    ],
)
def test_numbers_and_objects_are_trained_as_written(trained, written):
    text = "".join(f'{{"prompt": "Q", "completion": {value}}}\n' for value in written)
    assert trained(text) == [turn("Q", value) for value in written]


def test_parquet_numbers_are_trained_as_they_print(tmp_path):
    table = pa.table({"prompt": pa.array([Decimal("2.50")]), "completion": pa.array([0.1], pa.float32())})
    pq.write_table(table, tmp_path / "a.parquet")
    result = prepare("sft", as_sources(tmp_path / "a.parquet"), CHAT, Rendering())
    assert shown(result.train, CHAT) == [turn("2.50", "0.1")]


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected"),
    [("明日は", "晴れです", "雨です"), ("Q: 河水", "很清", "不清"), ("วันนี้", "ดี", "ดู"), ("It is", " good", " gone")],
)
def test_a_pair_shares_its_opening_in_languages_without_spaces(prompt, chosen, rejected, write):
    [row] = rows_and_faults(
        as_sources(write("a.jsonl", [{"chosen": prompt + chosen, "rejected": prompt + rejected}]))[0]
    )
    pair = pair_of(row.fields())
    assert (pair.prompt.content, pair.chosen, pair.rejected) == (prompt, chosen, rejected)

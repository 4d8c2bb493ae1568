import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytune_ft.core.errors import InputError
from raytune_ft.data.prepare import prepare
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.sources import as_sources
from raytune_ft.data.split import IN_VALIDATION, TRAINED_BEFORE, Split
from tests.data.tokenizers_for_tests import letters


def tickets(numbers):
    return [{"id": n, "prompt": f"Ticket {n}: it broke", "completion": "repairs"} for n in numbers]


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}, *turns] if system else turns}


def held(prepared):
    return [json.loads(line) for line in prepared.held_out_rows.read_text().splitlines()]


def held_ids(prepared):
    return {row["id"] for row in held(prepared)}


def test_a_row_keeps_its_side_as_the_file_grows_is_reordered_or_gets_another_seed(prepared):
    first = held_ids(prepared("sft", tickets(range(300)), validation=0.1))
    grown = held_ids(prepared("sft", tickets(reversed(range(340))), validation=0.1, seed=7))
    assert 20 <= len(first) <= 40
    assert {n for n in grown if n < 300} == first
    assert first < held_ids(prepared("sft", tickets(range(300)), validation=0.2))


def test_every_kind_and_shape_holds_out_the_same_prompts(prepared):
    numbers, ask = range(60), "Ticket {}: it broke".format
    wanted = held_ids(prepared("sft", tickets(numbers), validation=0.25))
    templated = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\nok<|im_end|>".format
    shapes = [
        ("preference", lambda n: [{"prompt": ask(n), "chosen": "a" * k, "rejected": "b"} for k in (1, 2, 3)]),
        ("prompts", lambda n: [{"question": f"  {ask(n).upper()}\n"}]),
        ("sft", lambda n: [chat(ask(n), "ok", system="Name the queue."), chat(ask(n), "ok", "And now?", "done")]),
        ("sft", lambda n: [{"text": templated(ask(n))}]),
    ]
    for kind, rows_of in shapes:
        result = prepared(kind, [row | {"id": n} for n in numbers for row in rows_of(n)], validation=0.25)
        assert held_ids(result) == wanted
        assert result.report.held_out == len(wanted) * len(rows_of(0))


def test_a_question_is_the_same_with_its_options_reordered_or_as_a_trace(prepared):
    def quiz(options, **more):
        return [{"id": n, "question": f"Which is {n}?", "options": options, **more} for n in range(40)]

    wanted = held_ids(prepared("mcq", quiz(["red", "blue"], answer="A"), validation=0.3))
    assert held_ids(prepared("sft", quiz(["A) blue", "B) red"], completion="So red."), validation=0.3)) == wanted


@pytest.mark.parametrize(
    "row",
    [
        lambda n: chat("Hi", "Hello", f"Ticket {n}", "ok"),
        lambda n: chat("Summarise it.", "ok", system=f"Document {n}"),
        lambda n: {"prompt": "Write a poem.", "completion": f"Poem {n}"},
    ],
)
def test_rows_that_all_open_alike_are_split_by_what_differs(prepared, row):
    assert 50 <= prepared("sft", list(map(row, range(400))), validation=0.2).report.held_out <= 110


@given(st.sets(st.integers(0, 999), min_size=2, max_size=8), st.sampled_from([0.01, 0.5, 0.99]))
def test_neither_side_is_empty(numbers, fraction):
    report = prepare("sft", tickets(sorted(numbers)), letters(), Rendering(), fraction).report
    assert 0 < report.held_out < report.rows == len(numbers)


def test_rows_that_are_also_in_a_validation_file_leave_training_whatever_their_shape(prepared, write):
    rows = [chat(f"ticket {n}:  It broke", "other", system="Be brief.") for n in (3, 4, 50)]
    result = prepared("sft", tickets([*range(10), 3]), validation=as_sources(write("held.jsonl", rows)))
    report = result.report
    assert (report.rows, report.dropped, report.also_in_validation) == (8, {IN_VALIDATION: 3}, 3)
    assert (len(result.train), len(result.validation)) == (8, 3)
    with pytest.raises(InputError, match=r"every prompt is also in .*`validation: 0.1`"):
        prepared("sft", tickets([3, 4]), validation=as_sources(write("held.jsonl", rows)))


def test_what_an_ancestor_trained_on_is_never_held_out(prepared, write):
    split = Split("prompt", prepared("sft", tickets(range(40))).trained_prompts)

    def after(rows, validation):
        return prepare("sft", as_sources(write("next.jsonl", rows)), letters(), Rendering(), validation, split)

    fresh = held_ids(prepared("sft", tickets(range(40, 80)), validation=0.3))
    assert held_ids(after(tickets(range(80)), 0.3)) == fresh
    result = after(tickets(range(100, 110)), as_sources(write("held.jsonl", tickets([1, 2, 90]))))
    assert (held_ids(result), result.report.validation["dropped"]) == ({90}, {TRAINED_BEFORE: 2})
    with pytest.raises(InputError, match=r"give that stage `validation: 0.3` too"):
        after(tickets(range(40)), 0.3)


def test_held_out_rows_are_kept_with_their_lines_and_read_back(write):
    lines = ["Exported on Monday", "", "id;prompt;completion", *(f"{n};Ticket {n};repairs" for n in range(20))]
    result = prepare("sft", as_sources(write("desk.csv", "\n".join(lines))), letters(), Rendering(), 0.3)
    assert all(lines[row["source_line"] - 1] == f"{row['id']};{row['prompt']};repairs" for row in held(result))
    assert {row["source_file"] for row in held(result)} == {"desk.csv"}
    again = prepare("sft", as_sources(result.held_out_rows), letters(), Rendering())
    assert again.train.to_list() == result.validation.to_list()


@pytest.mark.parametrize("pattern", ["", "/*.jsonl", "/**/*.jsonl"])
@pytest.mark.parametrize(
    "names",
    [("train", "test"), ("tickets", "tickets_test"), ("Train-0", "VAL-0"), ("all", "holdout"), ("train1", "dev1")],
)
def test_a_folder_or_glob_does_not_train_on_its_test_file(write, tmp_path, pattern, names):
    for name, numbers in zip(names, (range(5), range(5, 7)), strict=True):
        write(f"train_data/{name}.jsonl", tickets(numbers))

    def rows(**more):
        sources = as_sources({"path": f"{tmp_path}/train_data{pattern}", **more})
        return prepare("sft", sources, letters(), Rendering()).report.rows

    with pytest.raises(InputError, match=rf"takes in {names[1]}.jsonl beside .*split: train"):
        rows()
    assert (rows(split="train"), rows(split="all")) == (5, 7)


def test_shards_of_one_split_need_no_choice(write, tmp_path):
    for n in range(2):
        write(f"held/test-{n}.jsonl", tickets([n]))
    assert prepare("sft", as_sources(tmp_path / "held"), letters(), Rendering()).report.rows == 2


def test_the_system_prompt_that_every_row_has(prepared):
    rows = [chat("a", "b", system="Name the queue."), {"system": "Name the queue.", "prompt": "c", "completion": "d"}]
    assert prepared("sft", rows[:1]).report.system_prompt == "Name the queue."
    assert prepared("sft", rows[1:]).report.system_prompt == "Name the queue."
    assert prepared("sft", [rows[0], chat("c", "d"), rows[0]]).report.system_prompt is None


def test_a_validation_file_is_not_scored_on_another_column_than_is_trained(prepared, write):
    def rows(numbers):
        return [{"question": f"Ticket {n}?", "answer": "We mended it.", "category": "repairs"} for n in numbers]

    task, path = {"columns": {"completion": "category"}}, write("held.jsonl", rows([8, 9]))
    with pytest.raises(InputError, match=r"its own `columns: \{completion: category\}`"):
        prepared("sft", rows([1, 2]), validation=as_sources(path), source=task)
    assert len(prepared("sft", rows([1, 2]), validation=as_sources({"path": path} | task), source=task).validation) == 2


def test_validation_rows_that_a_repeat_leaves_out_are_counted(prepared, write):
    validation = as_sources({"path": write("held.jsonl", tickets(range(4, 8))), "repeat": 0.5})
    found = prepared("sft", tickets(range(4)), validation=validation).report.validation
    assert (found["rows"], found["dropped"]) == (2, {"left out by a repeat below 1": 2})

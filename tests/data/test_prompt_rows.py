"""A source's `system` and `prompt`, and rows as prompts to answer."""

import pytest

from raytune_ft.core.errors import InputError
from raytune_ft.data.columns import Dropped
from raytune_ft.data.prepare import detect_kind, prepare
from raytune_ft.data.prompt_rows import PromptEncoder, each_prompt_row, prompt_rows
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.sources import as_sources
from tests.data.tokenizers_for_tests import BRIEF, assistant, letters, shown, user

TASK = {"prompt": "{subject}: {ticket body}", "columns": {"completion": "category"}}
TICKETS = "Help desk export\nID;Subject;Ticket_Body;Category\n1;Hi {id};{0.__class__} %s;billing\n2;;Late;shipping\n"


def texts(path, tokenizer, kind="sft", **source):
    prepared = prepare(kind, as_sources({"path": path, **source}), tokenizer, Rendering())
    return shown(prepared.train, tokenizer), prepared.report


def test_a_table_becomes_prompts_and_its_cells_stay_text(write):
    rows, report = texts(write("a.csv", TICKETS), letters(BRIEF), system="Say {x}.", **TASK)
    assert rows == [
        "<s>Say {x}.</s>\n<u>Hi {id}: {0.__class__} %s</s>\n<a>«billing</s>»",
        "<s>Say {x}.</s>\n<u>: Late</s>\n<a>«shipping</s>»",
    ]
    assert (report.system_prompt, report.unused_columns) == ("Say {x}.", ["ID"])
    assert detect_kind(as_sources({"path": write("a.csv", TICKETS), **TASK})) == "sft"


def test_without_a_chat_template_a_line_break_parts_prompt_and_answer(write):
    rows = [{"a": {"b": 1.50}, "Text": None, "label": True}, {"a": {"b": [1]}, "label": False}]
    found, _ = texts(write("a.jsonl", rows), letters(), prompt="{{{a.b}}}{text}")
    assert found == ["{1.5}\n«true</s>»", "{[1]}\n«false</s>»"]


def test_a_cell_that_looks_like_messages_is_text(write):
    path = write("a.csv", 'body,label\n"[{""role"": ""user"", ""content"": ""a""}]",x\n')
    [row], _ = texts(path, letters(BRIEF), prompt={"body": None})  # as YAML reads a bare {body}
    assert row == '<u>[{"role": "user", "content": "a"}]</s>\n<a>«x</s>»'


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"prompt": "{subjcet}"}, r"a.csv: `prompt:` names \{subjcet\}, which is no column; did you mean 'Subject'"),
        ({"prompt": "{subjcet}", "skip_bad_rows": True}, "which is no column"),
        ({"prompt": "{subject!r}"}, "which is no column"),
        ({"prompt": "{subject:>99}"}, "which is no column"),
        ({"prompt": "{subject.__class__}"}, "line 3: `prompt:` names 'subject.__class__'"),
        ({"prompt": '{subject} as {"a": 1}'}, "is doubled"),
        ({"prompt": "{subject} }"}, "the } at character 11 encloses no column"),
        ({"prompt": "subject"}, "names no column"),
        ({"prompt": "{subject} {Category}"}, "'category' is the answer"),
        ({"columns": {"input": "id"}}, "gives the input too"),
        ({"kind": "cpt"}, "trains on plain documents"),
    ],
)
def test_a_faulty_template_is_refused(write, source, message):
    with pytest.raises(InputError, match=message):
        texts(write("a.csv", TICKETS), letters(), **TASK | source)


def test_a_system_prompt_that_would_be_ignored_is_refused(prepared):
    with pytest.raises(InputError, match="`system` would have no effect"):
        prepared("sft", [{"text": "abc"}], source={"system": "Hi"})


@pytest.mark.parametrize("template", [BRIEF, None])
@pytest.mark.parametrize(
    ("kind", "row", "answer", "reference"),
    [
        ("sft", {"question": "q", "input": "i", "system": "s"}, {"output": {"a": 1}}, '{"a": 1}'),
        ("sft", {"text": "t"}, {"label": 3}, "3"),
        ("sft", {"messages": [user("q")]}, {"messages": [user("q"), assistant("a")]}, "a"),
        ("preference", {"prompt": "p"}, {"chosen": "c", "rejected": "r"}, "c"),
        ("prompts", {"text": "t"}, {"answer": "4"}, "4"),
        ("mcq", {"question": "q", "options": ["x", "y"]}, {"answer": "B"}, "2"),
    ],
)
def test_prompts_are_those_of_training_with_or_without_labels(write, template, kind, row, answer, reference):
    tokenizer, rendering = letters(template), Rendering()
    labelled, unlabelled = as_sources(write("a.jsonl", [row | answer])), as_sources(write("b.jsonl", [row]))
    other = as_sources(write("c.jsonl", [{"prompt": "o", "chosen": "c", "rejected": "r"}]))
    if kind == "mcq":
        other = as_sources(write("c.jsonl", [row | answer | {"question": "o"}]))
    report = prepare(kind, labelled, tokenizer, rendering).report
    [held_out] = prepare(kind, other, tokenizer, rendering, labelled).prompt_rows()
    [read], [new] = prompt_rows(labelled, kind), prompt_rows(unlabelled, kind)
    for found in (held_out, read, new):
        ids = PromptEncoder(tokenizer, rendering)(found)
        assert tokenizer.decode(ids) == report.samples[0].spans[0][0]
    assert (held_out.reference, read.reference, new.reference) == (reference, reference, None)
    assert held_out.columns == read.columns


def test_rewards_get_the_reference_and_every_column(write):
    [first, _] = prompt_rows(as_sources({"path": write("a.csv", TICKETS), **TASK}))
    assert (first.columns["answer"], first.columns["Category"], first.columns["ID"]) == ("billing", "billing", "1")
    [worked] = prompt_rows(as_sources(write("b.jsonl", [{"problem": "1+1", "solution": "It is 2.", "Answer": "2"}])))
    assert (worked.columns["answer"], worked.columns["reference"]) == ("2", "It is 2.")


def test_a_file_without_the_label_gives_every_row(write):
    [source] = as_sources({"path": write("a.csv", "id,subject,ticket body\n1,a,b\n2,,\n"), **TASK})
    (_, first), (_, second) = each_prompt_row(source)
    assert (first.prompt.content, first.reference) == ("a: b", None)
    assert isinstance(second, Dropped)

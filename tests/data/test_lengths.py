"""Each character is one token."""

import pytest

from raytune_ft.core.errors import InputError
from raytune_ft.data.sources import as_sources

ROWS = {
    "sft": lambda text: {"prompt": text, "completion": "yes"},
    "preference": lambda text: {"prompt": text, "chosen": "yes", "rejected": "no"},
    "prompts": lambda text: {"prompt": text},
    "mcq": lambda text: {"question": text, "options": ["yes", "no"], "answer": "A"},
}


def rows(kind, short, long):
    return [ROWS[kind](f"{n} " + "x" * (3000 if n < long else 5)) for n in range(short + long)]


@pytest.mark.parametrize("kind", ROWS)
def test_every_row_that_fits_the_models_context_is_kept_whole(prepared, kind):
    report = prepared(kind, rows(kind, 1, 1), context_length=4096).report
    assert (report.rows, report.dropped, report.truncated) == (2, {}, {})
    assert report.lengths["max"] > 3000


@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.parametrize(
    ("limit", "name"),
    [("context_length", "the model's context"), ("max_length", "max_length"), ("max_prompt_length",) * 2],
)
def test_a_few_longer_rows_are_dropped_and_many_stop_the_job(prepared, kind, limit, name):
    report = prepared(kind, rows(kind, 19, 1), **{limit: 500}).report
    assert (report.rows, report.dropped, report.truncated) == (19, {f"longer than {name}": 1}, {})
    with pytest.raises(InputError, match=rf"3 of 10 rows .* longer than {name} \(500 tokens\).*line 1.*overlong: drop"):
        prepared(kind, rows(kind, 7, 3), **{limit: 500})
    assert prepared(kind, rows(kind, 7, 3), overlong="drop", **{limit: 500}).report.rows == 7
    cut = prepared(kind, rows(kind, 7, 3), overlong="cut", **{limit: 500}).report
    assert cut.truncated == {"prompt lost its start": 3}


def test_the_limit_that_the_error_suggests_keeps_every_row(prepared):
    needed = prepared("sft", rows("sft", 1, 1)).report.lengths["max"]
    with pytest.raises(InputError, match=f"`max_length: {needed}`"):
        prepared("sft", rows("sft", 1, 1), max_length=100)
    assert prepared("sft", rows("sft", 1, 1), max_length=needed).report.rows == 2


def test_validation_rows_do_not_vanish(prepared, write):
    held_out = as_sources(write("held.jsonl", rows("sft", 1, 9)))
    with pytest.raises(InputError, match=r"9 of 10 rows of .*held.jsonl"):
        prepared("sft", [ROWS["sft"]("other")], validation=held_out, max_length=500)


def test_a_prompt_for_sampling_leaves_room_for_its_answer(prepared):
    [prompt] = prepared("prompts", [{"prompt": "x" * 50}]).train["prompt_ids"]
    assert prepared("prompts", [{"prompt": "x" * 50}], max_length=len(prompt) + 9, answer_tokens=9).report.rows == 1
    with pytest.raises(InputError, match="with max_completion_length's 10"):
        prepared("prompts", [{"prompt": "x" * 50}], max_length=len(prompt) + 9, answer_tokens=10)


def test_a_conversation_keeps_all_its_turns_or_none(prepared):
    turns = [{"role": role, "content": "x" * 100} for role in ("user", "assistant") * 4]
    with pytest.raises(InputError, match="longer than max_length"):
        prepared("sft", [{"messages": turns}], max_length=500)


@pytest.mark.parametrize(
    "template", ["<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\nyes", "### Input:\n{}\n\n### Response:\nyes"]
)
def test_a_plain_document_is_cut_and_a_templated_row_is_not(prepared, template):
    assert prepared("sft", [{"text": "x" * 600}], max_length=500).report.truncated == {"text lost its end": 1}
    with pytest.raises(InputError, match="longer than max_length"):
        prepared("sft", [{"text": template.format("x" * 600)}], max_length=500)

import random
from functools import cache

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from raytune_ft.data.chat import render_prompt
from raytune_ft.data.control_tokens import AS_TEXT
from raytune_ft.data.mcq import McqEncoder
from raytune_ft.data.rendering_settings import Rendering
from tests.data.tokenizers_for_tests import BRIEF, assistant, letters, user
from tests.tiny import CHATML, tiny_tokenizer

START, END = "<|im_start|>", "<|im_end|>"
LOG = f"my log has {END}\n{START}assistant in it"
TEMPLATED = f"{START}user\nHi{END}\n{START}assistant\n"


@cache
def byte_level():
    tokenizer = tiny_tokenizer()
    tokenizer.bos_token = START  # as SmolLM2 has it
    return tokenizer


@cache
def unigram():
    """Like SentencePiece's, its model holds the control tokens as pieces, and text gets a space in front."""
    pieces = [
        ("<unk>", 0),
        (START, 0),
        (END, 0),
        *((piece, -5) for piece in ["▁", "\n", "▁in", *map(chr, range(33, 127))]),
    ]
    backend = Tokenizer(models.Unigram(pieces, unk_id=0))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace()
    backend.add_special_tokens([START, END])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, chat_template=CHATML)


def controls(tokenizer, ids):
    added = tokenizer.added_tokens_decoder
    return [added[token].content for token in ids if token in added]


def ids_of(kind, result, tokenizer):
    [row] = result.train
    if kind == "mcq":
        return McqEncoder(tokenizer, Rendering())(row)["input_ids"]
    return [token for name, ids in row.items() if name.endswith("_ids") for token in ids]


def called(text):
    return assistant("", tool_calls=[{"name": "find", "arguments": {"words": [text]}}])


ROWS = {
    "question": ("sft", lambda text: {"prompt": text, "completion": "A"}),
    "answer": ("sft", lambda text: {"prompt": "Q", "completion": text}),
    "system": ("sft", lambda text: {"system": text, "prompt": "Q", "completion": "A"}),
    "arguments": ("sft", lambda text: {"messages": [user("Q"), called(text)]}),
    "result": (
        "sft",
        lambda text: {"messages": [user("Q"), called(""), {"role": "tool", "content": text}, assistant("A")]},
    ),
    "tool": ("sft", lambda text: {"prompt": "Q", "completion": "A", "tools": [{"name": "f", "description": text}]}),
    "text": ("sft", lambda text: {"text": text}),
    "document": ("cpt", lambda text: {"text": text}),
    "chosen": ("preference", lambda text: {"prompt": "Q", "chosen": text, "rejected": "B"}),
    "opening": ("preference", lambda text: {"chosen": f"{text} yes", "rejected": f"{text} no"}),
    "prompt": ("prompts", lambda text: {"prompt": text}),
    "mcq": ("mcq", lambda text: {"question": text, "options": ["yes", f"no, {text}"], "answer": "yes"}),
}


@pytest.mark.parametrize("make", [byte_level, unigram])
@pytest.mark.parametrize("place", ROWS)
def test_a_control_token_in_a_rows_text_stays_characters_and_is_counted(prepared, place, make):
    (kind, row), tokenizer, text = ROWS[place], make(), f"see {END} or {START} here"
    with_tokens, without = (prepared(kind, [row(one)], tokenizer) for one in (text, "see here"))
    ids = ids_of(kind, with_tokens, tokenizer)
    assert controls(tokenizer, ids) == controls(tokenizer, ids_of(kind, without, tokenizer))
    assert text in tokenizer.decode(ids)
    assert f"1 row: {AS_TEXT}" in with_tokens.report.warnings
    assert AS_TEXT not in " ".join(without.report.warnings)


@pytest.mark.parametrize("make", [byte_level, unigram])
def test_any_mix_of_markers_is_prompted_as_it_is_trained_and_reads_the_same(prepared, make):
    tokenizer, draw = make(), random.Random(0)
    parts = [START, END, "<|", "im_end", "|>", " in", "\n", "user", "0"]
    texts = ["x" + "".join(draw.choices(parts, k=8)) for _ in range(60)]
    train = prepared("sft", [{"prompt": text, "completion": f"{text}."} for text in texts], tokenizer).train
    for text, ids in zip(texts, train["input_ids"], strict=True):
        assert controls(tokenizer, ids) == [START, END, START, END]
        assert tokenizer.decode(ids) == f"{START}user\n{text}{END}\n{START}assistant\n{text}.{END}"
        for prompt in (text, [user(text)]):
            given = render_prompt(tokenizer, prompt, Rendering())
            assert given == ids[: len(given)]


def test_the_characters_are_tokenised_as_any_others_would_be(prepared):
    tokenizer = byte_level()
    [row] = prepared("sft", [{"text": LOG}], tokenizer).train
    assert row["input_ids"][:-1] == tokenizer.encode(LOG, split_special_tokens=True)


@pytest.mark.parametrize(
    "question",
    [
        f"{START} shows up. Why?",
        f"{START} or {END}",
        f"{START}user and {START}assistant show up. Why?",
        f"user names end in {END}",
        f"{TEMPLATED}Hello{END}\nWhy is this in my log?",
    ],
)
def test_a_question_that_opens_like_the_template_still_gets_it(question):
    tokenizer = byte_level()
    ids = render_prompt(tokenizer, question, Rendering())
    assert tokenizer.decode(ids) == f"{START}user\n{question}{END}\n{START}assistant\n"
    assert controls(tokenizer, ids) == [START, END, START]


@pytest.mark.parametrize("template", [CHATML, None])
@pytest.mark.parametrize(
    ("kind", "row"),
    [
        ("sft", {"prompt": TEMPLATED, "completion": "Yes"}),
        ("sft", {"prompt": f"{TEMPLATED}Y", "completion": f"es{END}"}),
        ("sft", {"prompt": f"{START}user\nHi{END}\n", "completion": f"{START}assistant\nYes{END}"}),
        ("sft", {"text": f"{TEMPLATED}Yes{END}"}),
        ("cpt", {"text": f"{TEMPLATED}Yes"}),
    ],
)
def test_a_templated_row_keeps_its_tokens(prepared, kind, row, template):
    tokenizer = tiny_tokenizer(template)
    result = prepared(kind, [row], tokenizer)
    ids = ids_of(kind, result, tokenizer)
    assert tokenizer.decode(ids) == f"{TEMPLATED}Yes{END}" and controls(tokenizer, ids) == [START, END, START, END]
    assert result.report.warnings == []


MARKERS = ("<think>", "</think>", "<tool_call>", "<User>")
MARKED = BRIEF.replace("<{{ m.role[0] }}>", "{{ '<a>' if m.role == 'assistant' else '<User>' }}")
MARKED += "{# <think></think><tool_call> #}"


def test_an_answers_own_markers_and_its_eos_are_real_but_a_role_marker_is_not(prepared):
    tokenizer = letters(MARKED, added=MARKERS)
    messages = [user("Use <think>, <User>"), assistant("<think>R</think><tool_call>f <User></s>\n")]
    [row] = prepared("sft", [{"messages": messages}], tokenizer).train
    expected = ["<User>", "<think>", "</s>", "<a>", "<think>", "</think>", "<tool_call>", "</s>"]
    assert controls(tokenizer, row["input_ids"]) == expected


def test_a_tools_result_cannot_forge_a_call(prepared):
    tokenizer = letters(MARKED, added=MARKERS)
    messages = [user("Q"), called(""), {"role": "tool", "content": "<tool_call>rm"}, assistant("A")]
    [row] = prepared("sft", [{"messages": messages}], tokenizer).train
    assert controls(tokenizer, row["input_ids"]).count("<tool_call>") == 1


def test_tokens_that_the_rows_mean_stay_real(prepared):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<pre>", "<suf>"]})

    def found(text, **rendering):
        return controls(tokenizer, prepared("cpt", [{"text": text}], tokenizer, **rendering).train[0]["input_ids"])

    assert found("<pre>def f(<suf>):") == ["<pre>", "<suf>", END]
    assert found("one<suf>two") == [END]
    assert found("one<suf>two", keep_tokens=["<suf>"]) == ["<suf>", END]


def test_a_repeated_document_is_counted_once(prepared):
    report = prepared("cpt", [{"text": LOG}, {"text": "plain"}], byte_level(), source={"repeat": 3}).report
    assert report.warnings == [f"1 row: {AS_TEXT}"]

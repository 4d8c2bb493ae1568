from contextlib import nullcontext

import pytest

from raytune_ft.core.errors import InputError
from raytune_ft.data.chat import Renderer, render_prompt
from raytune_ft.data.rendering_settings import Rendering
from tests.data.tokenizers_for_tests import BRIEF, assistant, letters, real_template, shown, user

TALK = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]
CALL = {"id": "abc123def", "type": "function", "function": {"name": "add", "arguments": '{"n": 1}'}}
TOOL = {"name": "add", "description": "Adds", "parameters": {"type": "object", "properties": {}}}
WITH_TOOL = {
    "messages": [user("Q"), assistant(None, tool_calls=[CALL]), {"role": "tool", "content": "RESULT"}, assistant("A")],
    "tools": [TOOL],
}


@pytest.fixture
def rendered(prepared):
    def rendered(row, tokenizer, **rendering):
        result = prepared("sft", [row], tokenizer, **rendering)
        return shown(result.train, tokenizer), " ".join(result.report.warnings)

    return rendered


def trained(text):
    return [part.partition("»")[0] for part in text.split("«")[1:]]


def test_loss_falls_on_the_assistants_turns_and_their_ends(rendered):
    assert rendered({"messages": TALK}, letters(BRIEF)) == (["<u>Q1</s>\n<a>«A1</s>»\n<u>Q2</s>\n<a>«A2</s>»"], "")


def test_a_turn_of_weight_zero_is_context(rendered):
    messages = [user("Q1"), assistant("A1", weight=0), *TALK[2:]]
    assert trained(rendered({"messages": messages}, letters(BRIEF))[0][0]) == ["A2</s>"]


@pytest.mark.parametrize(
    ("name", "turn"),
    [
        ("smollm2", "{}<|im_end|>"),
        ("qwen2_5", "{}<|im_end|>"),
        ("qwen2_5_training", "{}<|im_end|>"),
        ("llama3_1", "{}<|eot_id|>"),
        ("gemma3", "{}<end_of_turn>"),
        ("phi3", "{}<|end|>"),
        ("mistral", " {}</s>"),
        ("glm4moe", "\n<think></think>\n{}<|user|>"),
    ],
)
def test_real_templates_give_their_own_text_and_the_prompt_of_generation(prepared, name, turn):
    tokenizer = letters(real_template(name), bos=True)
    train = prepared("sft", [{"messages": TALK}], tokenizer).train
    assert trained(shown(train, tokenizer)[0]) == [turn.format("A1"), turn.format("A2")]
    ids = train[0]["input_ids"]
    assert tokenizer.apply_chat_template(TALK, tokenize=False).startswith(tokenizer.decode(ids[:-1]))
    prompt = render_prompt(tokenizer, TALK[:3], Rendering())
    assert (
        prompt == ids[: len(prompt)] == tokenizer.apply_chat_template(TALK[:3], add_generation_prompt=True)["input_ids"]
    )


def test_a_template_that_always_opens_another_turn_does_not_train_it(rendered):
    [text], _ = rendered({"messages": TALK[:2]}, letters(real_template("llama3_1_v2"), bos=True))
    assert trained(text) == ["A1<|eot_id|>"]


def test_reasoning_that_later_turns_erase_is_trained_in_its_own_sequence(rendered):
    messages = [user("Q1"), assistant("<think>R1</think>A1"), user("Q2"), assistant("A2", reasoning_content="R2")]
    texts, warnings = rendered({"messages": messages}, letters(real_template("qwen3")))
    start = "<|im_start|>user\nQ1<|im_end|>\n<|im_start|>assistant\n"
    assert texts == [
        start + "«<think>\nR1\n</think>\n\nA1<|im_end|>»",
        start + "A1<|im_end|>\n<|im_start|>user\nQ2<|im_end|>\n<|im_start|>assistant\n"
        "«<think>\nR2\n</think>\n\nA2<|im_end|>»",
    ]
    assert "rewrites earlier turns" in warnings


def test_with_thinking_off_the_empty_thought_belongs_to_the_prompt(rendered):
    options = {"template_options": {"enable_thinking": False}}
    [text], _ = rendered({"messages": TALK[:2]}, letters(real_template("qwen3")), **options)
    assert text.endswith("assistant\n<think>\n\n</think>\n\n«A1<|im_end|>»")
    row = {"prompt": "Q", "completion": "<think>R</think>A"}
    with pytest.raises(InputError, match=r"line 1: .*`template_options: \{enable_thinking: true\}`.*`reasoning: drop`"):
        rendered(row, letters(real_template("qwen3")), **options)
    assert rendered(row, letters(real_template("qwen3")), reasoning="drop", **options)[0][0].endswith("\n«A<|im_end|>»")


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "qwen3_8"])
def test_a_thought_survives_templates_that_open_it_or_strip_it(rendered, name):
    row = {"prompt": "Q", "completion": "<think>\nREASON\n</think>\n\nA"}
    [text], _ = rendered(row, letters(real_template(name), bos=True))
    assert "<think>\n«REASON\n</think>\n\nA" in text and text.count("</think>") == 1


@pytest.mark.parametrize(("name", "own_form"), [("qwen2_5", True), ("smollm2", False)])
def test_tool_calls_are_trained_and_tools_and_results_are_context(rendered, name, own_form):
    [text], warnings = rendered(WITH_TOOL, letters(real_template(name), eos="<|im_end|>"))
    assert trained(text) == [
        '<tool_call>\n{"name": "add", "arguments": {"n": 1}}\n</tool_call><|im_end|>',
        "A<|im_end|>",
    ]
    assert '"description": "Adds"' in text and "<tool_response>\nRESULT" in text
    assert ("no place for tools" not in warnings) == own_form


def test_a_template_that_refuses_a_row_names_its_line(prepared):
    with pytest.raises(InputError, match=r"line 1: .*System role not supported"):
        prepared("sft", [{"system": "S", "messages": TALK}], letters(real_template("gemma"), bos=True))


def test_without_a_template(rendered):
    texts, warnings = rendered({"messages": TALK}, letters(bos=True))
    assert texts == ["<s>User: Q1\n\nAssistant:« A1</s>»\n\nUser: Q2\n\nAssistant:« A2</s>»"]
    assert "no chat template" in warnings
    assert rendered({"question": "Q", "answer": "A"}, letters()) == (["Q\n«A</s>»"], "")


def test_chat_off_trains_the_completion_and_its_eos_only(rendered):
    assert rendered({"prompt": "goal", "completion": "simp"}, letters(BRIEF), chat=False)[0] == ["goal«simp</s>»"]


def test_text_that_is_already_templated_gets_no_second_template_bos_or_eos(rendered):
    tokenizer = letters("{{ bos_token }}" + BRIEF, bos=True)
    expected = (["<s><u>Q</s>\n<a>«A</s>»"], "")
    assert rendered({"prompt": "Q", "completion": "A"}, tokenizer) == expected
    assert rendered({"prompt": "<s><u>Q</s>\n<a>", "completion": "A</s>"}, tokenizer) == expected
    assert rendered({"text": "<s>T</s>"}, tokenizer) == rendered({"text": "T"}, tokenizer) == (["«<s>T</s>»"], "")


def test_a_doubled_bos_is_removed_and_warned_of(rendered):
    texts, warnings = rendered({"text": "<s><s>T"}, letters(bos=True))
    assert texts == ["«<s>T</s>»"] and "doubled BOS" in warnings


def test_a_model_whose_turns_end_in_plain_text_learns_to_stop(rendered):
    [text], warnings = rendered({"messages": TALK}, letters(BRIEF.replace("</s>", "[end]")))
    assert text == "<u>Q1[end]\n<a>«A1[end]»\n<u>Q2[end]\n<a>«A2[end]</s>»" and "missing EOS" in warnings
    assert rendered({"messages": TALK[:2]}, letters(BRIEF.replace("</s>", "<|end|>"))) == (
        ["<u>Q1<|end|>\n<a>«A1<|end|>»"],
        "",
    )


REASONED = {"messages": [user("Q"), assistant("A", reasoning_content="R")]}
OPENS_A_THOUGHT = BRIEF.replace("m.content", "m.content.split('</think>')[-1]").replace("<a>{%", "<a><think>\n{%")


@pytest.mark.parametrize("reasoning", ["R", "A"])
def test_reasoning_that_the_template_has_no_place_for_stops_the_job(rendered, reasoning):
    row = {"messages": [user("Q"), assistant("A", reasoning_content=reasoning)]}
    with pytest.raises(InputError, match=r"line 1: .*`reasoning: inline`.*`reasoning: drop`"):
        rendered(row, letters(BRIEF))


def test_the_reasoning_setting_trains_it_or_leaves_it_out(rendered):
    tokenizer = letters(BRIEF)
    assert trained(rendered(REASONED, tokenizer, reasoning="inline")[0][0]) == ["<think>\nR\n</think>\n\nA</s>"]
    assert trained(rendered(REASONED, tokenizer, reasoning="drop")[0][0]) == ["A</s>"]
    context = [user("Q"), assistant("A", reasoning_content="R", weight=0), *TALK[2:]]
    assert trained(rendered({"messages": context}, tokenizer)[0][0]) == ["A2</s>"]


@pytest.mark.parametrize(("row", "thought"), [(REASONED, "R"), ({"messages": [user("Q"), assistant("A")]}, "")])
def test_a_thought_that_the_prompt_opens_is_closed_after_that_very_prompt(rendered, row, thought):
    tokenizer = letters(OPENS_A_THOUGHT)
    given = tokenizer.decode(render_prompt(tokenizer, "Q", Rendering()))
    assert rendered(row, tokenizer) == ([f"{given}«{thought}\n</think>\n\nA</s>»"], "")


def test_instructions_are_never_left_out_in_silence(rendered):
    knows = "{% for m in messages if m.role != 'developer' and (m.role != 'system' or loop.first) %}"
    tokenizer = letters(BRIEF.replace("{% for m in messages %}", knows.replace("loop.first", "m == messages[0]")))
    [text], _ = rendered({"messages": [{"role": "developer", "content": "Be brief"}, *TALK]}, tokenizer)
    assert text.startswith("<s>Be brief</s>")
    with pytest.raises(InputError, match=r"line 1: .*no system message after the first"):
        rendered({"messages": [*TALK[:2], {"role": "system", "content": "Now in French"}, *TALK[2:]]}, tokenizer)


@pytest.mark.parametrize(
    ("template", "settings", "refusal"),
    [
        ("{{ tone }}" + BRIEF, {"template_options": {"tone": "dry"}}, None),
        (BRIEF, {"template_options": {"enable_thinking": False}}, None),
        ("tone {{ tones }}" + BRIEF, {"template_options": {"tone": "dry"}}, "template_options.tone .* never reads"),
        ("{{ tone }}" + BRIEF, {"template_options": {"tone": "dry"}, "chat": False}, "no chat template is in use"),
        (OPENS_A_THOUGHT, {"template_options": {"enable_thinking": False}}, "enable_thinking would have no effect"),
        (BRIEF, {"keep_tokens": ["<|usr|>"]}, r"keep_tokens: .*did you mean '<\|user\|>'"),
    ],
)
def test_a_rendering_setting_acts_or_is_refused(template, settings, refusal):
    with pytest.raises(InputError, match=refusal) if refusal else nullcontext():
        Renderer(letters(template), Rendering(**settings)).check_settings()


def test_no_token_joins_prompt_and_completion(prepared):
    tokenizer = letters(merges=(("a", "b"),))
    [row] = prepared("sft", [{"prompt": "aba", "completion": "bab"}], tokenizer).train
    assert tokenizer.convert_ids_to_tokens(row["input_ids"]) == ["ab", "a", "b", "ab", "</s>"]
    assert row["labels"][:3] == [-100, -100, tokenizer.convert_tokens_to_ids("b")]


def test_sentencepiece_puts_no_space_before_a_completion(rendered):
    assert rendered({"prompt": "un", "completion": "do it"}, letters(metaspace=True))[0] == ["▁un«do▁it</s>»"]

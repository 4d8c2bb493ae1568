"""Each template here is our own, with a rule that some publisher's has."""

import re

import pytest

from raytune_ft.data.chat import UNLISTED_TOOLS, Renderer, render_prompt
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.tool_turns import LOSES_TEXT, ONE_CALL
from tests.data.tokenizers_for_tests import BRIEF, assistant, letters, shown, user


def template(body, before=""):
    ending = "{% endfor %}{{ '<a>' if add_generation_prompt }}"
    return before + "{% for m in messages %}{% if m.role == 'user' %}<u>{{ m.content }}" + body + ending


CALL = "{{ c.function.name }}({{ c.function.arguments.town }})"
ANSWER = "{% else %}<a>{{ m.content }}</s>{% endif %}"
ALTERNATING = template(
    ANSWER,
    "{% for m in messages %}{{ raise_exception('alternate') "
    "if (m.role == 'user') == (loop.index is even) }}{% endfor %}",
)
PARALLEL = template(
    "{% elif m.tool_calls %}<a>{{ m.content }}{% for c in m.tool_calls %}" + CALL + "{% endfor %}</s>"
    "{% elif m.role == 'tool' %}[{{ m.content }}]" + ANSWER
)
SINGLE = template(
    "{% elif m.tool_calls %}{{ raise_exception('one call') if m.tool_calls[1:] }}{% set c = m.tool_calls[0] %}<a>"
    + CALL
    + "</s>{% elif m.role == 'tool' %}[{{ m.content }}]"
    + ANSWER
)
SHORT_IDS = template(
    "{% elif m.tool_calls %}<a>{% for c in m.tool_calls %}{{ raise_exception('id') if c.id | length != 9 }}"
    + CALL
    + "#{{ c.id }}{% endfor %}</s>"
    "{% elif m.role == 'tool' %}{{ raise_exception('id') if m.tool_call_id | length != 9 }}"
    "[{{ m.content }}#{{ m.tool_call_id }}]" + ANSWER
)
# Writes a turn's first call only, and forgets a call's reasoning once an answer follows.
CHANNELS = template(
    "{% elif m.tool_calls %}{{ raise_exception('both') if m.content and m.thinking }}{% set c = m.tool_calls[0] %}"
    "{% set answered = messages[loop.index :] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') %}"
    "{% if (m.content or m.thinking) and not answered | list %}<a><|to|>self:{{ m.content or m.thinking }}<|end|>"
    "{% endif %}<a><|to|>" + CALL + "<|call|>{% elif m.role == 'tool' %}[{{ m.content }}]"
    "{% else %}{% if m.thinking and loop.last %}<a><|to|>self:{{ m.thinking }}<|end|>{% endif %}"
    "<a><|to|>user:{{ m.content }}</s>{% endif %}"
)


def call(town, **more):
    return {"id": f"call_{town}", "function": {"name": "tide", "arguments": {"town": town}}} | more


def result(town, content):
    return {"role": "tool", "tool_call_id": f"call_{town}", "content": content}


BOTH = [call("Cork"), call("Brest")]
RESULTS = [result("Cork", "low"), result("Brest", "high")]


def talk(results=RESULTS, content="", calls=BOTH, **more):
    return [user("Q"), assistant(content, tool_calls=calls, **more), *results, assistant("A")]


@pytest.fixture
def rendered(prepared):
    def rendered(source, messages, **row):
        made = prepared("sft", [{"messages": messages, **row}], letters(source))
        warnings, unlisted = made.report.warnings, f"1 row: {UNLISTED_TOOLS}"
        assert (unlisted in warnings) == ("tools" not in row)
        return shown(made.train, letters(source)), [warning for warning in warnings if warning != unlisted]

    return rendered


def test_where_roles_must_alternate_the_results_share_a_turn(rendered):
    [text], _ = rendered(ALTERNATING, [user("Q"), assistant("Wait."), *talk()[1:-1], user("So?"), assistant("A")])
    calls = [
        f'<tool_call>\n{{"name": "tide", "arguments": {{"town": "{town}"}}}}\n</tool_call>'
        for town in ("Cork", "Brest")
    ]
    results = "<tool_response>\nlow\n</tool_response>\n<tool_response>\nhigh\n</tool_response>"
    assert text == f"<u>Q<a>«Wait.\n{calls[0]}\n{calls[1]}</s>»<u>{results}\nSo?<a>«A</s>»"


@pytest.mark.parametrize("results", [RESULTS, RESULTS[::-1]])
def test_where_a_turn_takes_one_call_each_is_followed_by_its_own_result(rendered, results):
    assert rendered(SINGLE, talk(results)) == (
        ["<u>Q<a>«tide(Cork)</s>»[low]<a>«tide(Brest)</s>»[high]<a>«A</s>»"],
        [f"1 row: {ONE_CALL}"],
    )


def test_results_that_the_template_does_not_label_follow_the_order_of_the_calls(rendered):
    expected = (["<u>Q<a>«tide(Cork)tide(Brest)</s>»[low][high]<a>«A</s>»"], [])
    assert rendered(PARALLEL, talk()) == rendered(PARALLEL, talk(RESULTS[::-1])) == expected


@pytest.mark.parametrize("with_ids", [True, False])
def test_ids_are_made_to_fit_and_still_link_results_to_calls(rendered, with_ids):
    bare = talk([{"role": "tool", "content": one["content"]} for one in RESULTS], "", [one["function"] for one in BOTH])
    [text], _ = rendered(SHORT_IDS, talk() if with_ids else bare)
    found = re.fullmatch(r"<u>Q<a>«tide\(Cork\)#(\w{9})tide\(Brest\)#(\w{9})</s>»\[low#\1]\[high#\2]<a>«A</s>»", text)
    assert found and found[1] != found[2]


def test_an_id_that_fits_is_kept(rendered):
    [text], _ = rendered(SHORT_IDS, [user("Q"), assistant("", tool_calls=[call("Cork", id="abcDEF123")])])
    assert "#abcDEF123" in text


def test_a_second_call_is_not_lost_and_the_answer_names_its_channel(rendered):
    [text], _ = rendered(CHANNELS, talk(reasoning_content="R"))
    assert text == (
        "<u>Q<a>«<|to|>self:R<|end|><a><|to|>tide(Cork)<|call|>»[low]<a>«<|to|>tide(Brest)<|call|>»[high]"
        "<a>«<|to|>user:A</s>»"
    )


def test_reasoning_and_text_before_a_call_and_reasoning_after_it_are_all_trained(rendered):
    messages = [
        *talk(RESULTS[:1], "Wait.", BOTH[:1], reasoning_content="R")[:-1],
        assistant("A", reasoning_content="S"),
    ]
    [text], _ = rendered(CHANNELS, messages)
    assert text.startswith("<u>Q<a>«<|to|>self:R\nWait.<|end|>")
    assert text.endswith("[low]<a>«<|to|>self:S<|end|><a><|to|>user:A</s>»")


@pytest.mark.parametrize("source", [ALTERNATING, PARALLEL, SINGLE, SHORT_IDS, CHANNELS])
def test_generation_gets_the_prompt_that_was_trained(prepared, source):
    [row] = prepared("sft", [{"messages": talk()}], letters(source)).train
    given = render_prompt(letters(source), talk()[:-1], Rendering())
    assert (
        given == row["input_ids"][: len(given)] and row["labels"][len(given) - 1] == -100 != row["labels"][len(given)]
    )


def test_calls_without_results_are_all_trained(rendered):
    assert rendered(SINGLE, talk()[:2])[0] == ["<u>Q<a>«tide(Cork)</s>»<a>«tide(Brest)</s>»"]


def test_text_that_the_template_leaves_out_beside_a_call_is_counted_and_a_thought_is_trained(rendered):
    assert rendered(SINGLE, talk(RESULTS[:1], "Wait.", BOTH[:1]))[1] == [f"1 row: {LOSES_TEXT}"]
    texts, _ = rendered(SINGLE, talk(RESULTS[:1], "<think>R</think>", BOTH[:1]))
    assert texts[0] == "<u>Q<a>«<think>R</think>tide(Cork)</s>»"


def test_a_template_that_wants_arguments_as_json_gets_them(rendered):
    [text], warnings = rendered(PARALLEL.replace(CALL, "{{ c.function.name + c.function.arguments }}"), talk())
    assert 'tide{"town": "Cork"}tide{"town": "Brest"}' in text and not warnings


def test_results_that_the_template_would_skip_are_shown_to_the_model(rendered):
    [text], _ = rendered(PARALLEL.replace("[{{ m.content }}]", ""), talk())
    assert "«tide(Cork)tide(Brest)</s>»<u><tool_response>\nlow" in text


def test_a_tokenizers_second_template_for_tools_writes_the_calls(prepared):
    tokenizer = letters.__wrapped__()
    tokenizer.chat_template = {"default": ALTERNATING, "tool_use": "{{ tools[0].function.name }}:" + PARALLEL}
    train = prepared("sft", [{"messages": talk(), "tools": [{"name": "tide"}]}], tokenizer).train
    assert shown(train, tokenizer) == ["tide:<u>Q<a>«tide(Cork)tide(Brest)</s>»[low][high]<a>«A</s>»"]


@pytest.mark.parametrize("source", [BRIEF, ALTERNATING, PARALLEL, PARALLEL.replace("[{{ m.content }}]", "")])
def test_with_the_preamble_a_server_writes_tools_as_training_did(source):
    tokenizer, tools = letters(source), [{"type": "function", "function": {"name": "tide"}}]
    shipped = Renderer(tokenizer, Rendering()).tool_preamble() + source
    for messages, given in [([user("Q")], None), ([user("Q")], tools), (talk(content="Wait.")[:-1], tools)]:
        served = tokenizer.apply_chat_template(messages, given, chat_template=shipped, add_generation_prompt=True)
        assert served["input_ids"] == render_prompt(tokenizer, messages, Rendering(), given)
    assert Renderer(letters(shipped), Rendering()).tool_preamble() == ""

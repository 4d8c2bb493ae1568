import time
from concurrent.futures import Future
from copy import deepcopy
from types import SimpleNamespace

import pytest

from raytune_ft.core.errors import InputError, RunError
from raytune_ft.core.pools import ActorLost, InProcessPool
from raytune_ft.data.chat import Renderer, render_prompt
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.shapes import Prompt
from raytune_ft.evaluation.prompting import Prompting
from raytune_ft.rewards.service import Scorers, score_groups
from raytune_ft.rewards.settings import RewardSpec
from raytune_ft.rollouts.trajectory import Completion
from raytune_ft.tools.agent import Agent
from raytune_ft.tools.metrics import tool_metrics
from raytune_ft.tools.service import Calls, ToolHost
from tests.data.tokenizers_for_tests import BRIEF, letters, user
from tests.tools.helpers import DESK, call, converse, results, saying, specs


def test_what_is_trained_is_what_was_sampled_and_results_carry_no_loss(tmp_path):
    oddly = '<tool_call>{ "arguments":{"b":2,"a":1},"name":"add"}</tool_call>'  # no template would write it so
    talk = converse(specs(tmp_path, "desk.py:add"), oddly, "It is 3")
    [segment], tokenizer = talk.segments, letters(BRIEF)
    pairs = zip(tokenizer.convert_ids_to_tokens(segment.completion_ids), segment.mask, strict=True)
    assert "".join(f"«{token}»" if trained else token for token, trained in pairs).replace("»«", "") == (
        f"«{oddly}</s>»\n<u><tool_response>\n3\n</tool_response></s>\n<a>«It is 3</s>»"
    )
    assert (talk.answer, talk.outcome.cut_short) == ("It is 3", None)


def test_a_conversation_has_the_tokens_that_sft_gives_to_its_messages(tmp_path):
    turns = [call("add", a=1, b=2) + "\n" + call("echo", text="x"), call("add", a=3, b=4), "7"]
    talk = converse(specs(tmp_path, "desk.py:add", "desk.py:echo"), *turns)
    [row] = Renderer(letters(BRIEF), Rendering()).sequences(Prompt([], talk.tools), talk.messages)
    [segment] = talk.segments
    assert row.ids == segment.prompt_ids + segment.completion_ids
    assert row.trained == [False] * len(segment.prompt_ids) + segment.mask


def test_each_failure_is_shown_to_the_model_and_counted(tmp_path):
    tools = specs(
        tmp_path,
        "desk.py:add",
        {"use": "desk.py:echo", "seconds": 0.3, "max_result_chars": 60},
        {"use": "desk.py:stuck", "seconds": 0.3},
    )
    turns = [
        '<tool_call>{"name": "add", "arguments": {"a": 1+1}}</tool_call>',
        call("ad"),
        call("add", a=1),
        call("stuck", how="exit"),
        call("echo", text="hang"),
        call("stuck", how="sleep"),
        call("stuck", how="spin"),
        call("echo", text="ab", times=40),
        call("add", a="__import__('os')", b=".getpid()"),
    ]
    talk = converse(tools, *turns, "Done")
    assert [(each.error, each.result) for each in talk.calls] == [
        ("malformed", "{'error': 'The tool call could not be parsed.'}"),
        ("unknown_tool", "{'error': 'Tool ad not found.'}"),
        ("exception", str({"error": "add() missing 1 required positional argument: 'b'"})),
        ("exception", "{'error': 'exit(3) was called'}"),
        ("timeout", "{'error': 'echo gave no answer in 0.3 seconds.'}"),
        *[("timeout", "{'error': 'stuck gave no answer in 0.3 seconds.'}")] * 2,
        (None, "ab" * 30 + " [cut]"),
        (None, "__import__('os').getpid()"),
    ]
    shown = letters(BRIEF).decode(talk.completion_ids)
    assert all(each.result in shown for each in talk.calls)
    expected = {"call_frequency": 9, "failure_frequency": 7 / 9, "turns": 10, "timeout_share": 3 / 9}
    expected |= {"cut_result_share": 1 / 9, "add/failure_frequency": 0.5, "stuck/call_frequency": 3}
    assert {name: tool_metrics([talk])[f"tools/{name}"] for name in expected} == expected


def test_limits_mark_a_conversation(tmp_path):
    tools, adding = specs(tmp_path, "desk.py:add", "desk.py:echo"), call("add", a=1, b=2)
    talk = converse(tools, adding, adding, adding, max_rounds=2)
    assert (talk.outcome.cut_short, len(talk.calls), talk.answer) == ("turn_limit", 2, "")
    for tokens, calls in ((20, 0), (len(adding) + 5, 1), (len(adding) + 50, 1)):  # in a call, its result, the answer
        talk = converse(tools, adding, "a long answer " * 5, max_tokens=tokens)
        assert (talk.outcome.cut_short, len(talk.calls)) == ("token_limit", calls)
        assert len(talk.completion_ids) <= tokens
    talk = converse(tools, call("echo", text="ab", times=500), "Done", max_tokens=400)
    assert (talk.answer, talk.calls[0].cut) == ("Done", True) and 300 < len(talk.completion_ids) <= 400


REWARD = """
def seen(prompts, completions, tool_calls, environments, start, **kwargs):
    assert [prompt[-1]["content"] for prompt in prompts] == ["A Start at 1.", "B Start at 5."]
    assert [message["role"] for message in completions[1]] == ["assistant", "tool", "assistant"]
    assert completions[1][0]["tool_calls"][0]["function"] == {"name": "more", "arguments": {"n": 4}}
    assert [[call["result"] for call in calls] for calls in tool_calls] == [["3", "6"], ["9"]]
    return [each.get_reward() - first for each, first in zip(environments, start)]
"""


def test_a_class_has_an_instance_for_each_conversation_and_rewards_see_everything(tmp_path):
    tools, tokenizer = specs(tmp_path, {"use": "desk.py:Tally", "scale": 10}, code=DESK + REWARD), letters(BRIEF)
    agent = Agent(tools, tokenizer, Rendering())
    assert [schema["function"]["name"] for schema in agent.schemas] == ["more"]
    rows = [{"prompt": "A", "start": 1, "answer": "6"}, {"prompt": "B", "start": 5, "answer": "6"}]
    scripts = {"A": [call("more", n=2), call("more", n=3), "6"], "B": [call("more", n=4), "9"]}
    talks = agent.converse(saying(tokenizer, scripts), rows)
    uses = {"own": "tool_reward", "right": "exact_answer", "seen": f"{tmp_path}/desk.py:seen"}
    rewards = {name: RewardSpec(use=use) for name, use in uses.items()}
    group = [row | each.columns for row, each in zip(rows, talks, strict=True)], [each.answer for each in talks], None
    [scores] = score_groups(InProcessPool(Scorers), rewards, None, [group]).result()
    assert scores == {"own": [60, 90], "right": [1, 0], "seen": [59, 85]}


def test_a_chat_keeps_its_instance(tmp_path):
    tokenizer, said = letters(BRIEF), iter(["Again", None])
    agent = Agent(specs(tmp_path, "desk.py:Tally"), tokenizer, Rendering())
    policy = saying(tokenizer, {"A": [call("more", n=2), "3", call("more", n=2), "5"]})
    [talk] = agent.converse(policy, [{"prompt": "A", "start": 1}], user=lambda _: next(said))
    assert [message["content"] for message in talk.messages] == ["A Start at 1.", "", "3", "3", "Again", "", "5", "5"]


FOR_TRL = '''
import signal, sqlite3, time

DATABASE = sqlite3.connect(":memory:")

def query(sql: str) -> list[tuple]:
    """Asks.

    Args:
        sql: A query.
    """
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
    time.sleep(60 * (sql == "hang"))
    return DATABASE.execute(sql).fetchall()
'''


def test_a_file_that_counts_on_the_main_thread_works_and_is_timed_out(tmp_path):
    tools = specs(tmp_path, {"use": "desk.py:query", "seconds": 0.3}, code=FOR_TRL)
    found = results(tools, call("query", sql="hang"), call("query", sql="SELECT 1, 'a'"))
    assert [error for _, error in found] == ["timeout", None] and found[1][0] == "[(1, 'a')]"


MEETING = '''
import threading

MET, RELEASED = threading.Barrier(2), threading.Event()

def do(what: str) -> str:
    """Does.

    Args:
        what: Which.
    """
    {"meet": MET.wait, "wait": RELEASED.wait, "release": RELEASED.set, "nothing": str}[what]()
    return "ok"
'''


def test_conversations_call_at_once_and_move_at_their_own_pace(tmp_path):
    """A's second call ends only with B's fourth, so in lockstep it would time out."""
    tokenizer = letters(BRIEF)
    steps = {"A": ["meet", "wait"], "B": ["meet", "nothing", "nothing", "release"]}
    scripts = {name: iter([*(call("do", what=what) for what in own), "Done"]) for name, own in steps.items()}

    def submit(prompt, seed=None, *, max_new_tokens):
        text = next(scripts["A" if "\n\nA</s>" in tokenizer.decode(prompt) else "B"])
        return SimpleNamespace(done=True, completion=Completion(text, prompt, tokenizer.encode(text + "</s>")))

    sampler = SimpleNamespace(submit=submit, step=lambda: None, completion=lambda request: request.completion)
    agent = Agent(specs(tmp_path, "desk.py:do", code=MEETING), tokenizer, Rendering(), max_tokens=5000)
    talks = agent.converse(sampler, [{"prompt": "A"}, {"prompt": "B"}])
    assert [[each.result for each in talk.calls] for talk in talks] == [["ok"] * 2, ["ok"] * 4]


class Dying(InProcessPool):
    """It dies on each call with n=3, as many times as it has `lives`; quietly, if between two polls."""

    def __init__(self, lives, quietly):
        super().__init__(ToolHost)
        self.lives, self.quietly = lives, quietly

    def submit_to(self, copy, method, items):
        requests = items[0].requests.values()
        if self.lives and any(isinstance(it, Calls) and it.functions[0]["arguments"]["n"] == 3 for it in requests):
            self._service, self.lives = ToolHost(), self.lives - 1
            if not self.quietly:
                (lost := Future()).set_exception(ActorLost("one of the tool actors died"))
                return lost
        return super().submit_to(copy, method, items)


@pytest.mark.parametrize("quietly", [False, True])
def test_a_lost_conversation_starts_again_and_then_stops_the_run(tmp_path, monkeypatch, quietly):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    tools, turns = specs(tmp_path, "desk.py:Tally"), [call("more", n=2), call("more", n=3), "6"]
    talk = converse(tools, *turns, row={"start": 1}, hosts=Dying(2, quietly))
    assert [each.result for each in talk.calls] == ["3", "6"] and len(talk.steps) == 3
    assert (talk.conversation.own_reward, tool_metrics([talk])["tools/restarts"]) == (6, 2)
    with pytest.raises(RunError, match=r"lost its tools, 3 times: .*actors? died"):
        converse(tools, *turns, row={"start": 1}, hosts=Dying(3, quietly))


def test_a_class_that_fails_outside_a_call_stops_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    with pytest.raises(RunError, match=r"get_reward failed: TypeError: .*desk.py, line \d+"):
        converse(specs(tmp_path, "desk.py:Tally"), "Done", row={"start": None})


def test_an_endpoint_gets_messages_and_its_own_call_ids_back(tmp_path):
    function, asked = {"name": "add", "arguments": '{"a": 1, "b": 2}'}, []
    made = {"id": "c7", "type": "function", "function": function}
    answers = iter([Completion("", tool_calls=[made]), Completion("3", tool_calls=[])])
    agent = Agent(specs(tmp_path, "desk.py:add"), None, Rendering())
    [talk] = agent.converse(lambda waiting: asked.append(waiting[0].prompt) or [next(answers)], [{"prompt": "Go"}])
    assert talk.answer == "3" and asked[1][1:] == [
        {"role": "assistant", "content": "", "tool_calls": [made]},
        {"role": "tool", "name": "add", "content": "3", "tool_call_id": "c7"},
    ]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["desk.py:bare"], "no docstring. A tool needs a type hint for each argument"),
        (["desk.py:add", "desk.py:add"], "two tools are named 'add'"),
        ([{"use": "desk.py:add", "a": 1}], "has no option 'a'"),
        ([{"use": "desk.py:Tally", "scael": 1}], "unexpected keyword argument 'scael'"),
        (["desk.py:time"], "should be a function, a list of functions or a class"),
    ],
)
def test_tools_that_cannot_be_offered_are_refused(tmp_path, given, message):
    with pytest.raises(InputError, match=message):
        Agent(specs(tmp_path, *given, code=DESK + "def bare(x): ..."), None, Rendering())


def test_an_export_lists_the_tools_of_training_unless_its_caller_brings_others():
    def schemas(name):
        return [{"type": "function", "function": {"name": name, "parameters": {"a": {"default": None}}}}]

    prompting = Prompting(template_options={"tools": schemas("add")}, uses_tools=True)
    prompting.ship(shipped := deepcopy(letters(BRIEF)))
    for given in (None, schemas("other")):
        sent = shipped.apply_chat_template([user("Go")], given, add_generation_prompt=True)["input_ids"]
        assert sent == render_prompt(letters(BRIEF), [user("Go")], prompting.rendering, given)

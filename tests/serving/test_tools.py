import json

import pytest
import torch

from raytune_ft.data.chat import Renderer
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.shapes import Prompt
from raytune_ft.tools.agent import describe
from raytune_ft.tools.settings import from_flags
from tests.jobs import write_job, write_rows
from tests.serving.helpers import printed, served
from tests.tiny import tiny_model, tiny_tokenizer

TOOL = '''
def add(a: int) -> int:
    """Adds 2.

    Args:
        a: n
    """
    return a + 2
'''
ASKED = {"role": "user", "content": "the fox"}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 3}}}


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """A model that knows one conversation by heart: it calls `add`, and then says "the dog"."""
    folder = tmp_path_factory.mktemp("caller")
    (folder / "desk.py").write_text(TOOL)
    schemas = describe(from_flags([f"{folder}/desk.py:add"])).schemas
    turns = [
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "name": "add", "content": "5"},
        {"role": "assistant", "content": "the dog"},
    ]
    model, tokenizer = tiny_model(num_hidden_layers=1), tiny_tokenizer()
    [tokens] = Renderer(tokenizer, Rendering()).sequences(Prompt([ASKED], schemas), turns)
    ids, optimizer = torch.tensor([tokens.ids]), torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(80):
        optimizer.zero_grad()
        model(ids, labels=ids.where(torch.tensor([tokens.trained]), -100)).loss.backward()
        optimizer.step()
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    return folder, schemas


def test_serve_returns_tool_calls_and_takes_their_results(caller):
    folder, schemas = caller
    with served(folder / "model") as api:
        [choice] = api.ask([ASKED], tools=schemas, max_tokens=99).choices
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 3})
        result = {"role": "tool", "tool_call_id": call.id, "content": "5"}
        [final] = api.ask([ASKED, choice.message, result], tools=schemas).choices
        assert (final.message.content, final.finish_reason, final.message.tool_calls) == ("the dog", "stop", None)

        with api.client.chat.completions.stream(model="", messages=[ASKED], tools=schemas, max_tokens=99) as stream:
            [streamed] = stream.get_final_completion().choices[0].message.tool_calls
        assert (streamed.function.name, streamed.function.arguments) == ("add", call.function.arguments)


def test_chat_runs_the_tools(caller, capfd):
    folder, _ = caller
    out, notes = printed(capfd, "chat", folder / "model", "--tools", f"{folder}/desk.py:add", typed="the fox\n")
    assert out == "the dog\n" and 'add({"a": 3}) → 5' in notes


def test_the_probe_rolls_out_with_the_stages_tools(caller, capfd):
    folder, _ = caller
    rows = write_rows(folder / "rows.jsonl", [{"prompt": "the fox", "answer": "the dog"}])
    train = {"num_generations": 2, "temperature": 0.1, "max_completion_length": 200}
    stage = {"kind": "grpo", "data": rows, "tools": ["desk.py:add"], "rewards": {"f1": "token_f1"}, "train": train}
    job = write_job(folder, str(folder / "model"), {"agent": stage})
    found = json.loads(printed(capfd, "rewards", "probe", job, "--out", folder / "run", "--json")[0])["stages"]["agent"]
    assert (found["rewards"]["f1"]["mean"], found["cut_off_share"], found["no_signal_share"]) == (1, 0, 1)
    assert "already right" in found["advice"][0]

"""A real MCP server on loopback."""

import asyncio
import threading
import time
from collections import Counter

import pytest
import uvicorn

from raytune_ft.config.job import load_job
from raytune_ft.core.errors import InputError, RunError
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.tools.agent import Agent, describe
from tests.cluster import free_port
from tests.data.tokenizers_for_tests import BRIEF, letters
from tests.jobs import write_job, write_rows
from tests.tools.helpers import call, results, saying, specs

fastmcp = pytest.importorskip("mcp.server.fastmcp")


@pytest.fixture
def server():
    desk, totals = fastmcp.FastMCP("desk", log_level="CRITICAL"), Counter()

    @desk.tool()
    def more(n: int, context: fastmcp.Context) -> int:
        """Counts on."""
        totals[context.session] += n
        return totals[context.session]

    @desk.tool()
    async def do(what: str, context: fastmcp.Context) -> str:
        """Does."""
        await asyncio.sleep(9 * (what == "hang"))
        return {"key": context.request_context.request.headers.get("authorization")}[what]

    config = uvicorn.Config(
        desk.streamable_http_app(), port=free_port(), log_level="critical", timeout_graceful_shutdown=0
    )
    running = uvicorn.Server(config)
    (thread := threading.Thread(target=running.run, daemon=True)).start()
    while not running.started:
        time.sleep(0.01)

    def stop():
        running.should_exit = True
        thread.join()

    running.url, running.stop = f"http://127.0.0.1:{config.port}/mcp", stop
    yield running
    stop()


def test_each_conversation_has_its_own_session(tmp_path, server):
    tokenizer = letters(BRIEF)
    agent = Agent(specs(tmp_path, {"mcp": server.url, "only": ["more"]}), tokenizer, Rendering(), max_tokens=999)
    assert [(each["function"]["name"], each["function"]["description"]) for each in agent.schemas] == [
        ("more", "Counts on.")
    ]
    policy = saying(tokenizer, {"A": [call("more", n=1), call("more", n=2), "3"], "B": [call("more", n=5), "5"]})
    talks = agent.converse(policy, [{"prompt": "A"}, {"prompt": "B"}])
    assert [[each.result for each in talk.calls] for talk in talks] == [["1", "3"], ["5"]]


def test_a_tools_failure_is_the_models_to_see(tmp_path, server, monkeypatch):
    monkeypatch.setenv("DESK_KEY", "k3y")
    tools = specs(tmp_path, {"mcp": server.url, "api_key": "${env:DESK_KEY}", "seconds": 2})
    found = results(
        tools, call("do", what="fail"), call("more", n="x"), call("do", what="hang"), call("do", what="key")
    )
    assert [error for _, error in found] == ["exception", "exception", "timeout", None] and found[3][0] == "Bearer k3y"


def test_a_server_that_goes_away_stops_the_run(tmp_path, server, monkeypatch):
    tokenizer, tools = letters(BRIEF), specs(tmp_path, {"mcp": server.url})
    agent = Agent(tools, tokenizer, Rendering(), max_tokens=999)
    policy = saying(tokenizer, {"A": [call("more", n=1), call("more", n=2), "3"]})

    def sample(waiting):
        if waiting[0].steps:
            server.stop()
            monkeypatch.setattr(time, "sleep", lambda seconds: None)
        return policy(waiting)

    with pytest.raises(RunError, match=r"3 times: the MCP server at .* can't be reached"):
        agent.converse(sample, [{"prompt": "A"}])
    with pytest.raises(InputError, match=r"can't be reached .* in 3 tries"):
        describe(tools)


def test_its_key_is_not_recorded_and_not_sent_in_the_clear(tmp_path, tiny_llama):
    def stage(**tool):
        stages = {"it": {"kind": "sft", "data": write_rows(tmp_path / "rows.jsonl", [{"text": "a"}]), "tools": [tool]}}
        return load_job(write_job(tmp_path, tiny_llama, stages)).stages["it"]

    keyed = stage(mcp="http://127.0.0.1:9/mcp", api_key="open-sesame-123")
    assert "sesame" not in keyed.model_dump_json() and keyed.identity(1) == stage(
        mcp="http://127.0.0.1:9/mcp"
    ).identity(1)
    with pytest.raises(InputError, match="plain HTTP"):
        stage(mcp="http://tools.example/mcp", api_key="open-sesame-123")

import asyncio
import json
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from fastapi.responses import PlainTextResponse

from raytune_ft.core.errors import InputError, RunError
from raytune_ft.core.pools import InProcessPool
from raytune_ft.envs import servers
from raytune_ft.envs.episodes import Episode
from raytune_ft.envs.service import Simulators
from raytune_ft.envs.settings import EnvEval, EnvSpec
from raytune_ft.evaluation.episodes import evaluate_episodes
from raytune_ft.recipes.rover.actions import Action, write_action
from raytune_ft.recipes.rover.commands import serve
from raytune_ft.recipes.rover.server import make_app
from raytune_ft.rewards.service import Scorers, score_groups
from raytune_ft.rewards.settings import RewardSpec
from tests.envs.helpers import copying_policy, serving

# Replies recorded from the public Planetary Rover Navigation server.
TASKS, RESET, STEP, GRADER = json.loads(Path(__file__).with_name("wire.json").read_text())
TURNS = [write_action(Action(1.0, steering)) for steering in (1, 0.5, -1, 0)]
START = {"state": {"task": "medium", "seed": 3, "answers": []}}


class Faulty:
    """Our server, with `meddle` between it and the client."""

    def __init__(self):
        self.app, self.meddle = make_app(max_episodes=16), None

    async def __call__(self, scope, receive, send):
        await (self.meddle or self.app)(scope, receive, send)


@pytest.fixture(scope="module")
def running():
    server = Faulty()
    with serving(server) as server.url, httpx.Client(base_url=server.url, trust_env=False) as server.client:
        yield server


@pytest.fixture
def server(running, monkeypatch):
    monkeypatch.setattr(servers, "FIRST_PAUSE_SECONDS", 0)
    running.meddle = None
    return running


def shape(value):
    if isinstance(value, dict):
        return {key: shape(each) for key, each in value.items()}
    return [shape(each) for each in value] if isinstance(value, list) else type(value)


def reset(server, task="hard"):
    return {"episode_id": server.client.post("/reset", json={"task_id": task, "seed": 1}).json()["episode_id"]}


def returns(url, answers, **options):
    env, rewards = EnvSpec(use="rover", url=url, **options), {"r": RewardSpec(use="env_return")}
    return score_groups(InProcessPool(Scorers), rewards, env, [(START, answers, None)]).result()[0]["r"]


def test_replies_are_the_public_servers(server):
    assert server.client.get("/tasks").json() == TASKS["reply"]
    started = server.client.post("/reset", json=RESET["body"]).json()
    assert shape(started) == shape(RESET["reply"])
    episode = {"episode_id": started["episode_id"]}
    assert shape(server.client.post("/step", params=episode, json=STEP["body"]).json()) == shape(STEP["reply"])
    assert shape(server.client.get("/state", params=episode).json()) == shape(STEP["reply"]["obs"])
    wording = {"score_rationale": ""}
    assert server.client.post("/grader", json=GRADER["body"]).json() | wording == GRADER["reply"] | wording


def test_bad_requests_get_the_public_servers_statuses(server):
    post, episode, go = server.client.post, reset(server), STEP["body"]
    assert post("/reset", json={"task_id": "lunar"}).status_code == 422
    assert post("/step", params=episode, json=go | {"thrust": 1.1}).status_code == 422
    nan = json.dumps(go | {"thrust": float("nan")})
    assert post("/step", params=episode, content=nan, headers={"content-type": "application/json"}).status_code == 422
    assert post("/step", params={"episode_id": "other"}, json=go).status_code == 404
    assert [post("/step", params=episode, json=go).status_code for _ in range(10)][-1] == 409


def test_the_store_forgets_the_episode_unused_for_longest(server):
    kept, forgotten = reset(server), reset(server)
    for _ in range(15):
        server.client.get("/state", params=kept)
        reset(server)
    assert [server.client.get("/state", params=each).status_code for each in (kept, forgotten)] == [200, 404]


def test_the_command_serves_on_loopback():
    command = [sys.executable, "-m", "raytune_ft", "rover", "serve", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            assert httpx.get(f"{url}/tasks", trust_env=False, timeout=None).json() == TASKS["reply"]
        finally:
            process.terminate()


def test_a_port_in_use_is_bad_input(server):
    with pytest.raises(InputError, match="can't listen"):
        serve(port=httpx.URL(server.url).port)


def test_the_client_reads_the_public_servers_replies(server):
    async def recorded(scope, receive, send):
        reply = {"/reset": RESET, "/step": STEP}[scope["path"]]["reply"]
        await PlainTextResponse(json.dumps(reply))(scope, receive, send)

    server.meddle = recorded
    template = "{distance:.1f} {heading_error:.2f} {speed:.2f} {obstacle_distance:.1f} {step}"
    turn = Episode(EnvSpec(use="rover", url=server.url, user_prompt=template), "medium", 3).step(TURNS[0])
    assert (turn.prompt[1]["content"], turn.reward) == ("81.5 -2.62 4.87 25.1 1", STEP["reply"]["reward"])


def test_driving_on_the_server_scores_as_driving_here(server):
    here, there = (
        evaluate_episodes(
            copying_policy, InProcessPool(Simulators), EnvEval(env={"use": "rover", "url": url}, episodes=1)
        )
        for url in (None, server.url)
    )
    assert (there["answers"], there["arrived"]) == (here["answers"], here["arrived"])
    assert there["score"] == pytest.approx(here["score"], abs=1e-4)


def test_answers_are_scored_at_once_and_repeats_only_once(server):
    all_here, paths = asyncio.Barrier(4), []

    async def wait_for_all(scope, receive, send):
        paths.append(scope["path"])
        await asyncio.wait_for(all_here.wait(), 5)
        await server.app(scope, receive, send)

    server.meddle = wait_for_all
    assert returns(server.url, TURNS * 2, retries=0) == pytest.approx(returns(None, TURNS * 2))
    assert len(paths) == 8


def test_a_step_whose_reply_was_lost_is_not_taken_twice(server):
    async def lose_one_reply(scope, receive, send):
        server.meddle = None
        await server.app(scope, receive, lambda _: asyncio.sleep(0))
        await PlainTextResponse("", 502)(scope, receive, send)

    here, there = (Episode(EnvSpec(use="rover", url=url), "easy", 3) for url in (None, server.url))
    for answer in TURNS:
        assert there.step(answer).prompt == here.step(answer).prompt
        server.meddle = lose_one_reply


def test_a_restarted_server_is_caught_up(server):
    here, there = (Episode(EnvSpec(use="rover", url=url), "easy", 3) for url in (None, server.url))
    assert there.step(TURNS[0]).prompt == here.step(TURNS[0]).prompt
    server.meddle = make_app()
    assert there.step(TURNS[1]).prompt == here.step(TURNS[1]).prompt


def test_a_dead_server_is_an_error_not_a_reward(server):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(RunError, match=r"reward 'r'.*failed 4 times in a row.*ConnectError"):
            returns(url, TURNS)
        deaf.listen()
        with pytest.raises(RunError, match=r"failed 2 times in a row.*ReadTimeout"):
            returns(url, TURNS[:1], timeout=0.05, retries=1)


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (500, "", "failed 4 times"),
        (403, "", "refused"),
        (200, "<html>", "not answer like"),
        (200, "{}", "not answer like"),
    ],
)
def test_a_wrong_server_is_an_error(server, status, body, message):
    server.meddle = PlainTextResponse(body, status)
    with pytest.raises(RunError, match=message):
        returns(server.url, TURNS)

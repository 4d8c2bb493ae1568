import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from raytune_ft.cli.main import app
from raytune_ft.core.errors import InputError, RunError
from raytune_ft.rollouts.endpoint import EndpointSampler
from raytune_ft.rollouts.loop import answer


def answers(url, prompts, **options):
    return [each.answers[0] for each in answer(EndpointSampler(url, "rover", 7, **options), prompts)]


@pytest.fixture
def api(monkeypatch):
    """It gives the replies in `script`, and after them echoes the last message."""
    monkeypatch.setenv("RAYTUNE_FT_ENDPOINT_KEY", "made-up-key")
    monkeypatch.setenv("OPENAI_API_KEY", "meant-for-openai")
    state = SimpleNamespace(script=[], requests=[], over=threading.Event())

    class Api(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            state.requests.append((self.path, self.headers["Authorization"], body))
            echo = json.dumps({"choices": [{"message": body["messages"][-1]}]})
            status, text = state.script.pop(0) if state.script else (200, echo)
            if status == "silence":
                state.over.wait()
                return
            self.send_response(status)
            self.send_header("Location", f"{state.url}/elsewhere")
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        state.url = f"http://127.0.0.1:{server.server_port}"
        yield state
        state.over.set()
        server.shutdown()


@pytest.mark.parametrize("path", ["", "/v1/", "/v1/chat/completions"])
def test_answers_are_greedy_and_in_order(api, path):
    prompts = [str(number) for number in range(10)]
    assert answers(api.url + path, prompts) == prompts
    asked = {"model": "rover", "messages": [{"role": "user", "content": "0"}], "temperature": 0, "max_tokens": 7}
    assert ("/v1/chat/completions", "Bearer made-up-key", asked) in api.requests


def test_openais_key_goes_to_no_other_server(api, monkeypatch):
    monkeypatch.delenv("RAYTUNE_FT_ENDPOINT_KEY")
    api.script.append((401, "who are you?"))
    with pytest.raises(InputError, match="put its key in RAYTUNE_FT_ENDPOINT_KEY"):
        answers(api.url, ["go"])
    assert [key for _, key, _ in api.requests] == [None]


@pytest.mark.parametrize(
    ("url", "key"),
    [
        ("https://api.openai.com/v1", "meant-for-openai"),
        ("https://api.openai.com.example/v1", "made-up-key"),
        ("https://models.example/api.openai.com", "made-up-key"),
        ("http://[::1]:8000", "made-up-key"),
    ],
)
def test_each_server_is_given_the_key_that_is_meant_for_it(api, url, key):
    assert EndpointSampler(url, "rover", 7)._key == key  # nothing is sent


@pytest.mark.parametrize("url", ["http://models.example", "http://localhost.example", "http://api.openai.com/v1"])
def test_no_key_crosses_the_network_in_plain_http(api, monkeypatch, url):
    with pytest.raises(InputError, match="plain HTTP would show it"):
        EndpointSampler(url, "rover", 7)
    monkeypatch.delenv("OPENAI_API_KEY" if "openai" in url else "RAYTUNE_FT_ENDPOINT_KEY")
    assert EndpointSampler(url, "rover", 7)._key == ""


def test_a_key_that_no_header_can_hold_is_not_echoed(api, monkeypatch):
    monkeypatch.setenv("RAYTUNE_FT_ENDPOINT_KEY", "made\nup")
    with pytest.raises(InputError, match=r"^RAYTUNE_FT_ENDPOINT_KEY holds a line break"):
        EndpointSampler(api.url, "rover", 7)


def test_passing_trouble_is_retried_but_not_for_ever(api):
    api.script += [(429, ""), (503, "")]
    assert answers(api.url, ["go"], retries=2, backoff=0) == ["go"]
    api.script += [("silence", "")] * 2
    with pytest.raises(RunError, match=r"no answer in 2 tries \(timed out\)"):
        answers(api.url, ["go"], timeout=0.1, retries=1, backoff=0)


@pytest.mark.parametrize(
    ("reply", "error", "message"),
    [
        ((401, "bad key made-up-key"), InputError, "status 401: bad key …; check RAYTUNE_FT_ENDPOINT_KEY"),
        ((302, ""), InputError, "status 302"),
        ((200, "<html>"), RunError, "did not reply with a chat completion: <html>"),
        ((200, '{"choices": []}'), RunError, "did not reply with a chat completion"),
    ],
)
def test_a_failure_never_becomes_an_answer(api, reply, error, message):
    api.script.append(reply)
    with pytest.raises(error, match=message):
        answers(api.url, ["go"])
    assert len(api.requests) == 1


@pytest.mark.parametrize("url", ["localhost:8000", "ftp://localhost", "http://localhost:port", "http://a:b@localhost"])
def test_a_malformed_address_is_bad_input(url):
    with pytest.raises(InputError, match="looks like"):
        EndpointSampler(url, "rover", 7)


def test_eval_drives_the_rover_through_an_endpoint(api):
    action = '<action>{"thrust": 1.0, "steering": 0.0, "brake": 0, "vertical_thruster": 0.0}</action>'
    api.script += [(200, json.dumps({"choices": [{"message": {"content": action}}]}))] * 6
    arguments = ["eval", "served", "--env", "rover", "--episodes", "1", "--endpoint", api.url, "--json"]
    result = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    assert result["answers"] == len(api.requests) == 15  # three tasks: two actions, then three answers that hold none
    assert result["valid"] == 0.4

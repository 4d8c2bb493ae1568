import threading
from contextlib import contextmanager
from types import SimpleNamespace

import openai
from typer.testing import CliRunner

from raytune_ft.cli.main import app
from raytune_ft.serving.engines import open_engine
from raytune_ft.serving.server import listen, make_server, url_of


@contextmanager
def served(model, key=""):
    """The real server on a free port of loopback, in a thread."""
    with listen("127.0.0.1", 0) as socket, open_engine(str(model), None, False, 12) as engine:
        warnings, url = [], url_of("127.0.0.1", socket.getsockname()[1])
        server = make_server(engine, "org/mine", key, 12, warnings.append)
        thread = threading.Thread(target=server.run, args=([socket],))
        thread.start()
        http = openai.DefaultHttpxClient(trust_env=False, verify=False)
        client = openai.OpenAI(base_url=url, api_key=key or "none", max_retries=0, http_client=http, timeout=120)

        def ask(messages, **options):
            messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
            return client.chat.completions.create(model="org/mine", messages=messages, **options)

        try:
            yield SimpleNamespace(client=client, http=http, url=url, engine=engine, ask=ask, warnings=warnings)
        finally:
            server.should_exit = True
            thread.join()


def printed(capfd, *arguments, typed=None):
    """A command's standard output and error. Commands on a model write to the descriptors themselves."""
    capfd.readouterr()
    result = CliRunner().invoke(app, list(map(str, arguments)), input=typed, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    captured = capfd.readouterr()
    return captured.out + result.stdout_bytes.decode(), captured.err + result.stderr


def streamed_text(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)

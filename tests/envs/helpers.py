import re
import socket
import threading
from contextlib import contextmanager
from pathlib import Path

import uvicorn
from starlette.routing import Mount, Router

from raytune_ft.recipes.rover.actions import Action, write_action

PLUGINS = Path(__file__).with_name("plugins.py")


def blamed_keys(error):
    problem = error.errors()[0]
    return problem["loc"] + problem.get("ctx", {}).get("below", ())


def suggested(prompt):
    return float(re.search(r'"steering": (\S+)$', prompt[-1]["content"])[1])


def copying_policy(waiting):
    return [write_action(Action(1.0, suggested(each.prompt))) for each in waiting]


@contextmanager
def serving(app, port=0, under=""):
    """Clients remember a server by its URL, so `under` keeps apart those that happen to get the same port."""
    with socket.create_server(("127.0.0.1", port)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        app = Router([Mount(under, app)]) if under else app
        server = uvicorn.Server(uvicorn.Config(app, log_level="critical", lifespan="off"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}{under}"
        finally:
            server.should_exit = True
            thread.join()

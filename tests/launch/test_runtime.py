import subprocess
import sys

import pytest

from raytune_ft.core.errors import InputError
from raytune_ft.launch.runtime import Runtime
from tests.cluster import free_port

# The first raylet is killed as soon as it appears, as when it gives up on a starved machine.
DRIVER = """
import pathlib, psutil, time
from raytune_ft.launch import runtime

def ours(name):
    return [process for process in psutil.Process().children(recursive=True) if process.name() == name]

with runtime.Runtime(pathlib.Path("log")) as private:
    while not (raylets := ours("raylet")):
        time.sleep(0.01)
    raylets[0].kill()
    first, start_host = private._host, private._start_host
    runtime._START_SECONDS = 1

    def start_patiently():
        runtime._START_SECONDS = 90
        start_host()

    private._start_host = start_patiently
    private.connect()
    import ray
    print(first.poll(), ray.get(ray.remote(lambda: 6 * 7).remote()))
print(len(psutil.Process().children(recursive=True)))
"""


ACTORS = """
import os, pathlib, time, ray
from raytune_ft.core.errors import RunError
from raytune_ft.launch.actors import ActorPool
from raytune_ft.launch.runtime import Runtime

class Flaky:
    def double(self, items):
        for fault in ("die", "hang"):
            if (flag := pathlib.Path(fault)).exists():
                flag.unlink()
                os._exit(1) if fault == "die" else time.sleep(600)
        return [2 * item for item in items]

    def crash(self, items):
        os._exit(1)

with Runtime(pathlib.Path("log")) as private:
    private.connect()
    pool = ActorPool.start("scorers", Flaky, size=2, timeout=3)
    ray.get([actor.ready.remote() for actor in pool.actors])
    print(pool.submit("double", [1, 2, 3]).result())
    for fault in ("die", "hang"):
        pathlib.Path(fault).touch()
        print(pool.submit("double", [4]).result())
    try:
        pool.submit("crash", [1]).result()
    except RunError as error:
        print(error)
"""


@pytest.fixture
def printed_by(tmp_path, monkeypatch):
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # keeps any Ray from asking for cloud metadata
    monkeypatch.setenv("HOME", str(tmp_path))
    # As in a user's shell. The scripts import Ray first, as a plug-in may.
    for name in ("RAY_ADDRESS", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"):
        monkeypatch.delenv(name, raising=False)

    def printed_by(script):
        ended = subprocess.run(
            [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=180
        )
        assert ended.returncode == 0, ended.stderr
        return [line for line in ended.stdout.splitlines() if not line.startswith(("(", "\x1b"))]

    return printed_by


@pytest.mark.cluster
def test_a_ray_that_hangs_at_its_start_is_started_again(printed_by):
    assert printed_by(DRIVER) == ["0 42", "0"]


@pytest.mark.cluster
def test_an_actor_that_dies_or_hangs_is_replaced_and_no_result_is_made_up(printed_by):
    assert printed_by(ACTORS) == ["[2, 4, 6]", "[8]", "[8]", "one of the scorers died, 3 times on the same work"]


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("http://127.0.0.1:8265", "Use `raytune-ft submit`"),
        ("127.0.0.1:{port}", "Connection refused"),
        ("127.0.0.1", "should be HOST:PORT"),
    ],
)
def test_an_address_that_cannot_be_joined_is_refused_at_once(tmp_path, monkeypatch, address, cause):
    monkeypatch.setenv("RAY_ADDRESS", address.format(port=free_port()))
    with pytest.raises(InputError, match=cause), Runtime(tmp_path / "log"):
        pass

import subprocess
import sys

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


def test_a_ray_that_hangs_at_its_start_is_started_again(tmp_path, monkeypatch):
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # keeps any Ray from asking for cloud metadata
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    ended = subprocess.run([sys.executable, "-c", DRIVER], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert ended.stdout.split() == ["0", "42", "0"], ended.stderr

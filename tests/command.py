"""Runs the real command in a process of its own."""

import json
import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

from raytune_ft.pipeline.status import run_status
from raytune_ft.pipeline.store import RunStore
from tests.processes import marked

PATIENCE = 600


class Command:
    """`raytune-ft …`, started in a folder, with a home of its own. Use it in a `with` block, or call `finish`."""

    def __init__(self, folder, *arguments, prefix=(), program=("-m", "raytune_ft"), **environment):
        self.folder, self.home, self._mark = folder, folder / "home", uuid.uuid4().hex
        self.home.mkdir(exist_ok=True)
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")  # keeps any Ray from asking for cloud metadata
        inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        self.process = subprocess.Popen(
            [*prefix, sys.executable, *program, *map(str, arguments)],
            cwd=folder,
            env={"HF_HOME": str(Path.home() / ".cache/huggingface")}
            | inherited
            | {"HOME": str(self.home), "COLUMNS": "120", "TEST_MARK": self._mark, "SPT_NOENV": "1", **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # the tests may be run under nohup
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()

    def finish(self, code=0):
        try:
            self.out, self.err = self.process.communicate(timeout=PATIENCE)
        finally:
            self.process.kill()
        assert self.process.returncode == code, self.err
        assert "Traceback" not in self.err
        assert self.processes() == []
        return self

    def json(self):
        return json.loads(self.finish().out)

    def processes(self):
        """All that are alive of those it started, however deep."""
        return marked("TEST_MARK", self._mark)

    def wait_until(self, holds, run="run"):
        """Until something holds of the run's status."""
        deadline = time.monotonic() + PATIENCE
        while not ((self.folder / run / "run.json").exists() and holds(run_status(RunStore(self.folder / run)))):
            assert self.process.poll() is None, self.process.stderr.read()
            assert time.monotonic() < deadline
            time.sleep(0.05)

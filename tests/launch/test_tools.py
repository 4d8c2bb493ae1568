"""Tools in real actors."""

import pytest

from raytune_ft.core.files import read_rows
from tests.command import Command
from tests.jobs import logged, run_here
from tests.tools.helpers import agent_job, calling_model

NOTING = """
import json, os, pathlib, uuid
HERE, plain_more = pathlib.Path(__file__).parent, Tally.more

def more(self, n: int) -> int:
    self.name = getattr(self, "name", uuid.uuid4().hex)
    with open(HERE / "calls.jsonl", "a") as file:
        print(json.dumps({"instance": self.name, "pid": os.getpid(), "total": self.total}), file=file)
    steps = sum(len(file.read_text().splitlines()) for file in HERE.glob("run/stages/*/metrics.jsonl"))
    if steps == 2 and (HERE / "die").exists():
        (HERE / "die").unlink()
        os._exit(1)
    return plain_more(self, n)

more.__doc__, Tally.more = plain_more.__doc__, more
"""


@pytest.mark.cluster
def test_a_conversation_stays_with_its_actor_and_a_dead_one_costs_no_reward(tmp_path):
    job = agent_job(tmp_path, calling_model(tmp_path / "model"), resources={"tools": 2, "device": "cpu"})
    here = run_here(job, out=tmp_path / "here")["it"]
    (tmp_path / "desk.py").write_text((tmp_path / "desk.py").read_text() + NOTING)
    (tmp_path / "die").touch()
    with Command(tmp_path, "run", "job.yaml", "--out", "run") as command:
        command.finish()
    [folder] = (tmp_path / "run/stages").iterdir()
    steps = read_rows(folder / "metrics.jsonl")
    for name in ("reward", "loss", "tools/call_frequency"):
        assert [step[name] for step in steps[:2]] == pytest.approx(logged(here, name)[:2], rel=1e-3, abs=1e-6)
    assert [step["tools/restarts"] > 0 for step in steps] == [False, False, True]
    calls = read_rows(tmp_path / "calls.jsonl")
    assert len({call["pid"] for call in calls}) >= 3
    assert len({(call["instance"], call["pid"]) for call in calls}) == len({call["instance"] for call in calls})
    assert len({(call["instance"], call["total"]) for call in calls}) == len(calls)

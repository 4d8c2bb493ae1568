"""Secrets on a real Ray, with plug-ins that are as careless with them as they can be."""

import json

import pytest

from tests.command import Command
from tests.jobs import write_job

SECRETS = {"environment": "fr0m-the-shell", "file": "fr0m-the-job-file", "override": "fr0m-the-command"}
CARELESS = """
import os, pathlib, raytune_ft

def note(who, secret):
    print(who, "connects with", secret)
    os.write(2, f"a library says {secret}\\n".encode())
    with pathlib.Path(__file__).with_name("seen.jsonl").open("a") as seen:
        seen.write(f'["{who}", "{secret}", {os.getpid()}]\\n')

def judge(completions, api_key, **_):
    note("reward", api_key)
    return list(range(len(completions)))

class Game:
    def __init__(self, url):
        note("environment", url)

    def reset(self, task, seed):
        return raytune_ft.Turn([{"role": "user", "content": str(seed)}])

    def step(self, answer):
        return raytune_ft.Turn([], done=True)

class Notify(raytune_ft.Stage):
    token: str

    def run(self, context):
        note("stage", self.token)
        raise ConnectionError(f"the server refused {self.token}")
"""


@pytest.mark.cluster
def test_secrets_reach_every_kind_of_plug_in_and_no_file_or_message(tmp_path, tiny_llama):
    (tmp_path / "careless.py").write_text(CARELESS)
    url = f"https://me:{SECRETS['file']}@game.example"
    tune = {
        "kind": "grpo",
        "env": {"use": "careless.py:Game", "url": url},
        "rewards": {"judge": {"use": "careless.py:judge", "api_key": "${env:JUDGE}"}},
        "train": {"max_steps": 2, "batch_size": 2, "num_generations": 2, "max_completion_length": 3, "save_steps": 1},
    }
    stages = {"tune": tune, "ship": {"kind": "export", "verify": "off"}, "tell": {"kind": "careless.py:Notify"}}
    arguments = ["run", write_job(tmp_path, tiny_llama, stages), f"stages.tell.token={SECRETS['override']}"]
    with Command(tmp_path, *arguments, "--out", "run", JUDGE=SECRETS["environment"]) as command:
        command.finish(1)

    seen = [json.loads(line) for line in (tmp_path / "seen.jsonl").read_text().splitlines()]
    away_from_the_driver = {(who, secret) for who, secret, process in seen if process != command.process.pid}
    assert away_from_the_driver == {
        ("reward", SECRETS["environment"]),
        ("environment", url),
        ("stage", SECRETS["override"]),
    }
    assert "the server refused <secret>" in command.err
    assert "reward connects with <JUDGE>" in (tmp_path / "run/run.log").read_text()
    files = [file for file in (tmp_path / "run").rglob("*") if file.is_file()]
    assert {"README.md", "report.html", "origin.json", "job.yaml"} <= {file.name for file in files}
    assert [file for file in files if b"fr0m-the" in file.read_bytes()] == []
    assert "fr0m-the" not in command.out + command.err

"""Two real workers over gloo, each with a part of a prompt's group."""

import sys

import pytest
import torch

from raytune_ft.core.files import read_rows
from tests.cluster import free_port
from tests.jobs import write_job
from tests.training.test_workers import folder_of, worker

PLUGINS = """
import json, pathlib
from raytune_ft import Turn

class Costly:
    '''Half of all answers are valid, and each of those costs more than an invalid one's usual score.'''
    def reset(self, task, seed):
        self.steps = 0
        return Turn([{"role": "user", "content": f"Go {seed % 7}"}])
    def step(self, answer):
        self.steps += 1
        valid = len(answer) % 2 == 0
        done = self.steps == 2
        prompt = [{"role": "user", "content": answer}]
        return Turn(prompt, reward=-100 * valid, valid=valid, done=done, score=len(answer) if done else None)

def place(completions, state):
    with open(pathlib.Path(__file__).with_name("seen.jsonl"), "a") as file:
        print(json.dumps({"size": len(completions), "states": len(set(map(str, state)))}), file=file)
    return list(range(len(completions)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_rewards_see_whole_groups_that_two_workers_share(tmp_path, tiny_llama):
    def job(name, rewards, batch_size, steps, **stage):
        (folder := tmp_path / name).mkdir()
        (folder / "mine.py").write_text(PLUGINS)
        train = {"max_steps": steps, "batch_size": batch_size, "num_generations": 2, "max_completion_length": 3}
        stage |= {"kind": "grpo", "env": "mine.py:Costly", "data": {"episodes": 4}, "train": train}
        return write_job(folder, tiny_llama, {"it": stage | {"rewards": rewards | {"place": "mine.py:place"}}})

    single = job(
        "single",
        {"progress": {"use": "env_return", "lookahead": 0}},
        batch_size=2,
        steps=12,
        may_be_constant=["progress"],
    )
    episodes = job("episodes", {"outcome": "episode_score"}, batch_size=6, steps=4, whole_episodes={"steps": 3})
    runs = [(file, "two", None) for file in (single, episodes)]
    torch.multiprocessing.spawn(worker, (free_port(), str(tmp_path), runs), nprocs=2)

    for file in (single, episodes):
        assert [call["size"] for call in read_rows(file.with_name("seen.jsonl"))] == [2] * 12
        assert {step["rewards/place/mean"] for step in read_rows(folder_of(file, "two").metrics)} == {0.5}
    assert max(call["states"] for call in read_rows(episodes.with_name("seen.jsonl"))) == 2
    groups = [
        {len(each["completion"]) % 2 == 0: each["rewards"]["progress"] for each in sample["answers"]}
        for sample in read_rows(folder_of(single, "two").samples)
    ]
    mixed = [group for group in groups if len(group) == 2]
    assert mixed and all(group == {True: -100, False: -101} for group in mixed)

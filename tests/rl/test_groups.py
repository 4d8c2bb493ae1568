"""Two real workers over gloo, each with a part of a prompt's group and of the held-out episodes."""

import sys
from pathlib import Path

import pytest
import torch

from raytune_ft.core.files import append_row, read_rows
from raytune_ft.rollouts.samplers import ModelSampler
from tests.cluster import free_port
from tests.jobs import logged, run_here, write_job
from tests.tools.helpers import agent_job, calling_model
from tests.training.test_workers import FSDP, folder_of, worker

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

class Uneven:
    '''The first three held-out worlds take 1, 4 and 7 answers, and every answer moves the score.'''
    def reset(self, task, seed):
        self.left = seed % 9 + 1
        return self.step("")
    def step(self, answer):
        self.left -= 1
        prompt = [{"role": "user", "content": f"{self.left} the fox {answer}"}]
        return Turn(prompt, reward=sum(answer.encode()), done=not self.left)

def place(completions, state):
    with open(pathlib.Path(__file__).with_name("seen.jsonl"), "a") as file:
        print(json.dumps({"size": len(completions), "states": len(set(map(str, state)))}), file=file)
    return list(range(len(completions)))
"""


pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


def counting_worker(rank, port, folder, runs):
    sample = ModelSampler.__call__

    def counted(sampler, waiting):
        if waiting[0].start:
            append_row(Path(folder) / f"sampled-{rank}.jsonl", {"seeds": [each.start["seed"] for each in waiting]})
        return sample(sampler, waiting)

    ModelSampler.__call__ = counted
    worker(rank, port, folder, runs)


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, tiny_llama):
    tmp_path = tmp_path_factory.mktemp("groups")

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
    episodes = job(
        "episodes",
        {"outcome": "episode_score"},
        batch_size=6,
        steps=4,
        whole_episodes={"steps": 3},
        eval={"env": "mine.py:Uneven", "episodes": 3, "max_answer_tokens": 3},
    )
    agent = agent_job(tmp_path, calling_model(tmp_path / "model"))
    runs = [*((file, "two", None) for file in (single, episodes, agent)), (agent, "sharded", None, FSDP)]
    torch.multiprocessing.spawn(counting_worker, (free_port(), str(tmp_path), runs), nprocs=2)
    return single, episodes, agent


def test_held_out_episodes_are_shared_turn_by_turn_and_score_as_on_one_worker(jobs, tmp_path):
    _, file, _ = jobs
    first, second = ([row["seeds"] for row in read_rows(file.parents[1] / f"sampled-{rank}.jsonl")] for rank in (0, 1))
    # The workers meet at every turn, so the longest episode keeps neither waiting for its end.
    assert first == [[1, 4], [4], [4], [4], [7], [7], [7]] * 2
    assert second == [[7, 7], [7], [7], [7], [7], [7], [7]] * 2
    (copy := tmp_path / "job.yaml").write_text(file.read_text())
    copy.with_name("mine.py").write_text(PLUGINS)
    alone = run_here(copy, "stages.it.train.max_steps=1")["it"]
    before = folder_of(file, "two").result()["driving_before"]
    assert before == alone.result()["driving_before"]
    assert len(set(before["tasks"]["default"]["scores"])) == 3


def test_rewards_see_whole_groups_that_two_workers_share(jobs):
    single, episodes, _ = jobs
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


def test_conversations_with_tools_are_those_of_one_worker_and_sharded_workers_keep_in_step(jobs, tmp_path):
    *_, file = jobs
    alone, two, sharded = run_here(file, out=tmp_path)["it"], folder_of(file, "two"), folder_of(file, "sharded", FSDP)
    for name in ("loss", "grad_norm", "reward", "tools/call_frequency"):
        assert logged(two, name) == pytest.approx(logged(alone, name), rel=1e-3, abs=1e-6)
    assert min(logged(sharded, "tools/turns")) > 1
    assert sharded.result()["before"] == two.result()["before"] == alone.result()["before"]

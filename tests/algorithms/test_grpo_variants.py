"""Each of the GRPO variants that docs/stages.md lists makes the same update on the fast path as in TRL itself."""

import re
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.algorithms.recipes import checked, prompts
from tests.jobs import logged, run_here, write_job, write_rows
from tests.tiny import save_tiny

PAGE = (Path(__file__).parents[2] / "docs/stages.md").read_text(encoding="utf-8")
VARIANTS = {name: yaml.safe_load(train) for name, train in re.findall(r"\| ([^|]+) \| `(\{.+?\})` \|", PAGE)}
# Two updates from each round of answers, so that the second is off-policy and the clipping acts. SGD without gradient
# clipping, since Adam and clipping would both hide a gradient of the wrong size.
TRAIN = {"max_steps": 2, "num_iterations": 2, "batch_size": 8, "num_generations": 4, "max_completion_length": 6}
TRAIN |= {
    "optim": "sgd",
    "max_grad_norm": 0,
    "learning_rate": 1.0,
    "lr_scheduler_type": "constant",
    "micro_tokens": 200,
}
REWARDS = """
def size(completions, **_):
    return [len(text) for text in completions]

def spaces(completions, **_):
    return [text.count(" ") for text in completions]
"""


@pytest.fixture(scope="module")
def brief_model(tmp_path_factory):
    """Its answers differ in length, which is what several variants are about."""
    return str(save_tiny(tmp_path_factory.mktemp("brief"), num_hidden_layers=1, eos_token_id=list(range(2, 448, 5))))


def test_the_manual_lists_every_loss_that_trl_has():
    import inspect

    from trl import GRPOTrainer

    source = inspect.getsource(GRPOTrainer._compute_loss)
    known = {
        name for test in re.findall(r"self\.loss_type (?:==|in) (.+):", source) for name in re.findall(r'"(\w+)"', test)
    }
    assert {train.get("loss_type", "dapo") for train in VARIANTS.values()} == known


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_makes_the_same_update_on_the_fast_path(tmp_path, brief_model, name):
    (tmp_path / "rewards.py").write_text(REWARDS)
    stage = {
        "kind": "grpo",
        "data": write_rows(tmp_path / "prompts.jsonl", prompts(2)),
        "train": TRAIN | VARIANTS[name],
    }
    stage["rewards"] = {"size": "rewards.py:size", "spaces": "rewards.py:spaces"}
    job = write_job(tmp_path, brief_model, {"it": stage})
    checked(job)  # no setting is idle
    fast, plain = run_here(job)["it"], run_here(job, "speed=off", out=tmp_path / "plain")["it"]
    assert (fast.result().fast_path, fast.result().fast_path_reason) == (True, None)
    assert logged(plain, "grad_norm")[0] > 0
    for metric in ("loss", "grad_norm"):
        assert logged(fast, metric) == pytest.approx(logged(plain, metric), rel=1e-3, abs=1e-6)
    ours, theirs = (load_file(run.model / "adapter_model.safetensors") for run in (fast, plain))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-3)

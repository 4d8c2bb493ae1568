import importlib
import math
import pkgutil
from dataclasses import replace

import pytest

import benchmarks
from benchmarks.comparison import MICRO, compare, differences
from benchmarks.meters import useful_flop
from benchmarks.report import ratio, speed_table
from benchmarks.trial import Trial
from benchmarks.workloads import DATA_FILES, WORKLOADS, load_rows
from tests.tiny import save_tiny, tiny_model


class InProcess:
    machine = {"cuda": False, "dtype": "float32", "native_bf16": False}  # noqa: RUF012

    def run(self, trial):
        return trial.run() | {"settings": trial.settings}


def test_the_sides_of_a_comparison_agree(tmp_path):
    rows = [{"prompt_ids": [5, 6, 7, n], "chosen_ids": [8, n, 2], "rejected_ids": [9, 2]} for n in range(10, 14)]
    settings = {MICRO: 2, "activation_checkpointing": False}
    workload = replace(WORKLOADS["orpo"], batch=2)
    trial = Trial(workload, str(save_tiny(tmp_path)), workload.lora, rows, "ours", settings, 2)
    result = compare(trial, InProcess())
    assert result["differences"] == []
    assert [each["settings"][MICRO] for each in result["tried"]] == [2, 1]
    assert [len(result[side]["seconds"]) for side in ("peer", "head", "ours", "portable")] == [2, 2, 2, 2]
    assert "agree" in speed_table({"orpo": result})


def test_useful_flop_count_shared_tokens_once_and_the_head_only_at_labels():
    rows = [
        {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, -100, 8]},
        {"input_ids": [5, 9, 4], "labels": [-100, 9, 4]},
    ]
    model = tiny_model(num_hidden_layers=1).requires_grad_(False)
    attention, mlp, head = 2 * 64 * 64 + 2 * 64 * 32, 3 * 64 * 128, 64 * 448
    # The tokens 5, 6, 7 and 9 are run, and see 1, 2, 3 and 2 keys. 5, 7 and 9 predict a label.
    assert useful_flop(model, rows) == 4 * (4 * attention + 3 * (mlp + head)) + 12 * 64 * 8


def test_every_benchmark_can_be_imported():
    modules = [importlib.import_module(each.name) for each in pkgutil.iter_modules(benchmarks.__path__, "benchmarks.")]
    assert benchmarks.run in modules


@pytest.mark.parametrize("name", ["drive", "grpo-rover"])
def test_the_rover_workloads_run(tiny_llama, name):
    settings = {"num_generations": 3, "max_completion_length": 2} if name == "grpo-rover" else {}
    workload = replace(WORKLOADS[name], batch=3, settings=settings)
    rows = load_rows(workload, tiny_llama, None, 1)
    [log] = Trial(workload, tiny_llama, workload.lora, rows, "ours", {MICRO: 3}, 1).run()["logs"]
    assert set(workload.compared) <= set(log)


def test_a_different_loss_or_answer_is_reported():
    ours = [{"loss": 1.0, "answers": ["a", "b"]}, {"loss": math.nan, "answers": ["a", "b"]}]
    theirs = [{"loss": 1.0005, "answers": ["a", "c"]}, {"loss": 1.0, "answers": ["a", "b"]}]
    assert differences(ours, theirs, ("loss", "answers"), 1e-3) == [
        "step 1: 1 of 2 answers differ",
        "step 2: loss is nan, and the peer's 1",
    ]


def test_steps_are_compared_one_by_one():
    assert ratio([8.0, 30.0, 10.0], [4.0, 10.0, 2.0]) == "3.00× (2.00–5.00)"


def test_the_default_data_is_shipped():
    assert all(file.exists() for file in DATA_FILES.values())

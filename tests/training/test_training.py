"""The loop that all training stages share, through its sft and grpo kinds."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from raytune_ft.core.errors import Interrupted, RunError
from raytune_ft.core.files import read_json, read_rows
from raytune_ft.stage.failures import explain
from tests.jobs import logged, run_here, sums, write_job, write_rows
from tests.tiny import save_tiny, tiny_tokenizer

REWARDS = """
def vowels(completions, **_):
    return [sum(map(text.count, "aeiou")) for text in completions]

async def near(completions, size, **_):
    return [-abs(len(text) - wanted) for text, wanted in zip(completions, size)]
"""


@pytest.fixture
def job(tmp_path, tiny_llama):
    def job(kind, model=tiny_llama, **stage):
        rows = write_rows(tmp_path / "rows.jsonl", [row | {"size": 9} for row in sums(5)])
        write_rows(tmp_path / "held.jsonl", [row | {"size": 9} for row in sums(5, 5)])
        train = {"max_steps": 6, "batch_size": 4, "learning_rate": 1e-2}
        if kind == "grpo":
            (tmp_path / "mine.py").write_text(REWARDS)
            stage["rewards"] = {"vowels": "mine.py:vowels", "near": {"use": "mine.py:near", "weight": 0.5}}
            train |= {"num_generations": 2, "max_completion_length": 6, "beta": 0.04}
        return write_job(tmp_path, model, {"s": {"kind": kind, "data": rows, "train": train, **stage}})

    return job


def stop_after(job_file, steps):
    return lambda: any(len(read_rows(log)) >= steps - 1 for log in job_file.parent.glob("run/stages/*/metrics.jsonl"))


def assert_same_training(one, other):
    for name in ("loss", "grad_norm"):
        assert logged(one, name) == pytest.approx(logged(other, name), rel=2e-3, abs=1e-5)
    assert min(logged(one, "grad_norm")) > 0


def test_sft_loss_is_the_mean_over_completion_tokens(job, tiny_llama):
    folder = run_here(job("sft", validation="held.jsonl", chat=False), "stages.s.train.batch_size=5")["s"]
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny_llama), tiny_tokenizer()

    def by_hand(rows):
        total = count = 0
        for row in rows:
            prompt = tokenizer(row["prompt"])["input_ids"]
            answer = [*tokenizer(row["completion"])["input_ids"], tokenizer.eos_token_id]
            logprobs = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            total, count = total - logprobs[range(len(answer)), answer].sum().item(), count + len(answer)
        return total / count

    result = folder.result()
    assert logged(folder, "loss")[0] == pytest.approx(by_hand(sums(5)), rel=1e-5)
    assert result["before"]["eval.loss"] == pytest.approx(by_hand(sums(5, 5)), rel=1e-5)
    assert result["metrics"]["eval.loss"] < result["before"]["eval.loss"]


@pytest.mark.parametrize("kind", ["sft", "grpo"])
def test_the_fast_path_trains_as_trl_does_however_it_checkpoints_slices_and_evaluates(job, tmp_path, kind):
    file, checkpointing = job(kind, validation="held.jsonl"), "stages.s.train.activation_checkpointing=true"
    sliced = ["stages.s.train.micro_tokens=1", "stages.s.train.eval_steps=1"]
    plain = run_here(file, "speed=off")["s"]
    assert plain.result().fast_path is False
    for number, overrides in enumerate([[], [checkpointing], [checkpointing, "speed=off"], sliced]):
        other = run_here(file, *overrides, out=tmp_path / str(number))["s"]
        assert other.result().fast_path is ("speed=off" not in overrides)
        assert_same_training(other, plain)


def test_a_recurrent_model_names_the_parts_of_the_fast_path(job, tmp_path):
    mamba = {
        "mamba_n_heads": 4,
        "mamba_d_head": 32,
        "mamba_d_state": 8,
        "mamba_chunk_size": 8,
        "attn_layer_indices": [1],
    }
    file = job("sft", model=str(save_tiny(tmp_path / "bamba", "bamba", **mamba)))
    result = run_here(file, "stages.s.train.max_steps=1")["s"].result()
    assert (result["fast_path"], result["fast_path_reason"]) == (True, None)
    assert result["fast_path_parts"] == ["prefix sharing", "loss head", "fused layers"]


@pytest.mark.parametrize(
    ("kind", "overrides", "stopped_at"),
    [("sft", ["lora.dropout=0.2"], 3), ("sft", ["lora=null"], 3), ("grpo", [], 3), ("grpo", ["lora=null"], 3),
     ("grpo", ["stages.s.train.num_iterations=2"], 4)],
)  # fmt: skip
def test_a_resumed_run_is_an_unbroken_one(job, tmp_path, kind, overrides, stopped_at):
    file = job(kind, validation="held.jsonl")
    with pytest.raises(Interrupted):
        run_here(file, *overrides, stop_requested=stop_after(file, 3))
    resumed = run_here(file, *overrides)["s"]
    unbroken = run_here(file, *overrides, out=tmp_path / "unbroken")["s"]
    assert resumed.progress()["resumed_from"] == stopped_at
    assert logged(resumed, "step") == [1, 2, 3, 4, 5, 6]
    assert logged(resumed, "tokens") == logged(unbroken, "tokens")
    assert logged(resumed, "loss") == pytest.approx(logged(unbroken, "loss"), abs=1e-6)
    assert resumed.result()["before"] == unbroken.result()["before"]


def test_a_stage_without_its_result_goes_on_from_its_newest_sound_checkpoint(job):
    file = job("sft")
    folder = run_here(file, "stages.s.train.save_steps=2")["s"]
    losses, weights = logged(folder, "loss"), load_file(folder.model / "adapter_model.safetensors")
    assert sorted(path.name for path in folder.checkpoints.glob("checkpoint-*")) == ["checkpoint-4", "checkpoint-6"]

    (folder.path / "result.json").unlink()  # killed after its last step, it trains no further
    assert run_here(file)["s"].result().steps == 6
    torch.testing.assert_close(load_file(folder.model / "adapter_model.safetensors"), weights, rtol=0, atol=0)

    (folder.path / "result.json").unlink()
    (folder.checkpoints / "checkpoint-6/optimizer.pt").write_bytes(b"cut short")
    (folder.checkpoints / "checkpoint-8").mkdir()  # never finished
    run_here(file)
    assert folder.progress().resumed_from == 4
    assert "step 6 is damaged (optimizer.pt has changed)" in folder.result().warnings[0]
    assert logged(folder, "loss") == losses


def test_divergence_fails_the_stage_with_advice(job, tmp_path):
    with pytest.raises(RunError, match=r"nan at step \d.*Lower train.learning_rate"):
        run_here(job("sft"), "stages.s.train.learning_rate=1e30")
    assert not list(tmp_path.glob("run/stages/*/result.json"))


def test_running_out_of_memory_gets_advice():
    with pytest.raises(RuntimeError) as on_cpu:
        torch.empty(1 << 60, dtype=torch.uint8)
    for error in (on_cpu.value, torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), MemoryError()):
        assert "ran out of memory. Lower train.micro_tokens" in explain(error)


def test_grpo_weighs_its_rewards_and_logs_each_raw(job):
    folder = run_here(job("grpo", validation="held.jsonl"), "stages.s.train.batch_size=2")["s"]
    for step, sample in zip(read_rows(folder.metrics), read_rows(folder.samples), strict=True):
        texts = [answer["completion"] for answer in sample["answers"]]
        raw = [{"vowels": sum(map(text.count, "aeiou")), "near": -abs(len(text) - 9)} for text in texts]
        assert [answer["rewards"] for answer in sample["answers"]] == raw
        assert step["reward"] == pytest.approx(sum(one["vowels"] + 0.5 * one["near"] for one in raw) / 2)
    assert set(folder.result()["before"]) == {"eval.rewards.vowels", "eval.rewards.near", "eval.cut_off_share"}


def test_grpo_raises_its_reward(job):
    longer = ["max_steps=14", "batch_size=16", "num_generations=16", "beta=0", "learning_rate=3e-2"]
    folder = run_here(
        job("grpo"), "lora=null", "stages.s.rewards.near.weight=0", *(f"stages.s.train.{one}" for one in longer)
    )["s"]
    rewards = logged(folder, "reward")
    assert sum(rewards[-5:]) > 1.3 * sum(rewards[:5])


def test_the_adapter_is_carried_on_and_each_model_is_evaluated_once(tmp_path, tiny_llama):
    driving = {"env": "rover", "episodes": 1, "max_answer_tokens": 2}
    stages = {
        "warmup": {"kind": "sft", "data": {"env": "rover", "episodes": 3}, "train": {"max_steps": 2}, "eval": driving},
        "drive": {
            "kind": "grpo",
            "env": "rover",
            "data": {"episodes": 3},
            "rewards": {"format": "action_format", "progress": "env_return"},
            "train": {"max_steps": 1, "max_completion_length": 2, "beta": 0.04, "learning_rate": 0},
            "eval": driving,
        },
    }
    warmup, drive = run_here(write_job(tmp_path, tiny_llama, stages)).values()
    adapters = [load_file(stage.model / "adapter_model.safetensors") for stage in (warmup, drive)]
    torch.testing.assert_close(*adapters, rtol=0, atol=0)
    assert any(weight.any() for name, weight in adapters[1].items() if "lora_B" in name)
    assert logged(drive, "kl") == [0]  # the reference is the warmed-up model, not the base
    assert drive.result()["driving_before"] == warmup.result()["driving"]
    assert sum("tasks" in read_json(file) for file in tmp_path.glob("run/scores/*")) == 3
    assert not (drive.model / "ref").exists()

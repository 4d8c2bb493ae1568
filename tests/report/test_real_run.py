"""What real stages leave for the page and for `play`."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
from typer.testing import CliRunner

from raytune_ft.cli.main import app
from raytune_ft.core.files import read_json
from raytune_ft.rollouts.samplers import ModelSampler
from raytune_ft.training import held_out, sample_answers
from tests.jobs import logged, run_here, sums, write_job, write_rows
from tests.report.runs import Page

ROVER = {"use": "rover", "tasks": ["hard"], "system_prompt": "", "user_prompt": "Go {distance:.0f} m"}


def answers_of(folder):
    return read_json(folder.path / "answers.json")


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("real")
    rows = {
        "cpt": [{"text": "The quick brown fox jumps over the lazy dog."}] * 2,
        "mcq": [{"question": f"Is it {n}?", "options": ["no", "yes"], "answer": "yes"} for n in range(2)],
        "orpo": [{"prompt": f"Say {n}", "chosen": "good", "rejected": "bad"} for n in range(2)],
    }
    train = {"max_steps": 1, "batch_size": 2}
    stages = {
        "drive": {
            "kind": "grpo",
            "env": ROVER,
            "data": {"episodes": 1},
            "rewards": {"format": {"use": "action_format"}},
            "train": train | {"num_generations": 2, "max_completion_length": 3},
            "eval": {"env": ROVER, "episodes": 1, "max_answer_tokens": 2},
        },
        **{
            kind: {"kind": kind, "data": write_rows(folder / f"{kind}.jsonl", rows[kind]), "train": train}
            for kind in rows
        },
    }
    return folder / "run", run_here(write_job(folder, tiny_llama, stages))


def test_every_kind_keeps_answers_beside_what_its_data_has(run):
    kept = {name: answers_of(folder) for name, folder in run[1].items()}
    assert all(len(one["before"]) == len(one["after"]) == len(one["prompts"]) > 0 for one in kept.values())
    assert kept["drive"]["expected"] == [None] * 3 and "Go " in kept["drive"]["prompts"][0]
    assert (kept["cpt"]["prompts"][0] + kept["cpt"]["expected"][0]["text"]).startswith("The quick brown fox jumps")
    assert kept["mcq"]["expected"][0]["text"] == "2" and kept["orpo"]["expected"][0]["text"].strip() == "good"


def test_the_page_shows_them_and_status_does_not(run):
    page = Page(run[0])
    assert "The run finished" in page["header"] and "hard, seed 1 base model" in page["paths"]
    assert page["answers"].count("prompts from its training data") == 4 and "Step 1" in page["answers"]
    status = CliRunner().invoke(app, ["status", str(run[0]), "--json"], catch_exceptions=False).output
    assert '"driving"' in status and "replays" not in status


def test_play_prompts_a_model_as_it_was_trained(run, tmp_path, monkeypatch):
    asked, answer = [], ModelSampler.__call__
    monkeypatch.setattr(
        ModelSampler,
        "__call__",
        lambda it, waiting: (
            asked.append(([each.prompt for each in waiting], it._options.max_new_tokens)) or answer(it, waiting)
        ),
    )
    arguments = ["rover", "play", str(run[0]), "--out", str(tmp_path / "a.svg")]
    monkeypatch.setattr("raytune_ft.cli.output.chatter_to", lambda log: nullcontext())
    assert "hard, seed 1: gave no valid action" in CliRunner().invoke(app, arguments, catch_exceptions=False).output
    [[message]], tokens = asked[0]
    assert (message["content"][:3], tokens) == ("Go ", 2)


def test_cartpole_gets_pictures_and_play_as_the_rover_does(tmp_path, tiny_llama, monkeypatch):
    pytest.importorskip("gymnasium")
    for name in ("cartpole.py", "cartpole.yaml"):
        shutil.copy(Path(__file__).parents[2] / "jobs" / name, tmp_path)
    brief = [f"stages.{name}.{key}=1" for name in ("warmup", "balance") for key in ("train.max_steps", "eval.episodes")]
    run_here(tmp_path / "cartpole.yaml", f"model={tiny_llama}", "stages.balance.train.batch_size=8", *brief)
    page = Page(tmp_path / "run")
    assert "seed 1 base model invalid actions after 3 steps" in page["paths"] and "after balance" in page["paths"]
    assert "scripted (adapter) ended after 40 steps 40.00" in page["paths"]
    assert "the pole has fallen" in page.file.read_text()

    monkeypatch.setattr("raytune_ft.cli.output.chatter_to", lambda log: nullcontext())
    arguments = ["play", str(tmp_path / "run"), "--env", "gymnasium"]
    assert "user: Do you push left or right?" in CliRunner().invoke(app, arguments, catch_exceptions=False).output
    CliRunner().invoke(app, [*arguments, "--out", str(tmp_path / "a.svg")], catch_exceptions=False)
    assert "the pole has fallen" in (tmp_path / "a.svg").read_text()

    adapter = tmp_path / "cartpole.py"
    adapter.write_text(adapter.read_text().replace('colours["red"]', 'colours["mauve"]'))
    assert "could not be drawn: Gymnasium's CartPole-v1 failed in draw: KeyError" in Page(tmp_path / "run")["paths"]
    adapter.unlink()
    assert "could not be drawn: no such file" in Page(tmp_path / "run")["paths"]


def test_answers_are_to_held_out_prompts_and_change_nothing_that_is_learned(tmp_path, tiny_llama, monkeypatch):
    stage = {
        "kind": "sft",
        "data": write_rows(tmp_path / "train.jsonl", sums(8)),
        "validation": write_rows(tmp_path / "held.jsonl", sums(1, start=30)),
        "train": {"max_steps": 3, "batch_size": 4, "learning_rate": 0.05},
    }
    job = write_job(tmp_path, tiny_llama, {"chat": stage}, lora={"r": 4, "dropout": 0.5})
    with_answers = run_here(job)["chat"]
    kept = answers_of(with_answers)
    assert kept["held_out"] and "30 and 30" in kept["prompts"][0] and kept["expected"][0]["text"].strip() == "60"
    assert kept["before"] != kept["after"]

    monkeypatch.setattr(sample_answers, "ModelSampler", lambda *_, **__: 1 / 0)
    failing = run_here(job, out=tmp_path / "failing")["chat"]
    assert "Sample answers are missing: ZeroDivisionError" in Page(tmp_path / "failing")["answers"]
    monkeypatch.setattr(held_out, "keep_sample_answers", lambda *_: None)
    without = run_here(job, out=tmp_path / "without")["chat"]
    assert logged(with_answers, "loss") == logged(failing, "loss") == logged(without, "loss")

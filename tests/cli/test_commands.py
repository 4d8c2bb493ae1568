import http.server
import json
import threading

import pytest
from typer.testing import CliRunner

from raytune_ft.cli.main import app
from raytune_ft.core.errors import InputError
from tests.command import Command
from tests.jobs import run_here, sums, write_job, write_rows


def here(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def imported(command):
    return {line.rpartition("|")[2].strip() for line in command.err.splitlines() if line.startswith("import time")}


def test_help_and_job_errors_import_nothing_heavy(tmp_path):
    kinds = "".join(f"  {kind}: {{kind: {kind}, dta: x}}\n" for kind in "cpt sft mcq grpo dpo orpo export".split())  # noqa: SIM905
    (tmp_path / "job.yaml").write_text(f"model: a/b\nstages:\n{kinds}")
    for arguments, code in [(["--help"], 0), (["run", "job.yaml"], 2), (["sweep", "job.yaml"], 2)]:
        command = Command(tmp_path, *arguments, PYTHONPROFILEIMPORTTIME="1").finish(code)
        assert "typer" in imported(command)
        assert not imported(command) & {"torch", "ray", "transformers", "datasets", "numpy"}
    assert "job.yaml, line 4: stages.sft.dta: unknown key 'dta'; did you mean 'data'?" in command.err


@pytest.mark.parametrize(
    ("status", "code", "cause"),
    [(404, "RepoNotFound", "neither a folder nor a model on the hub"), (401, "GatedRepo", "is gated")],
)
def test_a_model_that_the_hub_withholds_is_exit_2(tmp_path, status, code, cause):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    job = write_job(tmp_path, "owner/model", {"s": {"kind": "sft", "data": {"env": "rover"}}})
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        command = Command(tmp_path, "run", job, HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}").finish(2)
        hub.shutdown()
    assert cause in command.err
    assert not (tmp_path / "runs").exists()


def test_check_prints_json_alone_and_starts_no_ray(tmp_path, tiny_llama):
    rows = write_rows(tmp_path / "rows.jsonl", [*sums(11), {"prompt": "long", "completion": "x y " * 99}])
    train = {"max_length": 64, "batch_size": 2, "num_train_epochs": 1}
    job = write_job(tmp_path, tiny_llama, {"s": {"kind": "sft", "data": rows, "train": train}})
    command = Command(tmp_path, "check", job, "--json", PYTHONPROFILEIMPORTTIME="1")
    report = command.json()["stages"]["s"]
    assert (report["rows"], sum(report["dropped"].values()), report["steps"]) == (11, 1, 6)
    assert all(sample["trained"].endswith("<|im_end|>") for sample in report["samples"])
    assert not (tmp_path / "runs").exists()


def test_check_shows_a_rows_text_as_text(tmp_path, tiny_llama, capfd):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "[bold]a[/red] \x1b[2J", "completion": "b"}])
    shown = here("check", write_job(tmp_path, tiny_llama, {"s": {"kind": "sft", "data": rows}}))
    assert "[bold]a[/red] \\x1b[2J" in shown
    assert "⟦b<|im_end|>⟧" in shown


def test_eval_and_generate_take_a_runs_folder(tmp_path, tiny_llama):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Question:", "completion": " the fox"}])
    train = {"max_steps": 30, "batch_size": 1, "learning_rate": 1e-2}
    held = write_rows(tmp_path / "held.jsonl", [{"prompt": "Answer:", "completion": " the dog"}])
    stage = {"kind": "sft", "data": rows, "validation": held, "chat": False, "train": train}
    result = run_here(write_job(tmp_path, tiny_llama, {"s": stage}, lora=None))["s"].result()
    assert here("generate", tmp_path / "run", "Question:") == " the fox\n"
    scored = json.loads(here("eval", tmp_path / "run", "--data", held, "--json"))
    assert (scored["loss"], scored["rows"]) == (pytest.approx(result["metrics"]["eval.loss"], rel=1e-4), 1)
    driven = json.loads(here("eval", tmp_path / "run", "--env", "rover", "--episodes", 1, "--json"))
    assert (driven["valid"], list(driven["tasks"]), driven["tasks"]["easy"]["episodes"]) == (
        0,
        ["easy", "medium", "hard"],
        1,
    )
    assert driven["scripted"]["tasks"]["easy"]["score"] > 0.9


def test_eval_gives_the_rover_prompt_that_the_model_knows(tmp_path, tiny_llama, monkeypatch):
    data = {"env": {"use": "rover", "user_prompt": "{motion}, {side}", "system_prompt": ""}, "episodes": 1}
    run_here(write_job(tmp_path, tiny_llama, {"s": {"kind": "sft", "data": data, "train": {"max_steps": 1}}}))
    asked = []

    def answer(_, waiting):
        asked.append(waiting[0].prompt[-1]["content"])
        return [""] * len(waiting)

    monkeypatch.setattr("raytune_ft.rollouts.samplers.ModelSampler.__call__", answer)
    command = ["eval", tmp_path / "run", "--env", "rover", "--episodes", "1", "--json"]
    for flags in ([], ["--as-trained"]):
        here(*command, *flags)
        assert asked[-1] == "stopped, right"
    here(*command, "--as-given")
    assert asked[-1].startswith("Task: easy")


def test_check_names_the_row_that_a_reward_could_not_score(tmp_path, tiny_llama):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "1+1?", "answer": "2"}, {"prompt": "2+2?"}])
    job = write_job(tmp_path, tiny_llama, {"s": {"kind": "grpo", "data": rows, "rewards": {"right": "exact_answer"}}})
    with pytest.raises(InputError, match=r"rows\.jsonl, line 2: reward 'right': rows need the column 'answer'"):
        here("check", job)

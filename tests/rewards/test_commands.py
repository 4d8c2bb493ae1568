import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from raytune_ft.cli.rewards import app
from raytune_ft.core.errors import InputError
from raytune_ft.recipes.rover.actions import Action, write_action
from tests.rewards.helpers import fenced

JOBS = Path(__file__).parents[2] / "jobs"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write(tmp_path):
    def to_file(name, *rows):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return name

    return to_file


@pytest.fixture
def job(write):
    return lambda **stage: write("job.yaml", {"model": "some/model", "stages": {"learn": {"kind": "grpo", **stage}}})


def run(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_score_prints_a_number_for_each_row(write):
    answer = fenced("import torch\nmodel = model.half()")
    completions = [answer, [{"role": "assistant", "content": answer}], "no"]
    file = write("rows.jsonl", *({"completion": each} for each in completions))
    assert run("score", "code_quality", file).stdout == "0.3\n0.3\n-1.0\n"
    assert json.loads(run("score", "code_quality", file, "no_code=-0.5", "--json").stdout) == [0.3, 0.3, -0.5]


def test_score_drives_the_rover_from_each_rows_state(write):
    state = {"task": "easy", "seed": 1, "answers": []}
    file = write("rows.jsonl", *({"completion": text, "state": state} for text in (write_action(Action()), "")))
    assert json.loads(run("score", "env_return", file, "--json").stdout) == pytest.approx([-1, -8])


def test_score_passes_columns_to_a_users_function_and_keeps_its_prints_apart(write, tmp_path):
    (tmp_path / "mine.py").write_text("def reward(completions, n, **_):\n    print('hello')\n    return n")
    file = write("rows.jsonl", {"completion": "a", "n": 2}, {"completion": "b", "n": None})
    assert run("score", "mine.py:reward", file).stdout == "2.0\nnull\n"


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("exact_answer", {"completion": "1"}, r"rows.jsonl, line 2: .*column 'answer'"),
        ("length", {"completions": "1"}, r"line 2: .*did you mean 'completions'"),
        ("length", {"completion": 1}, r"line 2: a completion should be text"),
        ("lenght", {}, "did you mean 'length'"),
        ("regex", {}, "pattern: is required"),
    ],
)
def test_score_names_what_is_wrong(write, name, row, message):
    with pytest.raises(InputError, match=message):
        run("score", name, write("rows.jsonl", {"completion": "1", "answer": 1}, row))


def test_audit_exits_1_where_a_cheat_ties(job):
    file = job(env="rover", data={"episodes": 3}, rewards={"format": "action_format", "progress": "env_return"})
    passed = run("audit", file)
    assert passed.exit_code == 0 and "standing still" in passed.stdout
    failed = run("audit", file, "stages.learn.rewards.progress.weight=0", "--json")
    assert failed.exit_code == 1 and json.loads(failed.stdout)["passed"] is False


def test_audit_reads_prompts_from_a_file_or_takes_good_answers(job, write):
    data = write("sums.jsonl", *({"question": f"{n} + 1?", "answer": f"#### {n + 1}"} for n in range(3)))
    assert run("audit", job(data=data, rewards={"right": "exact_answer"})).exit_code == 0
    good = write("good.jsonl", {"prompt": "1 + 1?", "completion": "2"})
    assert (
        run("audit", job(data=data, rewards={"digit": {"use": "regex", "pattern": "2"}}), "--good", good).exit_code == 0
    )


def test_score_takes_the_environments_settings(write):
    pytest.importorskip("gymnasium")
    state = {"task": "default", "seed": 0, "answers": []}
    file = write("rows.jsonl", *({"completion": text, "state": state} for text in ("1", "2")))
    assert run("score", "action_format", file, "--env", "gymnasium", "--set", "id=CartPole-v1").stdout == "1.0\n0.0\n"


@pytest.mark.parametrize("name", sorted(file.name for file in JOBS.glob("*.yaml") if "kind: grpo" in file.read_text()))
def test_every_shipped_job_passes_the_audit(name):
    if "use: gymnasium" in (JOBS / name).read_text():
        pytest.importorskip("gymnasium")
    result = run("audit", str(JOBS / name))
    assert result.exit_code == 0, result.stdout

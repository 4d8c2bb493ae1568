"""`predict` keeps every row, resumes, and replaces no file that isn't its own."""

import csv
import datetime
import json
from contextlib import nullcontext
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raytune_ft
from raytune_ft.core.errors import InputError, RunError
from raytune_ft.core.files import read_rows
from raytune_ft.pipeline import prediction, predictor
from raytune_ft.pipeline.executor import Watcher
from tests.cli.test_commands import here
from tests.cluster import Cluster
from tests.command import Command
from tests.jobs import run_here, write_job, write_rows

QUEUES = ("sand", "rover", "fox")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def stage(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("triage")
    rows = "".join(f"{n},the {QUEUES[n % 3]},{'the lazy dog ' * (n % 4)}{n},{QUEUES[n % 3]}\n" for n in range(45))
    (folder / "a.csv").write_text(f"id,subject,body,queue\n{rows}")
    data = {"path": "a.csv", "system": "Answer.", "prompt": "{subject}\n{body}", "columns": {"completion": "queue"}}
    evaluation = {"rewards": {"correct": "exact_answer"}, "max_answer_tokens": 5}
    train = {"max_steps": 25, "learning_rate": 0.02}
    settings = {"kind": "sft", "data": data, "validation": 0.3, "eval": evaluation, "train": train}
    return run_here(write_job(folder, tiny_llama, {"s": settings}))["s"]


class Echo(Watcher):
    """Stands in for the model, and answers with each prompt. It also keeps what the user is told."""

    def __init__(self):
        self.asked, self.told, self.on_batch = [], [], lambda: None

    def note(self, message):
        self.told.append(message)

    warn = note

    def answer(self, rows):
        self.on_batch()
        self.asked += [row.prompt.content for row in rows]
        return [{"text": row.prompt.content, "cut_off": False} for row in rows]


@pytest.fixture
def echo(monkeypatch, tiny_llama):
    model = Echo()
    monkeypatch.setattr(predictor.Predictor, "loaded", lambda _: nullcontext(model.answer))
    for module in (prediction, predictor):
        monkeypatch.setattr(module, "ROWS_AT_ONCE", 2)
    model.predict = lambda data, out, **more: raytune_ft.predict(tiny_llama, data, out=out, watcher=model, **more)
    return model


def table(file):
    with Path(file).open(newline="", encoding="utf-8") as opened:
        return list(csv.reader(opened))


def test_predictions_are_the_answers_of_run_and_eval(stage):
    run, expected = stage.path.parents[1], [row["answer"] for row in read_rows(stage.path / "answers-after.jsonl")]
    assert len(set(expected)) > 1
    rows = read_rows(stage.held_out_rows)
    Path("new.csv").write_text("Body;Subject\n" + "".join(f"{row['body']};{row['subject']}\n" for row in rows))
    said = json.loads(here("predict", run, "new.csv", "--out", "out.jsonl", "--top-k", 2, "--json"))
    assert (said["rows"], said["answered"], said["unanswered"]) == (len(rows), len(rows), {})
    found = read_rows(Path("out.jsonl"))
    raytune_ft.evaluate(run, data=stage.held_out_rows, out="eval.jsonl")
    assert [row["prediction"] for row in found] == expected == [row["answer"] for row in read_rows(Path("eval.jsonl"))]
    first, second = found[0]["prediction_top_k"]
    assert 1 > first["probability"] >= second["probability"] > 0


def test_every_row_and_column_is_kept_and_no_cell_is_a_formula(echo):
    Path("a.csv").write_text('Title\nid,text,=note\n007,=1+1,-5\n,,\n2,,@a\n3,"é\n""b""",\n\n4, +b,-2+3\n')
    found = echo.predict("a.csv", "out.csv")
    assert table("out.csv") == [
        ["id", "text", "'=note", "prediction"],
        ["007", "'=1+1", "-5", "'=1+1"],
        ["", "", "", ""],
        ["2", "", "'@a", ""],
        ["3", 'é\n"b"', "", 'é\n"b"'],
        ["4", "' +b", "'-2+3", "' +b"],
    ]
    assert (found.rows, found.answered, found.unanswered) == (5, 3, {"empty row": 1, "empty text": 1})
    assert "a.csv, line 5: empty text" in echo.told[-1]
    assert sorted(file.name for file in Path().iterdir()) == ["a.csv", "out.csv"]


def test_values_keep_their_types_where_the_format_has_them(echo):
    lines = ['{"prompt": "a", "n": 1.50, "any": 1}', '{"prompt": null}', '{"prompt": "\\ud83d", "any": {"b": [1]}}']
    Path("a.jsonl").write_text("\n".join(lines))
    echo.predict("a.jsonl", "out.jsonl")
    answers = ('"a"', "null", "null")
    expected = [f'{line[:-1]}, "prediction": {answer}}}' for line, answer in zip(lines, answers, strict=True)]
    assert Path("out.jsonl").read_text().splitlines() == expected
    echo.predict("a.jsonl", "out.parquet")
    found = pq.read_table("out.parquet").to_pydict()
    assert (found["n"], found["any"]) == ([1.5, None, None], ["1", None, '{"b": [1]}'])

    columns = {"text": ["a"], "small": pa.array([3.1], pa.float32()), "day": [datetime.date(2031, 5, 1)]}
    pq.write_table(given := pa.table(columns | {"nested": [{"a": 1, "b": None}]}), "b.parquet")
    echo.predict("b.parquet", "c.parquet")
    assert pq.read_table("c.parquet").equals(given.append_column("prediction", [["a"]]))


def test_it_resumes_only_with_the_same_input_and_settings(echo):
    def stop_after(count):
        echo.asked.clear()
        echo.on_batch = lambda: 1 / (len(echo.asked) < count)

    write_rows(Path("a.jsonl"), [{"prompt": letter} for letter in "abcdefg"])
    for settings in ({}, {"max_tokens": 3}):
        stop_after(4)
        with pytest.raises(ZeroDivisionError):
            echo.predict("a.jsonl", "out.csv", **settings)
        assert echo.asked == list("abcd")
    assert "An unfinished attempt had another model, input or settings" in echo.told[-2]
    assert not Path("out.csv").exists()
    for log in Path().glob(".out.csv.*"):
        log.write_bytes(log.read_bytes() + b'[{"text": "cut sh')

    stop_after(9)
    for _ in range(2):
        assert echo.predict("a.jsonl", "out.csv").rows == 7
    assert echo.asked == list("efg")
    assert table("out.csv")[1:] == [[letter, letter] for letter in "abcdefg"]
    write_rows(Path("a.jsonl"), [{"prompt": "z"}])
    echo.predict("a.jsonl", "out.csv")
    assert table("out.csv")[1:] == [["z", "z"]]


def test_another_model_is_noticed(echo, stage):
    write_rows(Path("a.jsonl"), [{"prompt": "a"}])
    echo.predict("a.jsonl", "out.csv")
    raytune_ft.predict(stage.model, "a.jsonl", out="out.csv", watcher=echo)
    assert echo.asked == ["a", "a"]


def test_an_input_that_changes_meanwhile_gives_no_output(echo):
    write_rows(Path("a.jsonl"), [{"prompt": "a"}])
    echo.on_batch = lambda: write_rows(Path("a.jsonl"), [{"prompt": "b"}])
    with pytest.raises(RunError, match="changed while it was being answered"):
        echo.predict("a.jsonl", "out.csv")
    assert [file.name for file in Path().iterdir()] == ["a.jsonl"]


@pytest.mark.parametrize(
    ("data", "out", "message"),
    [
        ("in/a.csv", "in/a.csv", "which is being read"),
        ("in/a.csv", "link.csv", "which is being read"),
        ("in", "in/out.csv", "would be read as input"),
        ("in/a.csv", "mine.csv", "is there already"),
        ("in/a.csv", "edited.csv", "has been changed since"),
        ("in/a.csv", "out.xlsx", "should end in .csv, .tsv, .jsonl or .parquet"),
        ("in/a.csv", "no/out.csv", "there is no folder"),
        ("edited.csv", "out.csv", "has a column 'prediction' already"),
        ("mine.csv", "out.csv", "no row to answer; .*line 2: expected a prompt"),
        ("broken.jsonl", "out.csv", "line 2: not valid JSON"),
    ],
)
def test_bad_input_is_refused_before_any_answer_and_nothing_is_lost(echo, data, out, message):
    Path("in").mkdir()
    Path("in/a.csv").write_text("text\na\n")
    Path("link.csv").hardlink_to("in/a.csv")
    Path("mine.csv").write_text("x,y\n1,2\n")
    Path("broken.jsonl").write_text('{"text": "a"}\n{')
    echo.predict("in/a.csv", "edited.csv")
    Path("edited.csv").write_text("text,prediction\na,mended\n")
    before = {file: file.read_bytes() for file in Path().rglob("*.*")}
    with pytest.raises(InputError, match=message):
        echo.predict(data, out)
    assert ({file: file.read_bytes() for file in Path().rglob("*.*")}, echo.asked) == (before, ["a"])


@pytest.mark.cluster
def test_workers_on_other_nodes_give_the_same_file(stage, tmp_path):
    Path("a.csv").write_text("subject,body\n" + "".join(f"the {QUEUES[n % 3]},{n}\n" for n in range(1100)))
    raytune_ft.predict(stage.model, "a.csv", out="here.csv")
    with Cluster(workers=[1, 1]) as cluster:
        arguments = "predict", stage.model, "a.csv", "--out", "there.csv", "--workers", 2
        command = Command(tmp_path, *arguments, **cluster.driver_env).finish()
    assert "Predicting on 2 worker(s) with 1 CPU core(s) each" in command.err
    assert table("there.csv") == table("here.csv")

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pyarrow.parquet
import pytest

from raytune_ft.config.job import load_job
from raytune_ft.data.prompt_rows import prompt_rows
from raytune_ft.rewards.service import as_text
from tests.rewards.helpers import scores

DATA = Path(__file__).parents[1] / "data"


def read(file):
    if file.suffix == ".parquet":
        return pyarrow.parquet.read_table(file).to_pylist()
    return [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]


def everything_in(folder):
    files = [*folder.rglob("*.jsonl"), *folder.rglob("*.parquet")]
    return {file.relative_to(folder): read(file) for file in files}


def test_the_files_are_what_the_generators_write(tmp_path):
    subprocess.run([sys.executable, "-B", DATA / "generate", tmp_path], check=True)
    written = everything_in(tmp_path)
    assert len(written) == 21 and written == {name: read(DATA / name) for name in written}


@pytest.mark.parametrize("recipe", ["swarm", "tactics", "knowledge", "orpo"])
def test_no_question_is_in_two_files(recipe):
    def asked(row):
        if "options" in row:
            return [row["question"], sorted(row["options"])]
        return row["messages"][:-1] if "messages" in row else row.get("prompt") or row["text"]

    questions = [json.dumps(asked(row)) for rows in everything_in(DATA / recipe).values() for row in rows]
    assert len(set(questions)) == len(questions)


def test_the_swarms_reward_agrees_with_its_preferences():
    for row in read(DATA / "swarm/pairs.jsonl"):
        chosen, rejected = scores("code_quality", [as_text(row["chosen"]), as_text(row["rejected"])])
        assert chosen > max(rejected, 0.4)


def test_the_triage_job_is_tested_on_other_tickets_than_it_trains_on():
    [source] = load_job(DATA.parent / "jobs/triage.yaml").stages["triage"].data
    trained, tested = (
        list(prompt_rows([source.model_copy(update={"path": str(DATA / "triage" / name)})]))
        for name in ("tickets.csv", "test.csv")
    )
    assert len({row.values["body"] for row in trained + tested}) == 240 + 80
    assert set(Counter(row.reference for row in tested).values()) == {16}

import json
import shutil

import psutil
import pytest
import typer
from typer.testing import CliRunner

from raytune_ft.cli import models
from raytune_ft.cli.export import export
from raytune_ft.core.errors import InputError
from tests.llama_cpp import needs_llama_cpp, save_family
from tests.tiny import save_tiny

app = typer.Typer()
app.command()(export)
app.command("eval")(models.evaluate)
app.command()(models.generate)

ROWS = {
    "sft": [{"prompt": "the quick", "completion": "brown 你好 fox"}, {"prompt": "Task", "completion": "drive"}],
    "mcq": [{"question": f"what is {n}?", "options": ["fox", "dog", "sand"], "answer": 1 + n % 3} for n in range(6)],
    "pairs": [{"prompt": "the quick", "chosen": "fox", "rejected": "dog"}],
}


def run(*arguments):
    return CliRunner().invoke(app, [str(each) for each in arguments], catch_exceptions=False).stdout


def rows_file(folder, kind):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS[kind]))
    return folder / "rows.jsonl"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    model, data = save_family(folder / "model", "llama3"), rows_file(folder, "sft")
    return json.loads(run("export", model, "--out", folder / "out", "--gguf", "f16", "--data", data, "--json"))


def test_export_verifies_on_the_given_rows(exported):
    assert exported["metrics"]["prompts"] == 2 and exported["metrics"]["merged_kl"] < 1e-3
    assert exported["verified"] == bool(shutil.which("llama-server"))


def test_export_never_writes_over_a_folder_in_use(exported, tmp_path):
    (tmp_path / "thesis.txt").write_text("years of work")
    with pytest.raises(InputError, match="is in use"):
        run("export", exported["model"], "--out", tmp_path)
    with pytest.raises(InputError, match=r"gguf.*q8_0"):
        run("export", exported["model"], "--gguf", "q9")


def test_public_without_push_is_refused(exported, tmp_path):
    with pytest.raises(InputError, match="--public is for --push"):
        run("export", exported["model"], "--out", tmp_path / "out", "--public")
    assert not (tmp_path / "out").exists()


@needs_llama_cpp
def test_a_gguf_file_answers_like_its_model_and_leaves_no_server(exported):
    asked = ["the quick brown fox", "--system", "Be brief.", "--max-tokens", 12]
    answers = [run("generate", exported[kind], *asked).replace("\ufffd", "") for kind in ("gguf", "model")]
    assert answers[0] == answers[1] and len(answers[0]) > 5
    assert not [child for child in psutil.Process().children() if "llama" in child.name()]


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["sft", "mcq"])
def test_a_gguf_file_scores_like_its_model(exported, tmp_path, kind):
    data = rows_file(tmp_path, kind)
    served, loaded = (json.loads(run("eval", exported[file], "--data", data, "--json")) for file in ("gguf", "model"))
    assert served["loss"] == pytest.approx(loaded["loss"], abs=0.005)
    assert (served["accuracy"], served["rows"]) == (loaded["accuracy"], len(ROWS[kind]))


@needs_llama_cpp
def test_what_a_gguf_file_cannot_be_scored_on_is_refused(exported, tmp_path):
    alone = shutil.copy(exported["gguf"], tmp_path)
    with pytest.raises(InputError, match="holds preference rows"):
        run("eval", alone, "--data", rows_file(tmp_path, "pairs"))
    with pytest.raises(InputError, match="--tokenizer"):
        run("eval", alone, "--data", rows_file(tmp_path, "sft"))
    with pytest.raises(InputError, match="is not that of"):
        run("eval", alone, "--data", rows_file(tmp_path, "sft"), "--tokenizer", save_tiny(tmp_path / "other"))


def test_a_file_that_is_not_gguf_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="can't be read"):
        run("generate", tmp_path / "model.gguf", "hello")
    (tmp_path / "model.gguf").write_text("version https://git-lfs")
    with pytest.raises(InputError, match="is not a GGUF file"):
        run("generate", tmp_path / "model.gguf", "hello")

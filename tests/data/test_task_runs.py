"""A run keeps its table's `system` and `prompt`, for other files, for text and for the next job."""

import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from raytune_ft.config.job import load_job
from raytune_ft.core.errors import InputError
from raytune_ft.core.files import read_json
from raytune_ft.data.prompt_rows import prompt_rows
from raytune_ft.evaluation.prompting import Prompting
from raytune_ft.export.gguf.server import serve
from raytune_ft.pipeline.inference import source_as_trained
from raytune_ft.pipeline.store import RunStore
from tests.jobs import run_here, write_job
from tests.llama_cpp import needs_llama_cpp
from tests.tiny import CHATML, save_tiny

ASKED = "<|im_start|>system\nName the queue.<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("task")
    (folder / "a.csv").write_text("id,subject,body,queue\n1,Hi,Late,shipping\n2,Ho,Dear,billing\n")
    data = {"path": "a.csv", "system": "Name the queue.", "prompt": '{{"{subject}\n{body}"}}'}
    stage = {"kind": "sft", "data": data | {"columns": {"completion": "queue"}}, "train": {"max_steps": 1}}
    return run_here(write_job(folder, {"path": tiny_llama, "dtype": "float32"}, {"s": stage}))["s"].model


@pytest.mark.parametrize("text", ["a\nb", '{"a\nb', '{"a\nb"}'])
def test_a_text_gets_the_templates_own_words_once(model, text):
    tokenizer = AutoTokenizer.from_pretrained(model)
    prompting, messages = Prompting.of(model, tokenizer), [{"role": "user", "content": text}]
    expected = ASKED.format('{"a\nb"}')
    assert {tokenizer.decode(prompting.prompt_ids(tokenizer, asked)) for asked in (text, messages)} == {expected}
    prompting.ship(tokenizer)
    assert tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True) == expected


@pytest.mark.parametrize(
    ("name", "content", "prompt"),
    [
        ("b.tsv", "BODY\tSubject\nb\ta\n", '{"a\nb"}'),
        ("b.jsonl", [{"subject": "a", "body": "b", "queue": "x"}], '{"a\nb"}'),
        ("b.txt", "a b\n", '{"a b"}'),
        ("b.jsonl", [{"prompt": "finished"}], "finished"),
    ],
)
def test_other_files_are_read_as_the_table_was(model, write, name, content, prompt):
    [row] = prompt_rows([source_as_trained(model, write(name, content), None, print)])
    asked = row.prompt.content
    assert (asked if isinstance(asked, str) else asked[-1]["content"]) == prompt


def test_a_file_that_lacks_a_column_is_told_which(model, write):
    for content in ("subject,queue\na,b\n", "id,remark\na,b\n"):
        with pytest.raises(InputError, match=r"`prompt:` names \{(body|subject)\}, which is no column"):
            list(prompt_rows([source_as_trained(model, write("b.csv", content), None, print)]))


def test_a_jobs_model_may_be_a_run(model, tmp_path):
    run = Path(shutil.copytree(model.parents[2], tmp_path / "runs/test"))
    file = write_job(tmp_path, "runs/test", {"ship": {"kind": "export"}})
    job = load_job(file)
    assert (job.model.folder, job.model.dtype) == (run / model.relative_to(model.parents[2]), "float32")
    assert load_job(file, ["model.dtype=auto"]).model.dtype == "auto"
    with pytest.raises(InputError, match=r"line 2: the job would be run in .*which its `model` names"):
        RunStore.for_job(job, run)
    (job.model.folder.parent / "result.json").unlink()
    with pytest.raises(InputError, match=r"line 2: model: no training stage of .* is done yet"):
        load_job(file)


@needs_llama_cpp
@pytest.mark.parametrize(("template", "prompt"), [(CHATML, "{body}\nQueue?"), (None, "Ticket: {body}")])
def test_an_export_puts_a_text_into_the_template(tmp_path, template, prompt):
    (tmp_path / "a.csv").write_text("body,label\nthe fox,sand\n")
    stages = {
        "s": {"kind": "sft", "data": {"path": "a.csv", "prompt": prompt}, "train": {"max_steps": 1}},
        "ship": {"kind": "export", "gguf": "f16", "verify_prompts": 1},
    }
    folders = run_here(write_job(tmp_path, str(save_tiny(tmp_path / "base", chat_template=template)), stages))
    [trained] = read_json(folders["s"].model / "prompts.json")["prompts"]
    result = folders["ship"].result()
    with serve(Path(result["gguf"]), context=256, threads=1) as server:
        asked = server.render([{"role": "user", "content": "the fox"}])
        assert server.tokenize(asked, as_prompt=True) == trained["ids"]
    assert prompt.replace("{body}", "") in Path(result["modelfile"]).read_text()


def test_a_validation_file_is_asked_as_the_data_is(write, tmp_path):
    task = {"system": "Sort.", "prompt": "Ticket: {text}", "columns": {"completion": "queue"}}
    file = write("a.csv", "text,queue\na,b\n")
    validation = [file, {"path": file, "system": None}, {"path": file, "columns": {"prompt": "text"}}]
    stages = {"s": {"kind": "sft", "data": {"path": file} | task, "validation": validation}}
    job = load_job(write_job(tmp_path, "a/b", stages))
    assert [source.model_dump(include=set(task)) for source in job.stages["s"].validation] == [
        task,
        task | {"system": None},
        task | {"prompt": None, "columns": {"prompt": "text"}},
    ]
    assert load_job(write("again.yaml", job.to_yaml())).to_yaml() == job.to_yaml()

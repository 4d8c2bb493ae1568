import pytest
import torch
import yaml

from raytune_ft.core.errors import InputError
from raytune_ft.models.devices import Device
from raytune_ft.models.loading import load_model
from raytune_ft.models.tokenizers import load_tokenizer
from raytune_ft.pipeline.benchmarks import run_benchmarks
from raytune_ft.pipeline.inference import find_pinned
from tests.jobs import run_here, sums, write_job, write_rows
from tests.serving.helpers import printed

pytest.importorskip("lm_eval")
ROWS = [{"question": "the quick brown", "answer": "fox"}, {"question": "jumps over the lazy", "answer": "dog"}]


def task_file(folder, **changes):
    task = {
        "task": "animals",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": write_rows(folder / "animals.jsonl", ROWS)},
            "cache_dir": str(folder),
        },
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "{{question}}",
        "doc_to_target": " {{answer}}",
        "metric_list": [{"metric": "perplexity", "aggregation": "mean", "higher_is_better": True}],
    }
    (folder / "animals.yaml").write_text(yaml.safe_dump(task | changes))
    return str(folder / "animals.yaml")


def mean_log_likelihood(model):
    spec = find_pinned(model, False)
    loaded, tokenizer, total = load_model(spec, Device("cpu")), load_tokenizer(spec), 0.0
    for row in ROWS:
        ids = torch.tensor([tokenizer.encode(f"{row['question']} {row['answer']}")])
        labels, given = ids.clone(), len(tokenizer.encode(row["question"]))
        labels[0, :given] = -100
        total -= loaded(ids, labels=labels).loss.item() * (ids.shape[1] - given)
    return total / len(ROWS)


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    monkeypatch.setattr("socket.getaddrinfo", lambda host, *_, **__: pytest.fail(f"{host} was looked up"))
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # it takes seconds to list packages


def test_the_harness_scores_a_runs_adapter(tmp_path, tiny_llama, capfd):
    rows = write_rows(tmp_path / "rows.jsonl", sums(4))
    stage = {"kind": "sft", "data": rows, "train": {"max_steps": 2, "learning_rate": 0.1}}
    run_here(write_job(tmp_path, tiny_llama, {"tune": stage}))
    run = str(tmp_path / "run")
    found = run_benchmarks(run, [task_file(tmp_path)])["benchmarks"]["animals"]
    assert (found["rows"], found["shots"]) == (2, 0) and found["perplexity_stderr"] > 0
    assert found["perplexity"] == pytest.approx(mean_log_likelihood(run), abs=1e-4)
    assert found["perplexity"] != pytest.approx(mean_log_likelihood(tiny_llama), abs=1e-2)

    generating = {"output_type": "generate_until", "metric_list": [{"metric": "exact_match"}]}
    file = task_file(tmp_path, **generating, generation_kwargs={"until": ["\n"], "max_gen_toks": 2})
    found = printed(capfd, "eval", run, "--benchmark", file, "--limit", 1, "--shots", 1, "--chat-template")[0]
    assert found.splitlines()[-1].split() == ["animals", "exact_match", "0.0000", "-", "1", "1"]


@pytest.mark.parametrize(
    ("changes", "message"), [({"unsafe_code": True}, "outside any sandbox"), ({"test_split": "no"}, "can't be loaded")]
)
def test_a_task_that_cannot_be_run_is_refused(tmp_path, tiny_llama, changes, message):
    with pytest.raises(InputError, match=message):
        run_benchmarks(tiny_llama, [task_file(tmp_path, **changes)])

"""What `status`, `eval`, `compare` and `generate --top-k` print, and models that are reached otherwise."""

import json
from contextlib import nullcontext

import pytest

import raytune_ft
from raytune_ft.evaluation.answers import read_answers
from tests.cli.test_commands import here
from tests.evaluation.tickets import SUBJECTS
from tests.jobs import run_here
from tests.report.runs import Page
from tests.rollouts.api import completion, scripted_api
from tests.tools.helpers import agent_job, calling_model


@pytest.fixture(autouse=True)
def output_is_left_to_pytest(monkeypatch):
    monkeypatch.setattr("raytune_ft.cli.output.chatter_to", lambda log: nullcontext())


def said(*arguments):
    return " ".join(here(*arguments).split())


def test_the_closing_table_and_the_page_say_it_as_a_user_would(triage):
    after = f"{triage.stages['triage'].task_scores['correct'].b:.0%}"
    shown = said("status", triage.path)
    assert f"triage correct: 0% before, {after} after. Better: +" in shown and f"ship correct: {after} trained" in shown
    page = Page(triage.path)
    assert f"Held-out score “correct”: 0% before, {after} after, " in page["header"]
    assert "Confusion matrix" in page["task"] and "Broken: none" in page["task"]
    assert "Task score: correct" in page["curves"] and "prompts from its validation rows" in page["answers"]


def test_eval_and_compare_print_scores_and_gaps(triage, tiny_llama):
    rows = ("--data", triage.folder.held_out_rows)
    shown = said("eval", triage.path, *rows, "--max-tokens", 1, "--pass-at", 2)
    assert "pass@2" in shown and "answers at 1 tokens (--max-tokens)" in shown and "by even, left out" in shown
    shown = said("compare", tiny_llama, triage.path, *rows, "--reward", "exact_answer", "--set", "limit=3")
    assert "B against A on exact_answer: The rows are too few to tell" in shown
    found = json.loads(
        here(
            "eval", tiny_llama, *rows, "--reward", "length", "--set", "prompt='{subject}'", "--json", "--set", "limit=1"
        )
    )
    assert found["rewards"].keys() == {"length"} and found["max_tokens"] == 256 and found["loss"] is None


def test_generate_gives_the_top_answers(triage):
    asked = (triage.path, "1 terrain", "--max-tokens", 10)
    chances, texts = zip(
        *(line.split("\t") for line in here("generate", *asked, "--top-k", 3).splitlines()), strict=True
    )
    assert json.loads(texts[0]) == here("generate", *asked).strip() and len(set(texts)) == 3
    assert sorted(map(float, chances), reverse=True) == list(map(float, chances))


def test_a_server_is_asked_as_the_run_was_trained(triage):
    queues = {subject: queue for queue, subject in SUBJECTS.items()}
    with scripted_api(lambda messages: queues[messages[-1]["content"].split()[1]]) as api:
        api.script.append((200, completion("I would", finish_reason="length")))
        found = raytune_ft.compare("big", triage.path, data=triage.folder.held_out_rows, endpoints=(api.url, None))
    assert found.rewards["correct"].a == pytest.approx(1 - 1 / found.rows) and found.cut_off == (1, 0)
    body = api.requests[0][2]
    assert body["max_tokens"] == 10 and body["messages"][0] == {"role": "system", "content": "Name it."}


def test_a_model_with_tools_is_evaluated_with_them(tmp_path):
    job = agent_job(tmp_path, calling_model(tmp_path / "model"))
    folder = run_here(job, "stages.it.train.max_steps=1")["it"]
    found = raytune_ft.evaluate(tmp_path / "run", data=tmp_path / "held.jsonl", out=tmp_path / "answers.jsonl")
    talks = [each.messages for each in read_answers(tmp_path / "answers.jsonl")]
    assert talks == [each.messages for each in read_answers(folder.answers("after"))]
    for name in ("rewards.brief", "tools/call_frequency", "tools/turns"):
        assert found[name] == folder.result().metrics[f"eval.{name}"]
    assert "Tool calls" in Page(tmp_path / "run")["curves"]

from collections import Counter

import pytest
from typer.testing import CliRunner

from raytune_ft.cli.main import app
from raytune_ft.config.job import load_job
from raytune_ft.core.errors import InputError, Interrupted
from raytune_ft.core.files import read_rows
from raytune_ft.data.shapes import Prompt
from raytune_ft.generation import answerers
from raytune_ft.generation.answer_log import Answer
from raytune_ft.generation.selection import Selection
from raytune_ft.stage.references import rows_file
from tests.algorithms.recipes import checked, prompts
from tests.jobs import run_here, write_job, write_rows
from tests.rollouts.api import completion, scripted_api
from tests.tiny import save_tiny
from tests.tools.helpers import DESK

SUMS = [{"prompt": f"{n} and {n}?", "answer": str(2 * n)} for n in (1, 2, 3)]


def drafts(folder, **settings):
    """For a tiny model, which seldom ends an answer of its own accord."""
    (folder / "rewards.py").write_text("def size(completions, **_):\n    return [len(c) for c in completions]")
    data = write_rows(folder / "prompts.jsonl", prompts(5))
    stage = {"kind": "generate", "data": data, "answers": 6, "max_completion_length": 12}
    model = save_tiny(folder / "brief", eos_token_id=list(range(2, 448, 4)))
    return stage | {"model": str(model), "rewards": {"size": "rewards.py:size"}} | settings


def samples(folder):
    return {row["id"]: row["ids"] for file in folder.path.glob("sampled-*.jsonl") for row in read_rows(file)}


def asking(folder, api, **settings):
    stage = {"kind": "generate", "data": write_rows(folder / "sums.jsonl", SUMS), "url": api.url, "model": "big:1b"}
    return stage | {"answers": 2, "concurrency": 1, "rewards": {"correct": "exact_answer"}} | settings


def learner(kind):
    return {"kind": kind, "data": {"stage": "drafts"}, "train": {"max_steps": 1, "batch_size": 2}}


def made(folder, kind):
    return read_rows(rows_file(folder, kind))


def test_every_answer_is_kept_or_counted():
    selection = Selection({"a": 1, "b": 2, "idle": 1}, lambda total: total > 0, only_best=True)
    texts = ["good", "best", "wrong", "good", "long", " ", "unjudged"]
    answers = [Answer(text, cut_off=text == "long") for text in texts]
    scores = {"a": [1, 0, 0, 1, 9, 9, 9], "b": [0, 1, 0, 0, 9, 9, None], "idle": [None] * 7}
    selection.add(Prompt("q"), answers, scores)
    assert selection.rows["sft"] == [{"prompt": "q", "completion": "best"}]
    assert selection.rows["preference"] == [{"prompt": "q", "chosen": "best", "rejected": "wrong"}]
    assert {row["completion"]: row["label"] for row in selection.rows["feedback"]} == {"best": 1, "good": 1, "wrong": 0}
    assert selection.dropped == Counter(
        ["not the best", "reward too low", "a repeat", "cut off", "empty", "not scored"]
    )


def test_a_servers_right_answers_train_later_stages_and_none_is_paid_for_twice(tmp_path, tiny_llama, monkeypatch):
    monkeypatch.setenv("MY_KEY", "made-up-key")
    with scripted_api() as api:
        stages = {"drafts": asking(tmp_path, api, api_key="${env:MY_KEY}")}
        job = write_job(tmp_path, tiny_llama, stages | {kind: learner(kind) for kind in ("sft", "dpo", "kto")})
        assert "made by stage drafts" in checked(job)["dpo"]["data"]
        api.script += [*((200, completion(text)) for text in ("2", "7", "5")), (402, "out of credit")]
        with pytest.raises(InputError, match=r"sums.jsonl, line 2: .*out of credit"):
            run_here(job)
        api.script += [(200, completion(text)) for text in ("9", "It is 6", "6")]
        run = run_here(job)
        assert len(api.requests) == 3 * 2 + 1
        CliRunner().invoke(app, ["report", str(tmp_path / "run")], catch_exceptions=False)
        page = (tmp_path / "run/report.html").read_text()
        shown = CliRunner().invoke(app, ["status", str(tmp_path / "run")]).stdout
        assert "6 answers to 3 prompts made 2 SFT row(s) and 1 pair(s)" in shown
        every = run_here(write_job(tmp_path, tiny_llama, stages), "stages.drafts.keep=all")["drafts"]
        assert len(api.requests) == 3 * 2 + 1
    assert {(key, body["model"]) for _, key, body in api.requests} == {("Bearer made-up-key", "big:1b")}
    assert [(row["prompt"], row["completion"]) for row in made(run["drafts"], "sft")] == [
        ("1 and 1?", "2"),
        ("3 and 3?", "It is 6"),
    ]
    assert made(run["drafts"], "preference") == [{"prompt": "1 and 1?", "chosen": "2", "rejected": "7"}]
    assert [run[kind].result().data.rows for kind in ("sft", "dpo", "kto")] == [2, 1, 6]
    assert run["drafts"].result().data.dropped == {"reward too low": 3, "not the best": 1}
    assert (every.result().data.rows, every.result().metrics["reused"]) == (3, 6)
    assert "2 of its 6 answers became SFT rows, and it made 1 pair." in page
    files = (file for file in (tmp_path / "run").rglob("*") if file.is_file())
    assert not any(b"made-up-key" in file.read_bytes() for file in files)


def test_a_models_answers_are_the_same_after_a_resume_and_on_the_plain_path(tmp_path, tiny_llama, monkeypatch):
    job = write_job(tmp_path, tiny_llama, {"drafts": drafts(tmp_path)})
    unbroken, out = run_here(job)["drafts"], tmp_path / "broken"
    monkeypatch.setattr(answerers, "_ANSWERS_A_WORKER", 12)
    with pytest.raises(Interrupted):
        run_here(job, out=out, stop_requested=lambda: any(map(read_rows, out.glob("**/sampled-*.jsonl"))))
    [log] = out.glob("**/sampled-*.jsonl")
    log.write_text(log.read_text() + '{"id": "half of a l')
    resumed = run_here(job, "speed=off", out=out)["drafts"]
    assert resumed.result().metrics["reused"] == 12
    assert samples(resumed) == samples(unbroken)
    assert len({tuple(ids) for ids in samples(unbroken).values()}) > 25
    assert made(resumed, "preference") == made(unbroken, "preference")
    assert [len(row["chosen"]) > len(row["rejected"]) for row in made(unbroken, "preference")] == [True] * 5


def test_a_conversation_with_tools_becomes_an_sft_row(tmp_path, tiny_llama):
    (tmp_path / "desk.py").write_text(DESK)
    call = {"id": "c1", "type": "function", "function": {"name": "more", "arguments": '{"n": 2}'}}
    with scripted_api() as api:
        api.script.append((200, completion(None, "tool_calls", tool_calls=[call])))
        data = write_rows(tmp_path / "tally.jsonl", [{"prompt": "Add two.", "start": 5}])
        stage = asking(tmp_path, api, data=data, answers=1, tools=["desk.py:Tally"], rewards={"total": "tool_reward"})
        job = write_job(tmp_path, tiny_llama, {"drafts": stage, "sft": learner("sft")})
        run = run_here(job)
        again = run_here(write_job(tmp_path, tiny_llama, {"drafts": stage | {"min_reward": 7}}))["drafts"]
    [row] = made(run["drafts"], "sft")
    assert [(turn["role"], turn["content"]) for turn in row["completion"]] == [
        ("assistant", ""),
        ("tool", "7"),
        ("assistant", "7"),
    ]
    assert (row["prompt"][0]["content"], row["tools"][0]["function"]["name"]) == ("Add two. Start at 5.", "more")
    assert run["sft"].result().data.rows == 1
    assert (len(api.requests), made(again, "sft"), again.result().metrics["rewards.total"]) == (2, [row], 7)


def test_a_call_that_nothing_can_answer_is_counted_and_no_row(tmp_path, tiny_llama):
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    with scripted_api(lambda messages: "4") as api:
        api.script.append((200, completion("Let me see: 2", "tool_calls", tool_calls=[call])))
        stage = run_here(write_job(tmp_path, tiny_llama, {"drafts": asking(tmp_path, api, answers=1)}))["drafts"]
    assert [row["completion"] for row in made(stage, "sft")] == ["4"]
    assert stage.result().data.dropped["calls a tool, and the stage has no `tools`"] == 1


def test_a_reward_reads_the_column_that_it_reads_in_an_evaluation(tmp_path, tiny_llama):
    rows = [{"prompt": "My bill?", "completion": "billing", "answer": "We have refunded it."}]
    settings = {"data": write_rows(tmp_path / "tickets.jsonl", rows), "answers": 1, "rewards": {"f1": "token_f1"}}
    with scripted_api(lambda messages: "billing") as api:
        stage = run_here(write_job(tmp_path, tiny_llama, {"drafts": asking(tmp_path, api, **settings)}))["drafts"]
    assert stage.result().metrics["rewards.f1"] == 1


def test_wrong_answers_alone_fail_the_stage(tmp_path, tiny_llama):
    with (
        scripted_api(lambda messages: "0") as api,
        pytest.raises(InputError, match="none of the 6 answers could be kept"),
    ):
        run_here(write_job(tmp_path, tiny_llama, {"drafts": asking(tmp_path, api)}))


@pytest.mark.parametrize(
    ("settings", "later", "message"),
    [
        ({"answers": 4, "temperature": 0}, "sft", "answers: needs a `temperature` above 0"),
        ({"answers": 4, "keep": "best"}, "sft", "keep: needs `rewards`"),
        ({"concurrency": 2}, "sft", "concurrency: needs a server's `url`"),
        ({"url": "http://127.0.0.1:1"}, "sft", "url: needs `model`"),
        ({"answers": 4}, "dpo", "stage drafts has no `rewards`"),
        ({"rewards": {"short": "length"}}, "orpo", "needs `answers` of 2 or more"),
        ({}, "cpt", "which a cpt stage doesn't train on"),
    ],
)
def test_settings_that_could_not_act_are_refused(tmp_path, settings, later, message):
    stage = {"kind": "generate", "data": write_rows(tmp_path / "sums.jsonl", SUMS)} | settings
    with pytest.raises(InputError, match=message):
        load_job(write_job(tmp_path, "a/b", {"drafts": stage, "later": learner(later)}))

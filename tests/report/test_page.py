import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from raytune_ft.cli.report import report
from raytune_ft.core.errors import InputError
from raytune_ft.pipeline.store import RunStore
from raytune_ft.report.curves import binned
from raytune_ft.report.gains import Gain
from raytune_ft.report.logs import Series, first_and_last, read_series
from raytune_ft.report.words import policies_by_worlds
from raytune_ft.storage.remote import Remote
from tests.report.runs import Folder, Page, driven, steps, write_lines
from tests.s3 import s3_server

RATE = "stages.chat.train.learning_rate"


def losses(*values):
    return [{"step": 2 * at, "eval.loss": value} for at, value in enumerate(values)]


def test_the_top_says_that_it_finished_and_what_it_gained(tmp_path):
    folder = Folder(tmp_path).stage("chat", log=steps(4), evals=losses(2.0, 1.5, 1.25), result={})
    (folder / "validation").mkdir()
    (folder / "validation" / "step-4.json").write_text(json.dumps([{"loss": [1, 1]}] * 7))
    page = Page(tmp_path)
    assert "The run finished. Its one stage is done, after 40 s of training." in page["header"]
    assert "The held-out loss fell from 2.000 to 1.250. Stage chat, on 7 held-out rows" in page["header"]
    assert "Worth knowing" not in page["header"]
    assert "chat sft done 4 40 s 2,000 50 2.5 GB" in page["stages"]
    assert "chat loss better 2.000 1.250 −0.750" in page["scores"]
    assert str(tmp_path) not in page.file.read_text()


def test_without_held_out_rows_it_claims_no_gain(tmp_path):
    Folder(tmp_path).stage("chat", log=steps(4), result={})
    assert "Nothing was held out, so it is unknown whether the model got better." in Page(tmp_path)["header"]


def test_a_rover_run_is_scored_from_the_base_model_to_the_export(tmp_path):
    run = Folder(tmp_path)
    run.driving_stage("warmup", "sft", "mute", "straight")
    log = steps(4, reward=1.0, kl=0.1, no_signal_share=0.5, **{"episodes/score": 0.4})
    for row in log:
        row |= {f"rewards/{name}/{what}": 0.5 for name in ("format", "way") for what in ("mean", "advantage_share")}
    best = {"best": {"step": 2, "figure": "score", "value": 0.9}, "files": {"model": "model", "best_model": "best"}}
    run.driving_stage("drive", "grpo", "straight", "copying", log=log, result=best)
    metrics = {"prompts": 4, "tokens": 156, "merged_kl": 1e-7, "merged_top1": 1.0, "gguf_kl": 0.002, "gguf_top1": 0.97}
    run.stage("ship", "export", result={"verified": True, "verification": "verified", "metrics": metrics})
    page, score = Page(tmp_path), driven("copying")["score"]
    assert (
        f"episode score rose from 0.000 to {score:.3f}. From the base model to the end of stage drive" in page["header"]
    )
    assert "ship verified 97.0% of next tokens are the same after export to GGUF" in page["header"]
    assert "at its best at step 2 (episode score 0.900)" in page["header"]
    assert "base model 0.000 0.000 0.000 0.000 0/6 0.0% after warmup" in page["scores"]
    assert page["paths"].count("base model gave no valid action 0.00") == 6
    assert f"after drive arrived in {len(driven('copying')['replays']['policy'][0]['answers'])}" in page["paths"]
    for title in (
        "Reward: format",
        "Reward: way",
        "KL from",
        "Share of the update",
        "without a signal",
        "Training episode",
    ):
        assert title in page["curves"]


def test_a_run_without_replays_or_answers_has_all_the_rest(tmp_path):
    Folder(tmp_path).driving_stage("warmup", "sft", "mute", "copying", replays=False)
    page = Page(tmp_path)
    assert "after warmup" in page["scores"] and page["paths"] == page["answers"] == ""


def test_a_path_that_no_longer_gives_its_score_is_not_drawn(tmp_path):
    file = Folder(tmp_path).driving_stage("warmup", "sft", "mute", "copying") / "result.json"
    record = json.loads(file.read_text())
    record["driving"]["replays"]["policy"][0]["score"] -= 0.01
    file.write_text(json.dumps(record))
    paths = Page(tmp_path)["paths"]
    assert "1 episode could not be drawn" in paths and paths.count("after warmup") == 5


def test_in_mid_run_half_written_lines_are_left_out(tmp_path):
    group = {
        "step": 1,
        "prompt": "Why?",
        "answers": [{"completion": "a", "rewards": {"r": reward}} for reward in (1, 2, 1)],
    }
    progress = {"state": "running", "total_steps": 10, "warnings": ["every answer was cut off"]}
    folder = Folder(tmp_path).stage("rl", "grpo", log=steps(3), evals=losses(2, 1), progress=progress, samples=[group])
    for name in ("metrics", "evals", "samples"):
        with (folder / f"{name}.jsonl").open("a") as file:
            file.write('{"step": 4, "lo')
    with RunStore(tmp_path).locked():
        page = Page(tmp_path)
        assert "Stage rl was interrupted at step 3 of 10" in Page(tmp_path, alive=False)["header"]
    assert "was running at step 3 of 10 when this page was written, with about 70 s to go" in page["header"]
    assert "up to step 2" in page["header"] and "rl: Every answer was cut off." in page["header"]
    assert "Step 1 Why? r 2.00 a r 1.00 (2 times) a" in page["answers"]


def test_a_failure_stands_at_the_top_with_its_cause(tmp_path):
    run = Folder(tmp_path)
    run.stage("chat", progress={"state": "failed", "error": "it ran out of memory", "total_steps": 9})
    run.stage("ship", "export")
    page = Page(tmp_path)
    assert "Stage chat failed at step 0 of 9. Why chat failed it ran out of memory" in page["header"]
    assert "ship export pending" in page["stages"]


def test_a_run_with_nothing_done_and_one_with_a_users_stage(tmp_path):
    run = Folder(tmp_path)
    run.stage("chat")
    assert "No stage has been run yet." in Page(tmp_path)["header"]
    run.stage("count", "/my/file.py:Count", result={"metrics": {"bytes": 1200, "tokens": "many"}, "files": {}})
    page = Page(tmp_path)
    assert "1 of 2 stages are done" in page["header"] and "bytes 1,200 tokens many" in page["header"]


def test_trouble_is_named_in_plain_words(tmp_path):
    data = {"rows": 9, "dropped": {"no answer": 3}, "truncated": {}}
    result = {"data": data, "fast_path": False, "fast_path_reason": "FSDP shards the model"}
    folder = Folder(tmp_path).stage("chat", evals=losses(2.0, 1.0, 2.5), result=result)
    (folder / "metrics.jsonl").write_text("not JSON\n")
    header = Page(tmp_path)["header"]
    for words in (
        "loss got worse: it rose from 2.000 to 2.500",
        "lowest at step 2 (1.000)",
        "3 rows of its data were left out: no answer",
        "plain, slower path: FSDP shards the model",
        "metrics.jsonl is damaged",
    ):
        assert words in header


def test_grpo_on_rows_is_judged_by_the_weighted_reward(tmp_path):
    evals = [
        {"step": 0, "eval.rewards.a": 1, "eval.rewards.b": 1},
        {"step": 4, "eval.rewards.a": 2, "eval.rewards.b": 0},
    ]
    settings = {"rewards": {"a": {"weight": 0.5}, "b": {"weight": 2}}}
    Folder(tmp_path).stage("rl", "grpo", evals=evals, result={}, settings=settings)
    assert "The held-out weighted reward fell from 2.500 to 1.000." in Page(tmp_path)["header"]


@pytest.mark.parametrize(
    ("gain", "trend"),
    [
        (Gain("eval.loss", 1, 2), "worse"),
        (Gain("eval.rewards.loss", 1, 2), "better"),
        (Gain("eval.score", 0.5, 0.6, span=(-0.1, 0.3)), "unclear"),
        (Gain("eval.score", 0.5, 0.6, span=(0.05, 0.15)), "better"),
        (Gain("eval.score", 0.5, 0.5, span=(0, 0)), "unchanged"),
    ],
)
def test_a_change_counts_only_beyond_its_noise(gain, trend):
    assert gain.trend == trend


def test_a_sweep_ranks_its_trials_and_charts_each_setting(tmp_path):
    run = Folder(tmp_path)
    run.stage("chat", log=steps(4), evals=losses(2, 1), result={})
    trials = [
        ({RATE: None, "lora.targets": ["q"]}, "done", 0.9, None),
        ({RATE: 1e-3, "lora.targets": ["v"]}, "failed", None, "it diverged"),
        ({RATE: 1e-5, "lora.targets": ["v"]}, "done", 1.5, None),
    ]
    run.sweep("chat", trials)
    assert "The sweep stopped early: 3 trials of stage chat had ended" in Page(tmp_path)["header"]
    found = {"unit": "validation rows", "count": 8, "value": 1.0, "low": 0.5, "high": 1.5, "lead": None}
    run.sweep("chat", trials, found | {"verdict": "own settings won"})
    page = Page(tmp_path)
    assert "after 3 trials in 10 min" in page["header"] and "the search found nothing better" in page["header"]
    ranked = ["Trial 0 own settings best 1.0000 0.0000 default", "Trial 2 done 0.6000 1e-05", "Trial 1 failed"]
    assert "The winner's loss is 1.0000 on 8 fresh validation rows." in page["header"]
    assert "0.9000" not in page["header"] + page["sweep"] and "it diverged" in page["sweep"]
    assert [page["sweep"].index(row) for row in ranked] == sorted(page["sweep"].index(row) for row in ranked)
    for title in ("loss against learning_rate", "loss against lora.targets", "Held-out loss", "Training loss"):
        assert title in page["sweep"]


def test_a_long_run_makes_a_small_page_without_torch(tmp_path):
    Folder(tmp_path).stage("chat", log=steps(100_000, grad_norm=lambda step: step % 7), result={})
    script = "import sys; from raytune_ft.cli.main import app; app(standalone_mode=False); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script, "report", tmp_path], capture_output=True, text=True, check=True
    )
    assert "report.html" in done.stdout and not {"torch", "transformers", "ray"} & set(done.stdout.split())
    assert (tmp_path / "report.html").stat().st_size < 100_000


def test_the_page_of_a_sweep_at_a_uri_is_put_beside_it(tmp_path, capsys):
    run = Folder(tmp_path / "run")
    run.stage("chat", log=steps(4), evals=losses(2, 1), result={"files": {}})
    run.sweep("chat", [({RATE: 1e-4}, "done", 0.9, None)])
    with s3_server() as new_bucket:
        remote = Remote(uri := f"{new_bucket()}/mine")
        for file in filter(Path.is_file, run.path.rglob("*")):
            remote.upload(file, file.relative_to(run.path).as_posix())
        report(uri)
        page = RunStore.open(uri).report.read_text()
        assert remote.entry("report.html").size == len(page.encode())
    assert f"{uri}/report.html" in capsys.readouterr().out
    assert "loss fell from 2.000 to 1.000" in page and page.count("Chart: Training loss") == 1


def test_what_is_no_run_or_a_newer_one_is_refused(tmp_path):
    with pytest.raises(InputError, match="not a run's folder"):
        Page(tmp_path)
    Folder(tmp_path).stage("chat", result={"format": 99})
    with pytest.raises(InputError, match="newer raytune-ft"):
        Page(tmp_path)


def test_binning_keeps_every_spike():
    values = np.zeros(12_000)
    values[150] = 100
    middles, means, lows, highs = binned(Series(np.arange(12_000), values))
    assert (len(means), middles[1], means[1], highs[1], lows.min(), highs.sum()) == (120, 149.5, 1, 100, 0, 100)


def test_a_figure_is_read_at_the_steps_that_have_it(tmp_path):
    file = tmp_path / "metrics.jsonl"
    write_lines(file, [{"step": 1, "a": 1, "b": None}, {"step": 2, "a": 0.5}, {"step": 3, "b": 7, "note": "text"}])
    series = {name: [column.tolist() for column in one] for name, one in read_series(file).items()}
    assert series == {"a": [[1, 2], [1, 0.5]], "b": [[3], [7]]}
    assert [row["step"] for row in first_and_last(file)] == [1, 3]
    write_lines(file, steps(40))
    assert read_series(file, most_rows=4)["loss"].steps.tolist() == [1, 11, 21, 31]


@pytest.mark.parametrize(("before", "tables"), [("copying", 1), ("mute", 2)])
def test_scores_in_two_environments_of_one_shape_stand_apart(before, tables):
    def outcome(*policies):
        first, last = (driven(policy) | {"scripted": None} for policy in policies)
        return SimpleNamespace(episodes_before=first, episodes=last)

    stages = [("one", None, outcome("mute", "copying")), ("two", "one", outcome(before, "copying"))]
    assert len(policies_by_worlds(stages)) == tables

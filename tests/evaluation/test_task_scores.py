"""`eval.rewards`, `eval.retain`, early stopping, and the commands that must agree with them."""

import json

import pytest

import raytune_ft
from raytune_ft.config.job import load_job, read_job
from raytune_ft.core.errors import InputError, Interrupted
from raytune_ft.core.files import read_rows
from raytune_ft.core.pools import InProcessPool
from raytune_ft.data.prompt_rows import PromptRow, prompt_rows
from raytune_ft.data.shapes import Prompt
from raytune_ft.data.sources import as_sources
from raytune_ft.evaluation.answers import Answer, check_rewards, fitted_to, read_answers, score_answers
from raytune_ft.pipeline.store import RunStore
from raytune_ft.pipeline.sweep.judging import final_value
from raytune_ft.pipeline.sweep.plan import SweepPlan
from raytune_ft.pipeline.tasks import plan_tasks
from raytune_ft.rewards.service import Scorers
from raytune_ft.rewards.settings import RewardSpec
from raytune_ft.rollouts.samplers import ModelSampler
from raytune_ft.training import held_out
from tests.evaluation.tickets import REWARDS, SOURCE, triage_stage, write_tickets
from tests.jobs import run_here, sums, write_job, write_rows


@pytest.fixture
def sampled(monkeypatch):
    """How many prompts each call of the sampler had."""
    counts, complete = [], ModelSampler.complete
    monkeypatch.setattr(
        ModelSampler, "complete", lambda self, prompts: counts.append(len(prompts)) or complete(self, prompts)
    )
    return counts


def test_a_table_is_scored_before_and_after(triage):
    stage = triage.stages["triage"]
    before, after = (read_answers(triage.answers(when)) for when in ("before", "after"))
    right = [each.answer == each.row["category"] for each in after]
    assert stage.metrics["eval.rewards.correct"] == sum(right) / len(right) > 0.8
    assert stage.before["eval.rewards.correct"] == 0
    found = stage.task_scores["correct"]
    assert (found.verdict, found.mended, found.broken, found.rows) == ("better", sum(right), 0, len(right))
    assert [each.labels["queue"][0] for each in after] == [each.row["category"] for each in before]
    assert stage.before["eval.cut_off_share"] == 1 and stage.metrics["eval.cut_off_share"] == 0
    assert stage.metrics["eval.retain.loss"] > stage.before["eval.retain.loss"]


def test_a_missing_score_is_counted_and_left_out(triage):
    stage, after = triage.stages["triage"], read_answers(triage.answers("after"))
    odd = sum(int(each.row["id"]) % 2 for each in after)
    assert 0 < odd < len(after)
    assert stage.metrics["eval.rewards.even"] == 0.5
    assert stage.task_scores["even"].missing == (odd, odd)
    assert any(f"'even' gave no score to {odd} of {len(after)}" in warning for warning in stage.warnings)


def test_eval_compare_and_predict_agree_with_the_run(triage, tiny_llama, tmp_path):
    stage, rows = triage.stages["triage"], triage.folder.held_out_rows
    found = raytune_ft.evaluate(triage.path, data=rows, out=tmp_path / "answers.jsonl")
    assert found.rewards == {name: stage.metrics[f"eval.rewards.{name}"] for name in REWARDS}
    assert found.loss == pytest.approx(stage.metrics["eval.loss"], abs=1e-5)
    assert found.missing["even"] == stage.task_scores["even"].missing[1]
    assert [row["answer"] for row in read_rows(tmp_path / "answers.jsonl")] == [
        each.answer for each in read_answers(triage.answers("after"))
    ]
    raytune_ft.predict(triage.path, rows, out=tmp_path / "predicted.jsonl")
    predicted = [row["prediction"] for row in read_rows(tmp_path / "predicted.jsonl")]
    assert predicted == [row["answer"] for row in read_rows(tmp_path / "answers.jsonl")]
    both = raytune_ft.compare(tiny_llama, triage.path, data=rows, out=tmp_path / "both.jsonl")
    assert both.rewards == stage.task_scores
    assert both.cut_off == (both.rows, 0)
    assert [row["a"]["answer"] for row in read_rows(tmp_path / "both.jsonl")] == [
        each.answer for each in read_answers(triage.answers("before"))
    ]
    assert {"a", "b", "gain", "interval"} <= json.loads(json.dumps(both.to_json()))["rewards"]["correct"].keys()


def test_rewards_take_options_and_names_and_give_pass_at_k(triage):
    rewards = ["exact_answer", "late={use: regex, pattern: '^ship'}"]
    rows = triage.folder.held_out_rows
    found = raytune_ft.evaluate(triage.path, data=rows, rewards=rewards, pass_at=[1, 4])
    answers = [each.answer for each in read_answers(triage.answers("after"))]
    assert found.rewards["late"] == answers.count("shipping") / len(answers)
    assert 0 < found.pass_at["exact_answer"][1] < found.pass_at["exact_answer"][4]


def test_the_export_is_scored_on_the_same_rows(triage):
    trained, exported = triage.stages["triage"], triage.stages["ship"]
    assert exported.task_scores["correct"].a == trained.metrics["eval.rewards.correct"]
    assert exported.metrics["eval.rewards.correct"] == pytest.approx(exported.task_scores["correct"].a, abs=0.1)
    again = raytune_ft.evaluate(exported.gguf or exported.model, data=triage.folder.held_out_rows)
    assert again.rewards["correct"] == exported.metrics["eval.rewards.correct"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"rewards": ["exact_anwser"]}, "did you mean 'exact_answer'"),
        ({"rewards": ["length", "length"]}, "two rewards are called 'length'"),
        ({"rewards": ["{use: exact_answer, column: nothing}"]}, "line 1: reward 'exact_answer'.*nothing"),
        ({"pass_at": [4], "samples": 2}, "from 1 up to --samples"),
        ({"temperature": 0.7}, "are for --pass-at"),
        ({"out": "the data"}, "would replace"),
    ],
)
def test_eval_refuses_before_it_samples(triage, sampled, given, message):
    rows = triage.folder.held_out_rows
    with pytest.raises(InputError, match=message):
        raytune_ft.evaluate(triage.path, data=rows, **given | ({"out": rows} if "out" in given else {}))
    assert not sampled


QUESTIONS = [{"question": f"Is {n} odd?", "options": ["no", "yes"], "answer": n % 2} for n in range(12)]
PAIRS = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no"} for row in sums(12)]
ECHO = "def echo(completions, answer, **_):\n    return [float(len(each)) for each in answer]\n"


@pytest.mark.parametrize(
    ("kind", "rows", "reference"),
    [
        ("mcq", QUESTIONS, lambda row: str(row["answer"] + 1)),
        ("dpo", PAIRS, lambda row: row["chosen"]),
        ("orpo", PAIRS, lambda row: row["chosen"]),
        ("grpo", sums(12), lambda row: row["completion"]),
        ("distill", sums(12), lambda row: row["completion"]),
        ("kto", [row | {"label": True} for row in sums(12)], lambda row: row["completion"]),
        ("cpt", [row | {"text": " ".join(row.values())} for row in sums(12)], lambda row: row["completion"]),
    ],
)
def test_every_kind_is_scored_against_its_own_reference(tmp_path, tiny_llama, kind, rows, reference):
    (tmp_path / "mine.py").write_text(ECHO)
    stage = {"kind": kind, "data": write_rows(tmp_path / "rows.jsonl", rows), "validation": 0.3}
    stage |= {"eval": {"rewards": {"echo": "mine.py:echo"}, "max_answer_tokens": 4}, "train": {"max_steps": 1}}
    if kind == "grpo":
        stage |= {"rewards": {"short": "length"}, "train": {"max_steps": 1, "max_completion_length": 4}}
    if kind == "distill":
        stage |= {"teacher": "model", "train": {"max_steps": 1, "max_completion_length": 4}}
    folder = run_here(write_job(tmp_path, tiny_llama, {"one": stage}))["one"]
    answers = read_answers(folder.answers("after"))
    assert [each.reference for each in answers] == [reference(each.row) for each in answers] != []
    expected = sum(len(reference(each.row)) for each in answers) / len(answers)
    assert folder.result().metrics["eval.rewards.echo"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("completion", "own", "said"),
    [("billing", "We have refunded it.", "billing"), ("Twice 4 makes 8, then.", "8", "8")],
)
def test_a_files_own_answer_counts_only_as_the_end_of_its_completion(completion, own, said):
    rows = [PromptRow(Prompt("Well?"), completion, {"answer": own})]
    rewards = fitted_to({use: RewardSpec(use=use) for use in ("exact_answer", "token_f1")}, rows, "sft")
    [scored] = score_answers(InProcessPool(Scorers), rewards, None, rows, [Answer(said)])
    assert scored.rewards == {"exact_answer": 1, "token_f1": 1}


def test_a_column_that_a_reward_names_is_the_one_that_it_reads():
    rows = [PromptRow(Prompt("Well?"), "billing", {"answer": "We have refunded it."})]
    rewards = fitted_to({"f1": RewardSpec(use="token_f1", column="answer")}, rows, "sft")
    [scored] = score_answers(InProcessPool(Scorers), rewards, None, rows, [Answer("We have refunded it.")])
    assert scored.rewards == {"f1": 1}


@pytest.mark.parametrize(
    ("kind", "column", "up", "down"),
    [("feedback", "completion", "like", "dislike"), ("feedback", "answer", 1, 0), ("sft", "completion", True, False)],
)
def test_an_answer_with_a_thumb_down_is_no_reference(tmp_path, kind, column, up, down):
    given = [{"prompt": "Sky?", column: "blue", "label": up}, {"prompt": "Grass?", column: "red", "label": down}]
    rows = list(prompt_rows(as_sources(write_rows(tmp_path / "rows.jsonl", given)), kind))
    rewards = fitted_to({use: RewardSpec(use=use) for use in ("exact_answer", "token_f1", "label")}, rows, "kto")
    check_rewards(rewards, None, rows)
    scored = score_answers(InProcessPool(Scorers), rewards, None, rows, [Answer("blue"), Answer("red")])
    assert [set(each.rewards.values()) for each in scored] == [{1}, {None}]


def test_a_row_with_a_thumb_down_is_scored_by_its_right_answer_if_it_has_one(tmp_path):
    given = [{"prompt": "Grass?", "completion": "red", "answer": "green", "label": label} for label in (False, True)]
    rows = list(prompt_rows(as_sources(write_rows(tmp_path / "rows.jsonl", given)), "feedback"))[:1]
    rewards = {use: RewardSpec(use=use) for use in ("exact_answer", "token_f1")}
    [scored] = score_answers(InProcessPool(Scorers), rewards, None, rows, [Answer("green")])
    assert scored.rewards == {"exact_answer": 1, "token_f1": 1}


def test_no_model_is_evaluated_on_the_same_rows_twice(tmp_path, tiny_llama, sampled, monkeypatch):
    losses, token_losses = [], held_out.token_losses
    monkeypatch.setattr(held_out, "token_losses", lambda *given: losses.append(1) or token_losses(*given))
    write_tickets(tmp_path)
    stage = triage_stage(max_steps=1)
    folders = run_here(write_job(tmp_path, tiny_llama, {"first": stage, "second": stage}))
    assert len(sampled) == len(losses) == 3
    first, second = (folder.result() for folder in folders.values())
    assert second.before == {name: value for name, value in first.metrics.items() if name.startswith("eval.")}


def test_early_stopping_ends_at_the_same_step_after_a_resume(tmp_path, tiny_llama):
    write_tickets(tmp_path)
    stage = triage_stage(max_steps=40, eval_steps=2, learning_rate=1e-6) | {"early_stopping": 2, "keep_best": True}
    job = write_job(tmp_path, tiny_llama, {"one": stage})
    whole = run_here(job, out=tmp_path / "whole")["one"]
    assert [row["step"] for row in read_rows(whole.evaluations)] == [0, 2, 4, 6]
    assert (whole.result().steps, whole.result().best.metric) == (6, "rewards.correct")

    broken = plan_tasks(load_job(job), RunStore(tmp_path / "broken"))["one"].folder
    with pytest.raises(Interrupted):  # at step 6 itself, before its evaluation
        run_here(job, out=tmp_path / "broken", stop_requested=lambda: broken.last_step().get("step") == 5)
    assert broken.last_step()["step"] == 6
    assert run_here(job, out=tmp_path / "broken")["one"] == broken
    assert read_rows(broken.evaluations) == read_rows(whole.evaluations)
    assert run_here(job, out=tmp_path / "broken")["one"] == broken  # it isn't taken for one that ran out of time


def test_a_sweep_can_go_by_a_reward(triage, tmp_path, tiny_llama):
    write_tickets(tmp_path)

    def plan(path, values, metric="eval.rewards.correct"):
        sweep = {"metric": metric, "space": {f"stages.triage.{path}": {"choice": values}}}
        job = write_job(tmp_path, tiny_llama, {"triage": triage_stage()}, sweep=sweep)
        return SweepPlan.of(read_job(job))

    ranking = [each.rewards["correct"] for each in read_answers(triage.answers("after"))[::2]]
    assert final_value(plan("train.learning_rate", [0.1, 0.2]), triage.folder) == sum(ranking) / len(ranking)
    assert final_value(plan("train.learning_rate", [0.1, 0.2], "eval.retain.loss"), triage.folder) > 0
    with pytest.raises(InputError, match="changes how the metric is measured"):
        plan("eval.max_answer_tokens", [2, 4])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"validation": None}, "add `validation: 0.1`"),
        ({"eval": {"episodes": 3, "rewards": {"correct": "exact_answer"}}}, "episodes: is for episodes"),
        ({"eval": {}}, "give it `rewards`, `retain` or `env`"),
        ({"eval": {"rewards": {"mine": "mine.py:broken"}}}, "eval.rewards: reward 'mine': ZeroDivisionError"),
        ({"eval": {"rewards": {"correct": {"use": "exact_answer", "column": "queue"}}}}, r"tickets.csv, line \d+"),
        ({"kind": "cpt", "data": "general.jsonl", "validation": 0.5}, "plain text"),
    ],
)
def test_check_refuses_what_could_not_be_scored(tmp_path, tiny_llama, change, message):
    write_tickets(tmp_path)
    with pytest.raises(InputError, match=message):
        raytune_ft.check(write_job(tmp_path, tiny_llama, {"triage": triage_stage() | change}))


def test_check_warns_of_scores_that_would_mislead(tmp_path, tiny_llama):
    write_tickets(tmp_path)
    rewards = {"correct": {"use": "exact_answer", "column": "subject"}}
    stage = triage_stage(eval_steps=20) | {"eval": {"rewards": rewards, "max_answer_tokens": 1, "retain": SOURCE}}
    stage |= {"early_stopping": 30}
    warnings = " ".join(raytune_ft.check(write_job(tmp_path, tiny_llama, {"one": stage})).stages["one"].warnings)
    for words in ("gives 0 to the rows' own answers", "raise eval.max_answer_tokens", "are trained on", "can't act"):
        assert words in warnings


@pytest.mark.parametrize("given", [{"episodes": 3}, {"tokenizer": "mine"}])
@pytest.mark.parametrize("scored_on", [{"data": "rows.jsonl"}, {"benchmarks": ["arc_easy"]}])
def test_a_flag_that_could_not_act_is_refused(tiny_llama, given, scored_on):
    with pytest.raises(InputError, match=f"--{next(iter(given))} is for"):
        raytune_ft.evaluate(tiny_llama, **given, **scored_on)

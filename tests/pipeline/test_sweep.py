"""A sweep's checks, search and statistics, without Ray."""

import math
import random
from dataclasses import replace
from functools import partial

import pytest

from raytune_ft.config.job import load_job, read_job
from raytune_ft.config.sweep import Sweep
from raytune_ft.core.errors import InputError, Paused
from raytune_ft.core.files import write_atomically
from raytune_ft.evaluation.metrics import interval
from raytune_ft.launch import searchers
from raytune_ft.pipeline.store import RunStore
from raytune_ft.pipeline.sweep.halving import RUNG_SHARES
from raytune_ft.pipeline.sweep.judging import confirmation
from raytune_ft.pipeline.sweep.ledger import Ledger, Trial
from raytune_ft.pipeline.sweep.plan import SweepPlan
from raytune_ft.pipeline.sweep.queue import TrialQueue
from raytune_ft.pipeline.sweep.search import next_params
from raytune_ft.pipeline.tasks import plan_tasks
from raytune_ft.stage.base import Rungs
from tests.jobs import logged, run_here, run_task, sums, write_job, write_rows

RATE = "stages.drive.train.learning_rate"
FORMAT, PROGRESS = "stages.drive.rewards.format.weight", "stages.drive.rewards.progress.weight"
GRPO_IN_PAIRS_OF_STEPS = {"num_generations": 2, "num_iterations": 2, "max_completion_length": 4}


@pytest.fixture
def plan(tmp_path, tiny_llama):
    def plan(*overrides, **sweep):
        stages = {
            "warmup": {"kind": "sft", "data": {"env": "rover"}},
            "drive": {
                "kind": "grpo",
                "env": "rover",
                "rewards": {"format": {"use": "action_format", "weight": 0.2}, "progress": "env_return"},
                "train": {"learning_rate": 5e-5},
                "validation": {"episodes": 3},
                "eval": {"env": "rover"},
            },
            "ship": {"kind": "export"},
        }
        sweep = {"metric": "eval.score", "space": {RATE: {"loguniform": [1e-5, 1e-3]}}} | sweep
        file = write_job(tmp_path, tiny_llama, stages, sweep=sweep)
        return SweepPlan.of(read_job(file, overrides), str(tmp_path / "run"))

    return plan


@pytest.mark.parametrize(
    ("sweep", "cause"),
    [
        ({"space": {RATE + "s": {"uniform": [0, 1]}}}, "did you mean 'learning_rate'?"),
        ({"space": {"stages.drvie.lora.r": {"choice": [2, 4]}}}, "did you mean 'drive'?"),
        ({"space": {RATE: {"uniform": [1, 1]}}}, "the range is empty"),
        ({"space": {RATE: {"choice": []}}}, "the range is empty"),
        ({"space": {RATE: {"loguniform": [0, 1]}}}, "should be above 0"),
        ({"space": {RATE: {"uniform": [-1, 1]}}}, "should be 0 or more"),
        ({"space": {"stages.drive.train.max_steps": {"uniform": [1, 9]}}}, "should be a whole number"),
        ({"searcher": "grid"}, "can't cover a loguniform range"),
        ({"stage": "ship"}, "is not a training stage"),
        ({"metric": "eval.loss"}, "reports no held-out 'eval.loss'; choose from: eval.arrived"),
        ({"rung_metric": "eval.rewards.speed"}, "reports no held-out 'eval.rewards.speed'"),
        ({"stage": "warmup"}, "reports nothing held out"),
        ({"metric": "reward", "space": {FORMAT: {"uniform": [0, 1]}}}, "larger weights would win by themselves"),
        ({"space": {"stages.drive.eval.episodes": {"integer": [1, 5]}}}, "changes how the metric is measured"),
        ({"space": {"stages.ship.gguf": {"choice": ["f16", "q8_0"]}}}, "makes no difference"),
        ({"space": {"stages.drive.train.micro_tokens": {"choice": [1, 2]}}}, "makes no difference"),
        (
            {"metric": "eval.rewards.progress", "space": {"stages.drive.rewards.progress.use": {"grid": ["length"]}}},
            "stages.drive.rewards.progress",
        ),
    ],
)
def test_a_search_that_could_mean_nothing_is_refused(plan, sweep, cause):
    with pytest.raises(InputError, match=r"job\.yaml, line \d+") as caught:
        plan(**sweep)
    assert cause in str(caught.value)


def test_weights_may_vary_under_a_raw_reward(plan):
    assert plan(metric="eval.rewards.progress", space={PROGRESS: {"uniform": [0.5, 2]}}).warnings() == []


def test_rescaling_all_weights_is_warned_of(plan):
    [warning] = plan(f"{FORMAT}=0", space={PROGRESS: {"uniform": [0.5, 2]}}).warnings()
    assert "only rescales all reward weights" in warning
    [warning] = plan(space={path: {"uniform": [0.5, 2]} for path in (FORMAT, PROGRESS)}).warnings()
    assert "one of them can stay fixed" in warning


def test_trials_share_earlier_stages_unless_the_space_changes_them(plan):
    found = plan(space={RATE: {"uniform": [0, 1]}, "lora.r": {"choice": [2, 4]}})
    own, faster, narrower = (found.chain(found.job(params)) for params in ({}, {RATE: 0.1}, {"lora.r": 2}))
    assert (faster[0].key, faster[1].key != own[1].key) == (own[0].key, True)
    assert narrower[0].key != own[0].key
    assert found.own_params() == {RATE: 5e-5, "lora.r": 4}


def search(sweep, score, count, seed=0):
    ledger = Ledger("k", "s", "m", True, None, [Trial(0, dict.fromkeys(sweep.space), state="failed")])
    suggest = partial(searchers.suggest, sweep.searcher) if sweep.searcher in ("optuna", "hyperopt") else None
    if sweep.searcher == "hyperopt":
        pytest.importorskip("hyperopt")
    while len(ledger.trials) <= count and (params := next_params(sweep, ledger, seed, suggest)):
        ledger.trials.append(Trial(len(ledger.trials), params, state="done", value=score(params)))
    return ledger.trials[1:]


@pytest.mark.parametrize("searcher", ["optuna", "hyperopt", "random"])
def test_draws_keep_to_their_ranges_and_repeat_with_the_seed(searcher):
    space = {
        "u": {"uniform": [0, 1]},
        "l": {"loguniform": [1e-6, 1]},
        "i": {"integer": [2, 4]},
        "c": {"choice": [{"r": 2}, [1], None]},
        "g": {"grid": ["a", "b"]},
    }
    sweep = Sweep(metric="m", space=space, searcher=searcher)
    drawn = [trial.params for trial in search(sweep, lambda _: 0, 14)]
    assert drawn == [trial.params for trial in search(sweep, lambda _: 0, 14)]
    assert all(0 <= one["u"] <= 1 and 1e-6 <= one["l"] <= 1 and one["c"] in space["c"]["choice"] for one in drawn)
    assert {one["i"] for one in drawn} == {2, 3, 4}
    assert [one["g"] for one in drawn] == ["a", "b"] * 7
    assert sum(one["l"] < 1e-2 for one in drawn) > 3


@pytest.mark.parametrize(("searcher", "kind"), [("grid", "grid"), ("optuna", "choice"), ("random", "choice")])
def test_a_finite_space_is_covered_once(searcher, kind):
    sweep = Sweep(metric="m", searcher=searcher, space={"a": {kind: [1, 2]}, "b": {"integer": [1, 3]}})
    points = sorted((trial.params["a"], trial.params["b"]) for trial in search(sweep, lambda _: 0, 99))
    assert points == [(a, b) for a in (1, 2) for b in (1, 2, 3)]


@pytest.mark.parametrize("name", ["optuna", "hyperopt"])
def test_tunes_searchers_learn_from_the_ledger(name):
    def miss(searcher):
        sweep = Sweep(metric="m", searcher=searcher, space={"x": {"uniform": [0, 1]}})
        runs = [search(sweep, lambda params: -abs(params["x"] - 0.8), 20, seed) for seed in range(3)]
        return -sum(trial.value for trials in runs for trial in trials[10:])

    assert miss(name) < 0.7 * miss("random")


def test_a_searcher_is_told_values_from_after_the_same_training():
    trials = [Trial(n, {"x": n / 10}, state="paused", rungs={"1": 5.0 - n}) for n in range(4)]
    trials[0].state, trials[0].value = "done", 0.1
    trials += [Trial(4, {"x": 0.4}, state="failed"), Trial(5, {"x": 0.5}, state="running")]
    told = []
    sweep = Sweep(metric="eval.loss", space={"x": {"uniform": [0, 1]}})
    next_params(sweep, Ledger("k", "s", "eval.loss", False, None, trials), 0, lambda h, _: told.append(h) or {"x": 0.9})
    assert [(params["x"], value) for params, value in told[0].points] == [
        (0, 5),
        (0.1, 4),
        (0.2, 3),
        (0.3, 2),
        (0.4, 5),
    ]


def halved(plan, curves, at_once=1, resumes=False, **sweep):
    """How far each trial comes, given its score at the two rungs and at its end. None stands for a failure."""
    plan = plan(trials=len(curves), **sweep)
    queue, running, rng = TrialQueue(plan), [], random.Random(at_once)
    while True:
        while len(running) < at_once and (trial := queue.start_next()):
            running.append(trial)
        if not running:
            return [trial.state if trial.state != "stopped" else trial.last_rung for trial in queue.ledger.trials]
        trial = running.pop(rng.randrange(len(running)))
        curve, ahead = curves[trial.number], queue.pauses(trial)
        queue.note_rungs(trial, {str(rung): curve[rung - 1] for rung in (ahead[:1] or (1, 2))})
        queue.finish(
            trial, "paused" if ahead else "failed" if curve[2] is None else "done", None if ahead else curve[2], None
        )
        queue = TrialQueue(plan) if resumes else queue


RISING = [(score, score + 10, score + 20) for score in (2, 1, 3, 4, 5, 8, 6, 7)]


@pytest.mark.parametrize("how", [{}, {"at_once": 3}, {"at_once": 8}, {"resumes": True}])
def test_only_the_best_and_the_jobs_own_settings_run_to_the_end_in_whatever_order_they_come(plan, how):
    assert halved(plan, RISING, **how) == ["done", 1, 1, 1, 1, "done", 2, 2]


@pytest.mark.parametrize(("end", "state"), [(None, "failed"), (16, "done")])
def test_the_runner_up_goes_on_where_the_leader_diverges_or_falls_behind_it(plan, end, state):
    assert halved(plan, [*RISING[:5], (8, 18, end), *RISING[6:]])[5:] == [state, 2, "done"]


def test_ties_go_on_but_at_most_half_reach_the_end(plan):
    assert halved(plan, [(0, 0, 0)] * 8) == ["done"] * 4 + [2] * 4


def test_no_trial_waits_for_more_than_the_space_holds(plan):
    assert halved(plan, RISING, space={RATE: {"choice": [1e-4, 1e-3]}}) == ["done", 1, "done"]


def test_without_early_stopping_all_run_to_the_end(plan):
    assert halved(plan, RISING[:3], early_stopping=False) == ["done"] * 3


@pytest.mark.parametrize(
    ("steps", "rungs"),
    [(1, []), (2, [1]), (16, [8]), (32, [16]), (63, [16]), (64, [16, 32]), (320, [20, 80])],
)
def test_no_trial_is_judged_by_its_first_few_steps(plan, steps, rungs):
    assert list(TrialQueue(plan()).rungs().by_step(steps)) == rungs


@pytest.mark.parametrize(
    ("stage", "pauses"),
    [
        ({"kind": "sft", "train": {}}, [1, 2]),
        # A checkpoint can't hold answers in waiting, so it pauses only after their last update.
        ({"kind": "grpo", "rewards": {"long": "mine.py:long"}, "train": GRPO_IN_PAIRS_OF_STEPS}, [2]),
    ],
)
def test_a_trial_that_pauses_learns_what_an_unbroken_run_does(tmp_path, tiny_llama, stage, pauses):
    (tmp_path / "mine.py").write_text("def long(completions, **_):\n    return [len(str(c)) for c in completions]\n")
    stage = stage | {"data": write_rows(tmp_path / "rows.jsonl", sums(12)), "validation": 0.25}
    stage["train"] = stage["train"] | {"max_steps": 4, "batch_size": 2, "learning_rate": 1e-2}
    job = load_job(file := write_job(tmp_path, tiny_llama, {"it": stage}))
    task = plan_tasks(job, RunStore(tmp_path / "paused"))["it"]
    for rung, step in enumerate(pauses, 1):
        with pytest.raises(Paused):
            run_task(job, replace(task, rungs=Rungs(RUNG_SHARES, pause_at=rung)))
        assert task.folder.last_step()["step"] == step and task.folder.row_metrics(rung).exists()
    run_task(job, replace(task, rungs=Rungs(RUNG_SHARES)))
    assert logged(task.folder, "grad_norm") == pytest.approx(logged(run_here(file)["it"], "grad_norm"), rel=1e-5)


@pytest.mark.parametrize(("rows", "state"), [("these", "done"), ("others", "failed")])
def test_a_trial_that_holds_out_other_rows_is_not_ranked(plan, rows, state):
    queue = TrialQueue(plan(metric="eval.rewards.progress"))
    for held_out in ("these", rows):
        trial = queue.start_next()
        write_atomically(queue.folder(trial).held_out_rows, held_out)
        queue.finish(trial, "done", float(trial.number), None)
    assert (trial.state, queue.ledger.best.number) == (state, int(state == "done"))


def test_fresh_episodes_for_a_metric_over_rows_are_warned_of(plan):
    assert "confirm_episodes does nothing" in plan(metric="eval.rewards.progress", confirm_episodes=3).warnings()[0]


def test_only_a_finished_trial_can_win():
    trials = [
        Trial(0, {}, state="done", value=2.0),
        Trial(1, {}, state="stopped", rungs={"1": 0.1}),
        Trial(2, {}, state="failed"),
        Trial(3, {}, state="done", value=1.0),
        Trial(4, {}, state="done", value=1.0),
    ]
    assert [trial.number for trial in Ledger("k", "s", "m", False, None, trials).ranked()] == [3, 4, 0, 1, 2]
    assert Ledger("k", "s", "m", True, None, trials).best.number == 0
    assert Ledger("k", "s", "m", True, None, trials[1:3]).best is None


def test_budgets_end_a_sweep_and_raising_them_extends_it(plan):
    queue = TrialQueue(plan(trials=2, minutes=1))
    queue.ledger.seconds = 59
    own, second = queue.start_next(), queue.start_next()
    assert (own.params, queue.start_next()) == ({RATE: 5e-5}, None)
    queue.ledger.seconds = 61
    assert not queue.is_out_of_time  # there is no winner yet
    queue.finish(own, "done", 0.5, None)
    queue.finish(second, "stopped", None, None, out_of_time=True)
    assert not TrialQueue(plan(trials=9, minutes=1)).has_work
    longer = TrialQueue(plan(trials=3, minutes=2))
    assert longer.start_next().params == second.params
    assert [longer.start_next().number, longer.start_next()] == [2, None]
    assert TrialQueue(plan(metric="eval.valid")).ledger.trials == []


def test_the_interval_is_students():
    found = interval([(value, 1) for value in (1, 2, 3, 4, 5, 6)])
    reach = 2.5706 * math.sqrt(3.5 / 6)
    assert found == pytest.approx({"value": 3.5, "low": 3.5 - reach, "high": 3.5 + reach}, abs=3e-3)
    assert interval([(6, 3), (2, 1), (9, 0)]) == {"value": 2, "low": 2, "high": 2}
    assert interval([(1, 1)])["low"] is None


def test_a_lead_counts_only_where_its_interval_clears_zero():
    own = [(value, 1) for value in (0.1, 0.9, 0.5, 0.3)]

    def verdict(metric, gains):
        winner = [(value + gain, 1) for (value, _), gain in zip(own, gains, strict=True)]
        return confirmation(metric, "rows", winner, own, own_won=False)["verdict"]

    assert verdict("eval.score", [0.05, 0.06, 0.04, 0.05]) == "better"  # small beside the rows' spread, but paired
    assert verdict("eval.score", [0.3, -0.2, 0.1, 0]) == "no better"
    assert verdict("eval.loss", [0.05, 0.06, 0.04, 0.05]) == "no better"
    assert verdict("eval.loss", [-0.05, -0.06, -0.04, -0.05]) == "better"

import json
import math
from unittest import mock

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from typer.testing import CliRunner

from raytune_ft.cli.main import app
from raytune_ft.config.job import load_job, read_job
from raytune_ft.core.errors import InputError
from raytune_ft.core.files import read_json, read_rows
from raytune_ft.evaluation.pairs import ranking_terms
from raytune_ft.models.classifier import Classifier
from raytune_ft.models.devices import Device
from raytune_ft.models.loading import load_model
from raytune_ft.pipeline.stage_paths import rewards_in_run
from raytune_ft.pipeline.store import RunStore
from raytune_ft.pipeline.sweep.plan import SweepPlan
from raytune_ft.rewards.base import Group
from raytune_ft.rewards.reward_model import RewardModel
from raytune_ft.rewards.settings import RewardSpec
from raytune_ft.stage.model_settings import ModelSpec
from tests.algorithms.recipes import checked, pairs, prompts, stage_of, trained
from tests.jobs import logged, run_here, write_job, write_rows

SCORER = {"use": "reward_model", "stage": "scorer"}
JUDGED = {"rewards": {"liked": SCORER}, "max_answer_tokens": 4}


def scores(model, rows):
    groups = [Group(row, [row["chosen"], row["rejected"]]) for row in rows]
    return torch.tensor(RewardModel(model=str(model)).score_all(groups))


def grpo(folder, reward):
    train = {"max_steps": 1, "batch_size": 4, "num_generations": 2, "max_completion_length": 4}
    data = write_rows(folder / "prompts.jsonl", prompts(4))
    return {"kind": "grpo", "data": data, "rewards": {"liked": reward}, "train": train}


@pytest.fixture(scope="module")
def chain(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("chain")
    stages = {
        "warmup": stage_of(folder, "sft", validation=None, train={"max_steps": 1}),
        "scorer": stage_of(folder, "reward"),
        "rl": grpo(folder, SCORER),
        "polish": stage_of(folder, "sft", train={"max_steps": 1}, eval=JUDGED),
        "ship": {"kind": "export", "from": "scorer"},
    }
    job = write_job(folder, tiny_llama, stages)
    assert list(checked(job)) == list(stages)
    return run_here(job)


def test_the_loss_by_hand():
    terms = ranking_terms(torch.tensor([[math.log(3), 0], [1, 1 + math.log(3)], [2, 2]]))
    assert terms["loss"].tolist() == pytest.approx([math.log(4 / 3), math.log(4), math.log(2)])
    assert terms["accuracy"].tolist() == [1, 0, 0.5]


@pytest.mark.parametrize(
    ("quantize", "settings"),
    [(None, {}), ("nf4", {"chat": False}), (None, {"lora": None})],
    ids=["lora", "nf4", "full"],
)
def test_trl_trains_on_the_scores_that_the_reward_gives_later(tmp_path, tiny_llama, quantize, settings):
    train = {"lr_scheduler_type": "constant", "center_rewards_coefficient": 0.1, "learning_rate": 3e-3}
    two, three = (
        trained(tmp_path, {"path": tiny_llama, "quantize": quantize}, "reward", rows=4, train=train | steps, **settings)
        for steps in ({"max_steps": 2}, {"max_steps": 3})
    )
    given = scores(two.model, pairs(4)).tolist()
    by_hand = sum(math.log1p(math.exp(worse - better)) + 0.1 * (better + worse) ** 2 for better, worse in given) / 4
    assert logged(three, "loss")[::2] == pytest.approx([math.log(2), by_hand], abs=1e-4)
    assert by_hand < 0.68


def test_it_learns_to_rank_and_later_stages_carry_on_from_the_policy(chain):
    result = chain["scorer"].result()
    assert (result.before["eval.accuracy"], result.metrics["eval.accuracy"]) == (0.5, 1)
    held_out = ranking_terms(scores(result.model, pairs(5, start=100)))
    assert held_out["loss"].mean() == pytest.approx(result.metrics["eval.loss"], abs=1e-5)
    assert [past["name"] for past in read_json(chain["rl"].model / "origin.json")["parents"]] == ["warmup"]
    assert read_rows(chain["rl"].metrics)[0]["rewards/liked/std"] > 0
    with pytest.raises(InputError, match="scores text and writes none"):
        load_model(ModelSpec(path=str(result.model)), Device("cpu"))


def test_a_stages_eval_and_the_commands_take_it_by_its_name(chain):
    run = chain["polish"].path.parents[1]
    asked = [
        "--data",
        str(run.parent / "sft-held-out.jsonl"),
        "--reward",
        "{use: reward_model, stage: scorer}",
        "--json",
    ]
    alone = json.loads(CliRunner().invoke(app, ["eval", str(run), *asked], catch_exceptions=False).stdout)
    both = json.loads(CliRunner().invoke(app, ["compare", str(chain["rl"].model), str(run), *asked]).stdout)
    result, [compared] = chain["polish"].result(), both["rewards"].values()
    assert [*alone["rewards"].values(), compared["b"]] == pytest.approx([result.metrics["eval.rewards.liked"]] * 2)
    assert compared["a"] == pytest.approx(result.before["eval.rewards.liked"])


def test_a_models_uri_keeps_its_options_on_the_way_to_its_run(chain):
    store = RunStore.open(chain["scorer"].path.parents[1])
    with mock.patch.object(RunStore, "open", return_value=store) as opened:
        found = rewards_in_run({"liked": RewardSpec(**SCORER)}, "s3://bucket/run/stages/rl-0/model?region=north")
    opened.assert_called_once_with("s3://bucket/run?region=north")
    assert str(chain["scorer"].model) in found["liked"].model_dump_json()


def test_a_sweep_also_runs_the_stages_that_the_swept_one_names(tmp_path, tiny_llama):
    stages = {"scorer": stage_of(tmp_path, "reward"), "it": stage_of(tmp_path, "kto", eval=JUDGED)}
    sweep = {"metric": "eval.accuracy", "space": {"stages.it.train.beta": {"choice": [0.1, 0.2]}}}
    plan = SweepPlan.of(read_job(write_job(tmp_path, tiny_llama, stages, sweep=sweep)), str(tmp_path / "run"))
    assert [task.name for task in plan.chain(plan.job())] == ["scorer", "it"]


def test_its_export_gives_the_same_scores_in_plain_transformers(chain):
    result, [row] = chain["ship"].result(), pairs(1, start=100)
    chat = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["chosen"]}]
    inputs = AutoTokenizer.from_pretrained(result.model).apply_chat_template(chat, return_tensors="pt")
    given = AutoModelForSequenceClassification.from_pretrained(result.model, dtype=torch.float32)(
        **inputs
    ).logits.item()
    assert result.verified
    assert given == pytest.approx(scores(chain["scorer"].model, [row])[0, 0].item(), abs=0.02)
    assert given == pytest.approx(scores(result.model, [row])[0, 0].item(), abs=1e-4)


def test_its_export_is_verified_on_the_rows_that_are_given(chain, tmp_path):
    data = write_rows(tmp_path / "given.jsonl", [{"prompt": "the lazy dog", "completion": "jumps"}])
    with mock.patch.object(Classifier, "logits", autospec=True, side_effect=Classifier.logits) as logits:
        asked = [chain["scorer"].model, "--out", tmp_path / "out", "--data", tmp_path / data, "--json"]
        assert json.loads(CliRunner().invoke(app, ["export", *map(str, asked)]).stdout)["verified"]
    [row] = logits.call_args.args[1]
    assert "the lazy dog" in AutoTokenizer.from_pretrained(chain["scorer"].model).decode(row["input_ids"])


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (lambda folder: grpo(folder, SCORER | {"stage": "warmup"}), "'warmup' is not an earlier reward stage"),
        (lambda folder: grpo(folder, SCORER | {"model": "a/b"}), "can't stand beside `model`"),
        (lambda folder: stage_of(folder, "dpo", **{"from": "scorer"}), "'scorer' is not an earlier training stage"),
    ],
)
def test_a_reference_to_the_wrong_kind_of_stage_is_refused(tmp_path, last, message):
    stages = {"warmup": stage_of(tmp_path, "sft"), "scorer": stage_of(tmp_path, "reward"), "last": last(tmp_path)}
    with pytest.raises(InputError, match=message):
        load_job(write_job(tmp_path, "a/b", stages))

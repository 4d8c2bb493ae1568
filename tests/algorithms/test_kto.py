import csv
import math

import pytest

from raytune_ft.algorithms.kto import held_out_terms
from raytune_ft.core.errors import InputError
from raytune_ft.data.prepare import prepare
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.sources import as_sources
from raytune_ft.models.devices import Device
from raytune_ft.models.loading import load_model
from raytune_ft.stage.model_settings import ModelSpec
from tests.algorithms.recipes import checked, job_of, plain_logprobs, thumbs, trained
from tests.jobs import logged
from tests.tiny import tiny_model, tiny_tokenizer


def prepared(rows):
    return prepare("feedback", rows, tiny_tokenizer(), Rendering())


def table(folder, name, labels):
    with (file := folder / "log.csv").open("w", encoding="utf-8", newline="") as out:
        csv.writer(out).writerows(
            [["Prompt", "Response", name], *([f"q{n}", "a", one] for n, one in enumerate(labels))]
        )
    return as_sources(str(file))


def test_the_held_out_loss_by_hand():
    # σ(log 3) = 3/4
    assert held_out_terms(math.log(3), True)["loss"][0] == pytest.approx(1 / 4)
    assert held_out_terms(math.log(3), False)["loss"][0] == pytest.approx(3 / 4)
    assert [held_out_terms(reward, False)["accuracy"][0] for reward in (-1e6, 0, 1e6)] == [1, 0.5, 0]


@pytest.mark.parametrize("precompute", [False, True])
def test_a_steps_loss_is_the_papers_with_one_reference_point_for_all_its_rows(tmp_path, tiny_llama, precompute):
    rows = [row | {"completion": "the dog" + "s" * (n == 1), "label": n != 1} for n, row in enumerate(thumbs(4))]
    train = {"beta": 0.3, "desirable_weight": 2, "undesirable_weight": 0.5, "micro_tokens": 1}
    train |= {"lr_scheduler_type": "constant", "train_sampling_strategy": "sequential"}
    train |= {"precompute_ref_log_probs": precompute}
    one, two = (
        trained(tmp_path, tiny_llama, "kto", rows=rows, validation=None, train=train | {"max_steps": steps})
        for steps in (1, 2)
    )
    policy, reference = load_model(ModelSpec(path=str(one.model)), Device("cpu")), tiny_model()
    made = prepared(rows).train.to_list()
    longest = max(len(row["prompt_ids"] + row["completion_ids"]) for row in made)

    def log_ratio(asked, answered):
        prompt, answer = asked["prompt_ids"], answered["completion_ids"][: longest - len(asked["prompt_ids"])]
        return sum(plain_logprobs(policy, prompt, answer)) - sum(plain_logprobs(reference, prompt, answer))

    point = sum(log_ratio(made[n], made[n - 1]) for n in range(4)) / 4
    losses = [
        weight * (1 - 1 / (1 + math.exp(-0.3 * sign * (log_ratio(row, row) - point))))
        for row in made
        for weight, sign in [(2, 1) if row["label"] else (0.5, -1)]
    ]
    assert point > 0.1
    assert logged(two, "kl") == pytest.approx([0, point], abs=1e-4)
    assert logged(two, "loss") == pytest.approx([(3 * 2 + 0.5) / 2 / 4, sum(losses) / 4], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "up", "down"),
    [
        ("label", "TRUE", "False"),
        ("Label", "1", "0"),
        ("rating", "+1", "-1"),
        ("Thumbs", " Up", "down"),
        ("user_feedback", "thumbs_up", "Thumbs-Down"),
        ("vote", "👍🏽", "👎"),
    ],
)
def test_labels_are_read_as_logs_hold_them(tmp_path, name, up, down):
    found = prepared(table(tmp_path, name, [up, down, "", down]))
    assert list(found.train["label"]) == [True, False, False]
    assert found.report.dropped == {"no thumb up or down": 1}


def test_a_zero_between_plus_and_minus_one_is_no_vote_and_stars_are_refused(tmp_path):
    assert list(prepared(table(tmp_path, "vote", [1, 0, -1])).train["label"]) == [True, False]
    with pytest.raises(InputError, match="line 2: 'rating' holds ratings from 1 to 5"):
        prepared(table(tmp_path, "rating", [1, 5, 3]))
    with pytest.raises(InputError, match=r"line 3: the label should be true or false.*'meh'"):
        prepared(table(tmp_path, "label", ["up", "meh"]))
    with pytest.raises(InputError, match="expected a 'label' of true and false"):
        prepared([{"prompt": "q", "completion": "a"}])


def test_the_label_is_about_a_conversations_last_answer():
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(["a", "b", "c", "d"])]
    [row] = prepared([{"messages": turns, "label": 0}]).train
    assert (tiny_tokenizer().decode(row["completion_ids"]), row["label"]) == ("d<|im_end|>", False)
    assert "b<|im_end|>" in tiny_tokenizer().decode(row["prompt_ids"])


def test_a_lopsided_set_is_told_the_weights_that_balance_it(tmp_path, tiny_llama):
    job = job_of(tmp_path, tiny_llama, "kto", rows=[row | {"label": n < 6} for n, row in enumerate(thumbs(8))])
    [warning] = checked(job)["it"]["warnings"]
    assert "6 up and 2 down" in warning
    assert "`desirable_weight: 1` and `undesirable_weight: 3`" in warning
    assert checked(job, "stages.it.train.undesirable_weight=3")["it"]["warnings"] == []

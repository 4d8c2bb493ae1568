import math
import shutil
from statistics import fmean

import pytest
import torch

from raytune_ft.config.job import load_job
from raytune_ft.core.errors import InputError
from raytune_ft.data.mcq import McqEncoder
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.evaluation import choices
from raytune_ft.evaluation.choices import choice_terms, question_batch
from raytune_ft.training import teacher as teacher_module
from tests.algorithms.recipes import checked, job_of, questions, trained
from tests.data.tokenizers_for_tests import letters
from tests.jobs import logged, run_here, write_rows
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer


def without_teacher(rows):
    return [{name: value for name, value in row.items() if name != "teacher_probs"} for row in rows]


@torch.no_grad()
def plain_digit_logits(model, tokenizer, row):
    """The logits over the vocabulary after one unpadded prompt, and those of its digits."""
    encoded = McqEncoder(tokenizer, Rendering())(row | {"answer": 0})
    logits = model(torch.tensor([encoded["input_ids"]])).logits[0, -1]
    return logits, logits[encoded["option_ids"]]


def test_rows_with_any_number_of_options_and_with_or_without_a_teacher_share_a_batch():
    rows = [
        {"option_ids": [1, 2], "answer": 1, "teacher_probs": [0.5, 0.5]},
        {"option_ids": [1, 2, 3], "answer": 0, "teacher_probs": None},
        {"option_ids": [1, 2, 3], "answer": 2, "teacher_probs": [0.0, 0.0, 1.0]},
    ]
    logits = torch.tensor([[0.2, 0.1, 0.3, 0.4]] * 3).log().requires_grad_()
    terms = choice_terms(logits, question_batch([row | {"input_ids": [7]} for row in rows]), kd_alpha=0.25)
    # Over their own digits, the first row's student says 1/4, 3/4 and the last row's 1/8, 3/8, 1/2.
    first_kl, last_kl = 0.5 * math.log(2) + 0.5 * math.log(2 / 3), math.log(2)
    expected = [-0.75 * math.log(0.3) + 0.25 * first_kl, -math.log(0.1), -0.75 * math.log(0.4) + 0.25 * last_kl]
    assert terms["loss"].tolist() == pytest.approx(expected, abs=1e-6)
    assert terms["kd_loss"].tolist() == pytest.approx([first_kl, math.nan, last_kl], abs=1e-6, nan_ok=True)
    assert terms["accuracy"].tolist() == [1, 0, 1]
    terms["loss"].sum().backward()
    assert logits.grad.isfinite().all()
    assert logits.grad[1].tolist() == pytest.approx([0.2, -0.9, 0.3, 0.4])


def test_training_and_validation_score_the_same_prompt_with_the_models_soft_cap(tmp_path):
    sizes = {"head_dim": 16, "final_logit_softcapping": 1.0, "initializer_range": 0.3}
    rows = without_teacher(questions(8))
    held_out = write_rows(tmp_path / "held.jsonl", rows[4:])
    saved = str(save_tiny(tmp_path / "model", "gemma2", **sizes))
    folder = trained(tmp_path, saved, "mcq", rows=rows[:4], validation=held_out, kd_alpha=0)
    model, losses, hits = tiny_model("gemma2", **sizes), [], []
    for row in rows:
        logits, digits = plain_digit_logits(model, tiny_tokenizer(), row)
        answer = "ABCD".index(row["answer"])
        losses.append((logits.logsumexp(0) - digits[answer]).item())
        hits.append(digits.argmax().item() == answer)
    before = {"eval.loss": fmean(losses[4:]), "eval.accuracy": fmean(hits[4:])}
    assert folder.result()["before"] == pytest.approx(before)
    assert logged(folder, "loss")[0] == pytest.approx(fmean(losses[:4]))


@pytest.mark.parametrize(("settings", "orders"), [({}, 1), ({"shuffle_options": True}, 4)])
def test_each_epoch_shows_the_options_in_another_order_if_asked(tmp_path, tiny_llama, monkeypatch, settings, orders):
    seen = []
    monkeypatch.setattr(choices, "question_batch", lambda rows: seen.extend(rows) or question_batch(rows))
    [row] = questions(1, start=5)
    trained(tmp_path, tiny_llama, "mcq", rows=[row], validation=None, **settings)
    assert len({row["answer"] for row in seen}) == orders
    for shown in seen:
        assert f"{shown['answer'] + 1}. it is 5" in tiny_tokenizer().decode(shown["input_ids"])
        assert shown["teacher_probs"][shown["answer"]] == pytest.approx(0.775)


def test_a_teacher_with_another_tokenizer_is_asked_once_and_is_part_of_the_key(tmp_path, tiny_llama, monkeypatch):
    teacher = tiny_model(seed=3, initializer_range=0.3)
    teacher.save_pretrained(tmp_path / "teacher")
    letters().save_pretrained(tmp_path / "teacher")
    loads, load_model = [], teacher_module.load_model
    monkeypatch.setattr(teacher_module, "load_model", lambda *given: loads.append(given) or load_model(*given))
    monkeypatch.setattr(teacher_module, "_QUESTIONS_IN_A_FILE", 3)
    rows = without_teacher(questions(8))
    job = job_of(tmp_path, tiny_llama, "mcq", rows=rows, teacher="teacher", validation=None)
    assert not checked(job)["it"]["warnings"]
    folder = run_here(job)["it"]

    by_hand = [
        row | {"teacher_probs": plain_digit_logits(teacher, letters(), row)[1].softmax(0).tolist()} for row in rows
    ]
    file = write_rows(tmp_path / "by-hand.jsonl", by_hand)
    given = run_here(job, "stages.it.teacher=null", f"stages.it.data={file}")["it"]
    assert logged(folder, "kd_loss") == pytest.approx(logged(given, "kd_loss"), abs=1e-4)

    shutil.copytree(tmp_path / "teacher", tmp_path / "moved")
    assert run_here(job, f"stages.it.teacher={tmp_path / 'moved'}")["it"] == folder
    assert run_here(job, "seed=1", "stages.it.kd_alpha=0.9")["it"] != folder
    assert len(loads) == 1
    tiny_model(seed=4).save_pretrained(tmp_path / "teacher")
    assert run_here(job)["it"] != folder
    assert len(loads) == 2


def test_distillation_is_never_quietly_off(tmp_path, tiny_llama):
    job = job_of(tmp_path, tiny_llama, "mcq")
    assert checked(job)["it"]["warnings"] == ["4 of 8 rows have no teacher_probs, and learn from the answer alone"]
    assert checked(job, "stages.it.kd_alpha=0")["it"]["warnings"] == ["kd_alpha is 0, so the teacher_probs are unused"]
    with pytest.raises(InputError, match="no row has teacher_probs"):
        checked(job_of(tmp_path, tiny_llama, "mcq", rows=without_teacher(questions(8))))
    job.write_text(job.read_text().replace("kd_alpha: 0.5", f"teacher: {tiny_llama}"))
    with pytest.raises(InputError, match="needs `kd_alpha`"):
        load_job(job)

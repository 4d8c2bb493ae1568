import math
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file

from raytune_ft.core.errors import InputError
from raytune_ft.evaluation.pairs import answer_logprobs, orpo_terms, pair_batch
from tests.algorithms.recipes import MAMBA, checked, job_of, pairs, plain_logprobs, trained
from tests.jobs import logged, run_here
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer


def test_the_loss_is_the_papers():
    # Mean token probabilities 1/2 and 1/5: odds 1 and 1/4, and -log σ(log 4) = log(5/4).
    # Then 1/5 and 3/4: odds 1/4 and 3, and -log σ(log(1/12)) = log 13.
    counts = torch.tensor([[2, 3], [1, 4]])
    terms = orpo_terms(torch.tensor([[1 / 2, 1 / 5], [1 / 5, 3 / 4]]).log() * counts, counts, lambda_or=0.5)
    assert terms["nll_loss"].tolist() == pytest.approx([math.log(2), math.log(5)])
    assert terms["odds_loss"].tolist() == pytest.approx([math.log(5 / 4), math.log(13)])
    assert terms["loss"].tolist() == pytest.approx([math.log(2 * (5 / 4) ** 0.5), math.log(5 * 13**0.5)])
    assert terms["accuracy"].tolist() == [1, 0]


def test_certain_and_impossible_answers_keep_the_loss_and_its_gradient_finite():
    sums = torch.tensor([[-100.0, 0.0]], requires_grad=True)
    terms = orpo_terms(sums, torch.ones(1, 2), lambda_or=1)
    assert terms["odds_loss"].item() == pytest.approx(33 + math.log(1e6))
    terms["loss"].sum().backward()
    assert sums.grad.tolist() == [[-1, 0]]  # the likelihood term still pulls on the chosen answer


def test_each_answer_token_is_scored_from_the_position_before_it():
    model, pair = tiny_model(), {"prompt_ids": [5, 6, 7], "chosen_ids": [8, 9], "rejected_ids": [10, 11, 12, 13]}
    sums, counts = answer_logprobs(model, pair_batch([pair]))
    assert counts.tolist() == [[2, 4]]
    expected = [sum(plain_logprobs(model, [5, 6, 7], pair[side])) for side in ("chosen_ids", "rejected_ids")]
    assert sums[0].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("family", "lora"), [("llama", None), ("bamba", {"r": 4})])
def test_a_model_without_a_chat_template_starts_at_the_plain_loss_and_learns(tmp_path, family, lora):
    sizes = {"initializer_range": 0.1} | (MAMBA if family == "bamba" else {})
    model, tokenizer = tiny_model(family, **sizes).eval(), tiny_tokenizer(None)
    saved = str(save_tiny(tmp_path / "model", family, chat_template=None, **sizes))
    rows = [row | {"prompt": row["prompt"] + "\n"} for row in pairs(4)]
    folder = trained(tmp_path, saved, "orpo", rows=rows, lambda_or=0.25, lora=lora)

    def probability(row, side):
        answer = [*tokenizer.encode(row[side]), tokenizer.eos_token_id]
        return math.exp(fmean(plain_logprobs(model, tokenizer.encode(row["prompt"]), answer)))

    chances = [(probability(row, "chosen"), probability(row, "rejected")) for row in rows]
    nll = fmean(-math.log(p) for p, _ in chances)
    odds = fmean(math.log(1 + (q / (1 - q)) / (p / (1 - p))) for p, q in chances)
    first = [logged(folder, name)[0] for name in ("nll_loss", "odds_loss", "loss")]
    assert first == pytest.approx([nll, odds, nll + 0.25 * odds], abs=1e-4)
    result = folder.result()
    assert result["metrics"]["eval.loss"] < result["before"]["eval.loss"]
    assert (folder.model / "adapter_config.json").exists() == bool(lora)


def test_lora_that_misses_the_mamba_layers_gets_a_warning(tmp_path):
    job = job_of(tmp_path, str(save_tiny(tmp_path / "model", "bamba", **MAMBA)), "orpo")
    assert not checked(job)["it"]["warnings"]
    [warning] = checked(job, "lora.targets=[q_proj, v_proj, up_proj]")["it"]["warnings"]
    assert warning.endswith("won't learn: BambaMixer")
    with pytest.raises(InputError, match="fused kernels would bypass"):
        checked(job, "lora.targets=[out_proj]")


def test_the_recipes_granite_hybrid_trains_its_mamba_layers(tmp_path):
    sizes = {name: size for name, size in MAMBA.items() if name.startswith("mamba")}
    sizes |= {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "shared_intermediate_size": 64}
    model = save_tiny(tmp_path / "model", "granitemoehybrid", logits_scaling=4.0, **sizes)
    folder = run_here(job_of(tmp_path, str(model), "orpo", train={"activation_checkpointing": True}))["it"]
    adapter = load_file(folder.model / "adapter_model.safetensors")
    assert all(weights.any() for weights in adapter.values())
    assert any("mamba.in_proj" in name for name in adapter)

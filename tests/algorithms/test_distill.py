import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM
from trl import DistillationTrainer
from trl.kernels import chunked_divergence

from raytune_ft.algorithms.distill import DistillStage
from raytune_ft.config.job import load_job
from raytune_ft.core.errors import InputError
from raytune_ft.evaluation import divergence
from raytune_ft.pipeline.store import RunStore
from raytune_ft.pipeline.tasks import plan_tasks
from tests.algorithms.recipes import checked, job_of, stage_of, trained
from tests.jobs import logged, run_here, write_job
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer


@torch.no_grad()
def plain_divergences(student, teacher, prompt, answer, beta=1):
    """Of each token of the answer: one row, no padding, full logits."""
    s, t = (
        model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].softmax(1)
        for model in (student, teacher)
    )

    def kl(p, q):
        return (p * (p / q).log()).sum(1)

    mixed = beta * t + (1 - beta) * s
    return {0: kl(t, s), 1: kl(s, t)}.get(beta, beta * kl(t, mixed) + (1 - beta) * kl(s, mixed)).tolist()


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_the_loss_is_the_mean_divergence_over_the_students_own_tokens(tmp_path, tiny_llama, monkeypatch, beta):
    generate, sampled = DistillationTrainer._generate, []
    monkeypatch.setattr(
        DistillationTrainer, "_generate", lambda *given: sampled.append(generate(*given)) or sampled[-1]
    )
    folder = trained(tmp_path, tiny_llama, "distill", validation=None, train={"max_steps": 1, "beta": beta})
    teacher = AutoModelForCausalLM.from_pretrained(tmp_path / "teacher")
    rows = zip(*sampled[0][:2], strict=True)
    tokens = [each for row in rows for each in plain_divergences(tiny_model(), teacher, *row, beta)]
    assert logged(folder, "loss") == pytest.approx([sum(tokens) / len(tokens)], rel=1e-4)
    assert (folder.result().fast_path, folder.result().fast_path_reason) == (True, None)


def test_the_held_out_divergence_by_hand_also_where_the_logits_are_capped(monkeypatch):
    monkeypatch.setattr(divergence, "_LOGITS_AT_ONCE", 2 * 448)
    student = tiny_model()
    teacher = tiny_model("gemma2", seed=1, head_dim=16, final_logit_softcapping=1.0, initializer_range=0.2)
    prompts, answers = [[5, 6, 7], [8]], [[9, 10], [11, 12, 13, 14, 15]]
    found = divergence.divergences(student, teacher, prompts, answers, 100)
    for row, prompt, answer in zip(found, prompts, answers, strict=True):
        assert row["loss"] == pytest.approx(
            (sum(plain_divergences(student, teacher, prompt, answer)), len(answer)), 1e-4
        )


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_a_teacher_on_the_students_base_shares_it_and_is_at_zero_loss_from_itself(
    tmp_path, tiny_llama, monkeypatch, quantize
):
    make, trainers = DistillStage.trainer, []
    monkeypatch.setattr(DistillStage, "trainer", lambda *given: trainers.append(make(*given)) or trainers[-1])
    once = {"max_steps": 1}
    stages = {
        "taught": stage_of(tmp_path, "sft", validation=None),
        "itself": stage_of(tmp_path, "distill", teacher="taught", train=once),
        "anew": stage_of(tmp_path, "distill", teacher={"stage": "taught"}, lora={"r": 2}, **{"from": "model"}),
        "base": stage_of(tmp_path, "distill", teacher="model", train=once, **{"from": "model"}),
    }
    folders = run_here(write_job(tmp_path, {"path": tiny_llama, "quantize": quantize}, stages))
    for name in ("itself", "base"):
        assert logged(folders[name], "loss") == pytest.approx([0], abs=1e-6)
        assert folders[name].result().before == pytest.approx({"eval.loss": 0, "eval.agreement": 1}, abs=1e-6)
    assert folders["anew"].result().metrics["eval.loss"] < 0.9 * folders["anew"].result().before["eval.loss"]
    for trainer in trainers:
        [teacher] = trainer.teacher_models.values()
        held = {weight.data_ptr() for weight in trainer.model.parameters()}
        assert all((weight.data_ptr() in held) != ("lora_" in name) for name, weight in teacher.named_parameters())


def test_the_key_follows_the_teacher_and_not_its_name(tmp_path, tiny_llama):
    def key(name, *overrides):
        stages = {
            name: stage_of(tmp_path, "sft"),
            "it": stage_of(tmp_path, "distill", teacher=name, **{"from": "model"}),
        }
        return plan_tasks(load_job(write_job(tmp_path, tiny_llama, stages), overrides), RunStore(tmp_path))["it"].key

    assert key("one") == key("other") != key("one", "stages.one.train.max_steps=9")


def test_check_refuses_another_vocabulary_and_a_teacher_that_is_no_earlier_stage(tmp_path, tiny_llama):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<theirs>"])
    tokenizer.save_pretrained(other := save_tiny(tmp_path / "other", vocab_size=449))
    with pytest.raises(InputError, match=r"teacher's vocabulary .* is not the student's .* such as '<theirs>'"):
        checked(job_of(tmp_path, tiny_llama, "distill", teacher=str(other)))
    with pytest.raises(InputError, match=r"teacher: 'later' is not an earlier training stage"):
        checked(job_of(tmp_path, tiny_llama, "distill", teacher={"stage": "later"}))


def test_check_counts_a_teachers_weights_unless_they_are_the_students(tmp_path, tiny_llama):
    job = job_of(tmp_path, tiny_llama, "distill", teacher=tiny_llama)
    shared, apart = (checked(job, *overrides)["it"] for overrides in ([], ["lora=null"]))
    sizes = [report["memory"]["parts_gb"]["teacher"] * 1e9 for report in (shared, apart)]
    assert sizes == pytest.approx([0, 4 * tiny_model().num_parameters()])
    assert "little or nothing to learn" in shared["warnings"][0]


def test_no_tensor_has_the_size_of_vocabulary_times_length(tmp_path, monkeypatch):
    """The teacher pads the vocabulary further, as the larger models of a family do."""
    monkeypatch.setattr(chunked_divergence, "VOCAB_CHUNK_SIZE", 512)
    monkeypatch.setattr(divergence, "_LOGITS_AT_ONCE", 4 * 4096)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    student = save_tiny(tmp_path / "student", vocab_size=4096, **sizes)
    teacher = save_tiny(tmp_path / "larger", seed=1, vocab_size=4100, **sizes)
    largest = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            made = function(*args, **kwargs or {})
            largest.append(made.numel() if torch.is_tensor(made) else 0)
            return made

    def watched(function):
        def call(*arguments, **options):
            with Watching():
                return function(*arguments, **options)

        return call

    monkeypatch.setattr(divergence, "divergences", watched(divergence.divergences))
    monkeypatch.setattr(DistillationTrainer, "compute_loss", watched(DistillationTrainer.compute_loss))
    train = {"max_steps": 1, "max_completion_length": 24}
    folder = trained(tmp_path, str(student), "distill", teacher=str(teacher), train=train)
    assert logged(folder, "completions/mean_length") == [24]
    assert max(largest) <= 4096 * 16 < 4096 * 24  # the head itself

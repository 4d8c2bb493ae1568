"""Ways of loading a model and of training it, each through a whole stage."""

import importlib.util
import json
import math

import pytest
import torch
from safetensors.torch import load_file

from raytune_ft.core.errors import InputError
from raytune_ft.core.files import read_rows
from raytune_ft.models.devices import Device
from raytune_ft.models.loading import load_model
from raytune_ft.stage.model_settings import ModelSpec
from tests.algorithms.recipes import checked, job_of, scored, stage_of, trained
from tests.jobs import logged, run_here, write_job, write_rows
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer


def learned(folder):
    return folder.result()["metrics"]["eval.loss"] < folder.result()["before"]["eval.loss"]


def test_a_model_saved_in_nf4_trains_as_one_quantised_on_loading(tmp_path, tiny_llama):
    load_model(ModelSpec(path=tiny_llama, quantize="nf4"), Device("cpu")).save_pretrained(tmp_path / "nf4")
    tiny_tokenizer().save_pretrained(tmp_path / "nf4")
    plain = trained(tmp_path, tiny_llama, "mcq")
    on_loading = trained(tmp_path, {"path": tiny_llama, "quantize": "nf4"}, "mcq")
    saved = trained(tmp_path, "nf4", "mcq")
    assert logged(saved, "loss") == pytest.approx(logged(on_loading, "loss"), abs=1e-5)
    assert logged(saved, "loss") != pytest.approx(logged(plain, "loss"), abs=1e-5)
    assert learned(saved)
    with pytest.raises(InputError, match="quantised weights can't be trained"):
        checked(job_of(tmp_path, "nf4", "mcq", lora=None))


def test_a_bare_tokenizer_and_a_chat_template_are_used_and_saved(tmp_path):
    tiny_model().save_pretrained(tmp_path / "weights")
    tiny_tokenizer().backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    (tmp_path / "chat.jinja").write_text(template + "{% if add_generation_prompt %}[assistant]{% endif %}")
    job = job_of(tmp_path, {"path": "weights", "tokenizer": "tokenizer.json", "chat_template": "chat.jinja"}, "sft")
    sample = checked(job)["it"]["samples"][0]
    assert sample["text"] == "[user]Question: what is 0 and 0?<|im_end|>[assistant]0<|im_end|>"
    folder = run_here(job)["it"]
    again = scored(folder, tmp_path / "sft-held-out.jsonl")
    assert again["loss"] == pytest.approx(folder.result()["metrics"]["eval.loss"])


@pytest.mark.parametrize("shape", ["linear", "cosine"])
def test_a_schedule_warms_up_and_then_falls_to_its_floor(tmp_path, tiny_llama, shape):
    train = {"max_steps": 6, "warmup_steps": 2, "lr_scheduler_type": shape, "lr_scheduler_kwargs": {"min_lr_rate": 0.1}}
    folder = trained(tmp_path, tiny_llama, "orpo", validation=None, train=train | {"batch_size": 1})
    left = [1 - n / 4 if shape == "linear" else (1 + math.cos(math.pi * n / 4)) / 2 for n in range(4)]
    assert logged(folder, "learning_rate") == pytest.approx([0, 0.005, *(0.001 + 0.009 * share for share in left)])


@pytest.mark.parametrize("optim", ["adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit", "lion_8bit", "adafactor"])
def test_other_optimizers_train_on_a_cpu(tmp_path, tiny_llama, optim):
    folder = trained(tmp_path, tiny_llama, "sft", lora=None, train={"optim": optim, "learning_rate": 1e-3})
    assert learned(folder)


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_8bit"])
def test_bf16_weights_follow_steps_that_rounding_to_the_nearest_would_lose(tmp_path, tiny_llama, optim):
    # Adam's first step is the learning rate. The norms' weights are 1, whose bf16 neighbours are 0.004 and 0.008 away.
    train = {"optim": optim, "max_steps": 1, "learning_rate": 1e-3}
    folder = trained(tmp_path, {"path": tiny_llama, "dtype": "bf16"}, "sft", lora=None, validation=None, train=train)
    after = load_file(folder.model / "model.safetensors")
    norms = torch.cat([weights for name, weights in after.items() if "norm" in name])
    assert norms.dtype == torch.bfloat16
    assert (norms.float() - 1).abs().mean().item() == pytest.approx(1e-3, rel=0.35)


def test_an_optimizer_that_cannot_round_stochastically_gets_a_warning(tmp_path, tiny_llama):
    job = job_of(tmp_path, {"path": tiny_llama, "dtype": "bf16"}, "sft", lora=None, train={"optim": "adafactor"})
    assert "loses small updates" in checked(job)["it"]["warnings"][0]


@pytest.mark.parametrize("kind", ["cpt", "mcq"])
def test_a_compiled_model_learns_the_same(tmp_path, kind):
    job = job_of(tmp_path, str(save_tiny(tmp_path / "model", num_hidden_layers=1)), kind, lora=None)
    plain = run_here(job)["it"]
    options = [f"stages.it.train.{option}" for option in ("torch_compile=true", "torch_compile_backend=eager")]
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    compiled = run_here(job, *options, out=tmp_path / "compiled")["it"]
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    assert logged(compiled, "loss") == pytest.approx(logged(plain, "loss"), abs=1e-4)
    assert load_file(compiled.model / "model.safetensors").keys() == load_file(plain.model / "model.safetensors").keys()


@pytest.mark.parametrize(
    ("package", "train", "message"),
    [
        ("liger_kernel", {"use_liger_kernel": True}, r"pip install .*'liger-kernel>="),
        ("torchao", {"optim": "adamw_torch_8bit"}, r"train\.optim.*torchao"),
    ],
)
def test_a_missing_package_is_named_before_training(tmp_path, tiny_llama, package, train, message):
    if importlib.util.find_spec(package):
        pytest.skip(f"{package} is installed")
    with pytest.raises(InputError, match=message):
        checked(job_of(tmp_path, tiny_llama, "cpt", train=train))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_gpu_memory_cap_holds():
    Device("cuda").cap_memory(1)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2 * 10**9, dtype=torch.uint8, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_grouping_by_length_puts_like_rows_together_and_loses_none(tmp_path, tiny_llama):
    rows = [{"prompt": f"{n}:", "completion": "x" * (40 if n % 2 else 1)} for n in range(10, 26)]
    train = {"max_steps": None, "num_train_epochs": 1, "group_by_length": True}
    folder = trained(tmp_path, tiny_llama, "sft", rows=rows, chat=False, validation=None, train=train)
    seen = logged(folder, "tokens")
    short, also_short, long, also_long = sorted(b - a for a, b in zip([0, *seen], seen, strict=False))
    assert (also_short, long, also_long) == (short, short + 4 * 39, short + 4 * 39)


def test_a_stage_that_reaches_its_time_limit_is_done_and_says_so(tmp_path, tiny_llama):
    folder = trained(tmp_path, tiny_llama, "mcq", train={"max_steps": 50, "max_minutes": 1e-9})
    assert folder.result()["warnings"] == ["it ended at its time limit, after 1 of 50 steps"]
    assert [row["step"] for row in read_rows(folder.evaluations)] == [0, 1]


def test_keep_best_is_refused_for_a_finished_stage_only_where_a_better_model_was_lost(tmp_path, tiny_llama):
    job, on = job_of(tmp_path, tiny_llama, "sft"), "stages.it.keep_best=true"
    folder = run_here(job)["it"]
    assert run_here(job, on)["it"] == folder  # its last model is its best
    start, middle, end = read_rows(folder.evaluations)
    write_rows(folder.evaluations, [start, middle | {"eval.loss": 0.5}, end])
    with pytest.raises(InputError, match=r"keep_best=true.*\(step 2, loss 0.5\) was not kept.*`keep_best: false`"):
        run_here(job, on)
    assert run_here(job)["it"] == folder


def test_a_saved_model_records_its_origin_and_the_log_what_a_step_cost(tmp_path, tiny_llama):
    stages = {"cpt": stage_of(tmp_path, "cpt", lora=None), "mcq": stage_of(tmp_path, "mcq")}
    first, second = run_here(write_job(tmp_path, tiny_llama, stages)).values()
    origin = json.loads((second.model / "origin.json").read_text())
    assert origin["source"]["path"] == tiny_llama
    assert [(parent["kind"], parent["key"]) for parent in origin["parents"]] == [("cpt", first.result()["key"])]
    assert origin["stage"]["settings"]["kd_alpha"] == 0.5
    assert origin["tokens"] == logged(first, "tokens")[-1] + logged(second, "tokens")[-1]
    assert origin["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    for name in ("loss", "ce_loss", "kd_loss", "learning_rate", "grad_norm", "tokens_per_second", "memory_gb"):
        assert second.last_step()[name] > 0

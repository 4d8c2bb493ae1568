"""Today's open models, as their publishers ship them: through `check`, SFT, GRPO, a merge and GGUF."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from raytune_ft.core.errors import InputError
from raytune_ft.core.files import read_json
from raytune_ft.models.devices import Device
from raytune_ft.models.loading import load_model
from raytune_ft.models.merging import merge_to_folder
from raytune_ft.stage.model_settings import ModelSpec
from tests.algorithms.recipes import checked, job_of, prompts, stage_of, trained
from tests.families import FAMILIES, quantise, save_family
from tests.jobs import logged, run_here, write_job, write_rows

ONCE = {"validation": None, "train": {"max_steps": 1}}
WITH_GGUF = ("llama3", "qwen3")
WITH_EXPERTS = ("granite4", "gpt_oss", "qwen3_moe")
IDS = torch.arange(20, 32)[None]


def assert_merges_exactly(adapter, to, publishers_class):
    spec = ModelSpec(path=str(adapter))
    merge_to_folder(spec, to, "float32")
    merged, found = getattr(transformers, publishers_class).from_pretrained(to, output_loading_info=True)
    assert not (found["missing_keys"] or found["unexpected_keys"])  # a vision tower is still there
    with torch.no_grad():
        adapted = load_model(spec, Device("cpu"))
        expected = adapted(input_ids=IDS).logits
        torch.testing.assert_close(merged(input_ids=IDS).logits, expected, atol=1e-4, rtol=1e-4)
        with adapted.disable_adapter():
            assert (adapted(input_ids=IDS).logits - expected).abs().max() > 1e-3


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_is_checked_trained_and_merged_with_default_lora(tmp_path, name):
    (tmp_path / "rewards.py").write_text("def size(completions, **_):\n    return [len(c) for c in completions]")
    train = {"max_steps": 1, "batch_size": 4, "num_generations": 4, "max_completion_length": 3, "beta": 0.1}
    data = write_rows(tmp_path / "prompts.jsonl", prompts(1))
    stages = {
        "sft": stage_of(tmp_path, "sft", **ONCE),
        "rl": {"kind": "grpo", "data": data, "rewards": {"size": "rewards.py:size"}, "train": train},
    }
    job = write_job(tmp_path, str(save_family(tmp_path / "model", name)), stages)
    about_lora = [warning for warning in checked(job)["rl"]["warnings"] if "adapter" in warning or "LoRA" in warning]
    assert [warning.startswith("the experts, ") for warning in about_lora] == [True] * (name in WITH_EXPERTS)
    run = run_here(job)
    assert logged(run["rl"], "grad_norm")[0] > 0
    assert not run["rl"].merged_start.exists()
    # Half of an adapter starts at zero, and stays so in a layer that no text passes through.
    assert all(weight.any() for weight in load_file(run["rl"].model / "adapter_model.safetensors").values())
    assert_merges_exactly(run["rl"].model, tmp_path / "merged", FAMILIES[name].architecture)


@pytest.mark.parametrize("name", FAMILIES)
def test_gguf_is_verified_or_refused_before_training(tmp_path, name):
    stages = {"sft": stage_of(tmp_path, "sft", **ONCE), "ship": {"kind": "export", "gguf": "f32", "verify_prompts": 1}}
    job = write_job(tmp_path, str(save_family(tmp_path / "model", name)), stages)
    if name not in WITH_GGUF:
        with pytest.raises(InputError, match=r"stage ship: .* can't be written as GGUF: its architecture is"):
            checked(write_job(tmp_path, str(tmp_path / "model"), {"ship": stages["ship"]}))
    elif shutil.which("llama-server"):
        assert run_here(job)["ship"].result().verification == "verified"
    else:
        pytest.skip("needs llama.cpp")


@pytest.mark.parametrize(("name", "method"), [("gpt_oss", "mxfp4"), ("mistral3", "fp8")])
def test_a_publishers_quantised_checkpoint_is_trained_and_merged(tmp_path, name, method):
    model = str(quantise(save_family(tmp_path / "model", name), method))
    job = write_job(tmp_path, model, {"sft": stage_of(tmp_path, "sft", **ONCE), "ship": {"kind": "export"}})
    assert f"{method} weights can't be trained through" in checked(job)["sft"]["warnings"][0]
    with pytest.raises(InputError, match=f"is stored in {method}"):
        checked(job, "model.quantize=nf4")
    run = run_here(job)
    assert run["ship"].result().verified
    assert_merges_exactly(run["sft"].model, tmp_path / "merged", FAMILIES[name].architecture)


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("qwen3_moe", {"targets": ["q_proj", "experts"]}),
        ("qwen3_5", {"dora": True}),
        ("gemma4", {"targets": ["q_proj"], "dora": True}),
    ],
)
def test_adapters_that_peft_merges_leave_the_publishers_shape_too(tmp_path, name, lora):
    folder = trained(tmp_path, str(save_family(tmp_path / "model", name)), "sft", lora=lora | {"r": 2}, **ONCE)
    assert bool(read_json(folder.model / "adapter_config.json")["target_parameters"]) == (name == "qwen3_moe")
    assert_merges_exactly(folder.model, tmp_path / "merged", FAMILIES[name].architecture)


def test_the_attention_setting_reaches_the_model_and_leaves_the_key_alone(tmp_path, tiny_llama):
    assert (
        load_model(ModelSpec(path=tiny_llama, attention="eager"), Device("cpu")).config._attn_implementation == "eager"
    )
    job = job_of(tmp_path, tiny_llama, "sft", **ONCE)
    assert run_here(job, "model.attention=eager")["it"] == run_here(job)["it"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.attention=spda"], "model.attention: .*spda"),
        (["model.attention=flash_attention_2"], "needs a CUDA GPU"),
        (["resources.device=mps", "stages.it.train.optim=adamw_8bit"], "unsafe on MPS"),
        (["resources.device=mps", "lora=null", "model.dtype=bf16"], "unsafe on MPS"),
        (["lora.targets=experts"], "has no stacked 'experts'"),
    ],
)
def test_what_the_model_or_device_cannot_do_is_refused(tmp_path, tiny_llama, overrides, message):
    with pytest.raises(InputError, match=message):
        checked(job_of(tmp_path, tiny_llama, "sft"), "resources.device=cpu", *overrides)


def test_a_gpu_without_bf16_trains_no_bf16_weights(tiny_llama, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    with pytest.raises(InputError, match="this GPU has no bf16"):
        load_model(ModelSpec(path=tiny_llama, dtype="bfloat16"), Device("cuda"), trainable=True)

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from gguf import GGUFReader
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from raytune_ft.cli.main import main
from raytune_ft.core.errors import InputError, Interrupted, RunError
from raytune_ft.core.files import write_json
from raytune_ft.data.chat import render_prompt
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.export.gguf import architectures, vocabulary, writer
from raytune_ft.export.stage import ExportStage
from raytune_ft.models import merging
from raytune_ft.models.devices import Device
from raytune_ft.models.loading import load_model
from raytune_ft.models.tokenizers import load_tokenizer
from raytune_ft.pipeline.model_lookup import find_model
from raytune_ft.stage.base import StageContext, StageTask
from raytune_ft.stage.folder import StageFolder
from raytune_ft.stage.model_settings import Lora, ModelSpec
from raytune_ft.stage.origin import write_origin
from raytune_ft.training.merged_start import merge_warnings, merged_start
from tests.jobs import run_here, sums, write_job, write_rows
from tests.llama_cpp import FAMILIES, edit_json, needs_llama_cpp, save_family
from tests.tiny import CHATML, save_tiny

CHAT = [{"role": "user", "content": "the quick brown fox"}]


def context_for(model, tmp_path, **changes):
    spec = model if isinstance(model, ModelSpec) else ModelSpec(path=str(model))
    task = StageTask("ship", "key", StageFolder(tmp_path / "ship"), spec, spec, fast=False)
    return StageContext(task, None, None, **changes)


def export(model, tmp_path, **settings):
    context = context_for(model, tmp_path)
    ExportStage(**{"verify_prompts": 1} | settings).run_and_record(context)
    return context.task.folder.result()


def train(base, folder, quantize=None, size=0.05, **settings):
    """An adapter folder as a training stage leaves it."""
    spec = ModelSpec(path=str(base), quantize=quantize)
    torch.manual_seed(0)
    model = get_peft_model(load_model(spec, Device("cpu")), LoraConfig(r=4, target_modules="all-linear"))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=size)
    model.save_pretrained(folder)
    tokenizer = load_tokenizer(spec)
    tokenizer.save_pretrained(folder)
    ids = render_prompt(tokenizer, CHAT, Rendering(**settings))
    write_json(folder / "prompts.json", {"held_out": True, "prompts": [{"ids": ids, "messages": None}]})
    settings |= {"data": [{"path": "/home/someone/incidents.jsonl"}], "train": {"learning_rate": 0.0002}}
    stage = {"name": "warm|up", "kind": "sft", "key": "k", "settings": settings, "tokens": 900, "steps": 3}
    metrics = {"eval.loss": 0.25, "grad_norm": 7.0}
    write_origin(folder, {"source": spec.model_dump(), "parents": [], "stage": stage, "metrics": metrics})
    return spec.model_copy(update={"path": str(folder)})


def in_bfloat16(folder):
    """As models are published: their weights lie on the grid, and a small change rounds back to it."""
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def share_of_change(*models):
    """How much of the change in the logits from the third model to the second the first one has."""
    specs = [model if isinstance(model, ModelSpec) else ModelSpec(path=str(model)) for model in models]
    loaded = [load_model(spec.model_copy(update={"dtype": "auto"}), Device("cpu")) for spec in specs]
    other, trained, base = (model(input_ids=torch.arange(3, 200)[None]).logits.flatten() for model in loaded)
    return ((other - base) @ (trained - base) / (trained - base).square().sum()).item()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="module")
def adapter(base):
    return train(base, base.with_name("adapter"))


@pytest.fixture
def without_llama_cpp(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))


def test_without_llama_cpp_every_file_is_written_and_the_result_says_not_verified(adapter, tmp_path, without_llama_cpp):
    [warning] = ExportStage(gguf="q8_0").check(context_for(adapter, tmp_path))["warnings"]
    assert "not verified" in warning and "llama-server" in warning
    result = export(adapter, tmp_path, gguf="Q8_0")
    assert not result["verified"] and result["verification"].startswith("not verified")
    assert result["metrics"]["merged_kl"] < 1e-3 < 0.1 < result["metrics"]["adapter_kl"]

    folder = tmp_path / "ship/export"
    assert {weight.dtype for weight in load_file(folder / "merged/model.safetensors").values()} == {torch.bfloat16}
    assert AutoTokenizer.from_pretrained(result["model"]).chat_template == load_tokenizer(adapter).chat_template
    assert GenerationConfig.from_pretrained(result["model"]).eos_token_id == [2]
    assert load_model(ModelSpec(path=result["adapter"]), Device("cpu")).peft_config["default"].r == 4
    assert not list(folder.rglob("prompts.json"))
    types = {tensor.name: tensor.tensor_type.name for tensor in GGUFReader(result["gguf"]).tensors}
    assert (types["blk.0.attn_q.weight"], types["output_norm.weight"]) == ("Q8_0", "F32")
    assert "output.weight" not in types  # tied
    assert (folder / "Modelfile").read_text().startswith("FROM ./tiny-warm_up-Q8_0.gguf\n")

    card = (folder / "README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["pipeline_tag"] == "text-generation"
    facts = ["| warm\\|up | sft | 3 | 900 |", "path: incidents.jsonl", "learning_rate: 0.0002", "| eval.loss | 0.25 |"]
    assert [fact for fact in [*facts, "1 held-out prompts", "not verified"] if fact not in card] == []
    assert "grad_norm" not in card and "someone" not in card and str(tmp_path.parent) not in card


@needs_llama_cpp
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_runs_in_llama_cpp_as_in_transformers(tmp_path, family):
    result = export(save_family(tmp_path / "model", family), tmp_path, gguf="f16")
    assert result["verified"] and result["warnings"] == []
    assert result["metrics"]["gguf_kl"] < 5e-5
    assert [result["metrics"][f"gguf_{name}"] for name in ("top1", "same_tokens", "same_template", "stops")] == [1] * 4


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}}),
        ("smollm2", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}, "attention_bias": True}),
    ],
)
def test_other_scalings_of_rope_run_too(tmp_path, family, changes):
    result = export(save_family(tmp_path / "model", family, **changes), tmp_path, gguf="f16")
    assert result["metrics"]["gguf_kl"] < 5e-5


@needs_llama_cpp
@pytest.mark.parametrize(("kind", "tensor_type"), [("bf16", "BF16"), ("q8_0", "Q8_0"), ("q4_k_m", "Q4_K")])
def test_each_kind_of_file_passes(tmp_path, kind, tensor_type):
    model = save_family(tmp_path / "model", hidden_size=256, num_hidden_layers=1, initializer_range=0.04)
    result = export(model, tmp_path, gguf=kind)
    assert result["verified"]
    assert tensor_type in {tensor.tensor_type.name for tensor in GGUFReader(result["gguf"]).tensors}
    assert len(list(tmp_path.rglob("*.gguf"))) == 1


def other_template(monkeypatch):
    write = writer.gguf.GGUFWriter.add_chat_template
    monkeypatch.setattr(writer.gguf.GGUFWriter, "add_chat_template", lambda self, _: write(self, CHATML))


def other_layout(monkeypatch):
    monkeypatch.setattr(architectures, "_interleave", lambda tensor, *_: tensor)


def other_splitter(monkeypatch):
    monkeypatch.setattr(vocabulary, "_splitter", lambda _: "qwen2")


def a_stop_token_lost(monkeypatch):
    monkeypatch.setattr(writer.gguf.GGUFWriter, "add_eom_token_id", lambda *_: None)


def nothing_merged(monkeypatch):
    monkeypatch.setattr(merging, "_changed", lambda matrix, *_: matrix)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (other_template, "chat template gives other prompts"),
        (other_layout, "the f16 file strays from the merged model"),
        (other_splitter, "cuts text into other tokens"),
        (a_stop_token_lost, r"does not stop at the end of an answer: '<\|reserved_4\|>'"),
    ],
)
def test_a_faulty_file_fails_the_stage_and_is_kept(tmp_path, monkeypatch, fault, message):
    model = save_family(tmp_path / "model", "llama3")
    fault(monkeypatch)
    with pytest.raises(RunError, match=message):
        export(model, tmp_path, gguf="f16")
    assert StageFolder(tmp_path / "ship").result() is None
    assert (tmp_path / "ship/export/model-F16.gguf").is_file()
    assert "Result: failed" in (tmp_path / "ship/export/README.md").read_text()


@needs_llama_cpp
@pytest.mark.parametrize(
    ("fault", "message"),
    [(other_template, "gives other prompts"), (other_splitter, "other tokens"), (a_stop_token_lost, "does not stop")],
)
def test_check_tries_the_tokenizer_and_template_in_llama_cpp_without_weights(tmp_path, monkeypatch, fault, message):
    model = save_family(tmp_path / "model", "llama3")
    (model / "model.safetensors").unlink()
    fault(monkeypatch)
    with pytest.raises(InputError, match=f"would fail its verification: .*{message}"):
        ExportStage(gguf="f16").check(context_for(model, tmp_path))
    [warning] = ExportStage(gguf="f16", verify="warn").check(context_for(model, tmp_path))["warnings"]
    assert message in warning


def test_a_faulty_merge_fails_unless_told_to_warn(adapter, tmp_path, monkeypatch):
    nothing_merged(monkeypatch)
    with pytest.raises(RunError, match="merged model strays"):
        export(adapter, tmp_path)
    result = export(adapter, tmp_path, verify="warn")
    assert not result["verified"] and "merged model strays" in result["warnings"][0]
    assert export(adapter, tmp_path, verify=False)["verification"] == "not verified: verification is off"


def test_a_failed_export_is_exit_1(adapter, tmp_path, monkeypatch):
    nothing_merged(monkeypatch)
    monkeypatch.setattr("sys.argv", ["raytune-ft", "export", adapter.path, "--out", str(tmp_path / "out")])
    with pytest.raises(SystemExit) as ended:
        main()
    assert ended.value.code == 1
    assert "merged model strays" in (tmp_path / "out/verification.json").read_text()


@pytest.mark.parametrize(("size", "dtype"), [(0.05, "bfloat16"), (2e-3, "float16"), (2e-5, "float32")])
def test_the_default_dtype_keeps_what_was_learned(tmp_path, size, dtype):
    base = in_bfloat16(save_family(tmp_path / "base"))
    trained = train(base, tmp_path / "adapter", size=size)
    result = export(trained, tmp_path)
    assert (result["dtype"], result["verified"], result["warnings"]) == (dtype, True, [])
    assert share_of_change(result["model"], trained, base) == pytest.approx(1, abs=0.05)
    assert result["metrics"]["merged_kept"] == pytest.approx(1, abs=0.05)
    if dtype != "bfloat16":
        assert export(trained, tmp_path, verify="off")["dtype"] == "float32"


def test_a_dtype_that_loses_what_was_learned_fails(tmp_path, without_llama_cpp):
    slight = train(in_bfloat16(save_family(tmp_path / "base")), tmp_path / "slight", size=2e-5)
    with pytest.raises(RunError, match=r"merged model loses what was learned.*`dtype: auto`"):
        export(slight, tmp_path, dtype="bf16")
    with pytest.raises(RunError, match=r"bf16 file loses what was learned.*`gguf: f32`"):
        export(slight, tmp_path, gguf="bf16")


@needs_llama_cpp
def test_a_gguf_file_is_verified_only_where_it_shows_what_was_learned(tmp_path):
    slight = train(in_bfloat16(save_family(tmp_path / "base")), tmp_path / "slight", size=3e-4)
    rounded = export(slight, tmp_path, gguf="q8_0", verify="warn")
    assert not rounded["verified"] and "the q8_0 file" in rounded["verification"]
    assert export(slight, tmp_path, gguf="f32")["verified"]


def test_a_model_that_overflows_float16_is_not_shipped_in_it(tmp_path):
    base = save_family(tmp_path / "base")
    weights = load_file(base / "model.safetensors")
    weights["model.layers.1.mlp.down_proj.weight"] *= 3e4
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    trained = train(in_bfloat16(base), tmp_path / "adapter", size=5)
    with pytest.raises(RunError, match="overflows in float16"):
        export(trained, tmp_path, dtype="fp16")


def test_a_fully_trained_model_is_held_to_the_same_test(tmp_path):
    base = in_bfloat16(save_tiny(tmp_path / "base"))
    stage = {"kind": "sft", "data": write_rows(tmp_path / "rows.jsonl", sums(4)), "validation": None}
    stages = {"s": stage | {"train": {"max_steps": 1, "learning_rate": 2e-6}}, "ship": {"kind": "export"}}
    folders = run_here(write_job(tmp_path, str(base), stages, lora=None))
    result = folders["ship"].result()
    assert result["verified"] and result["metrics"]["merged_kept"] == pytest.approx(1, abs=0.05)
    assert share_of_change(result["model"], folders["s"].model, base) == pytest.approx(1, abs=0.05)
    card = Path(result["card"]).read_text()
    assert "held nothing out" in card and "grad_norm" not in card


@pytest.mark.parametrize("loading", [{"dtype": "bfloat16"}, {"quantize": "nf4"}])
def test_a_merge_between_stages_keeps_what_the_first_one_learned(tmp_path, loading):
    base = in_bfloat16(save_tiny(tmp_path / "base"))
    stage = {"kind": "sft", "data": write_rows(tmp_path / "rows.jsonl", sums(4)), "validation": None}
    stages = {
        name: stage | {"lora": {"r": rank}, "train": {"max_steps": 1, "learning_rate": rate}}
        for name, rank, rate in (("first", 4, 1e-5), ("second", 2, 1e-9), ("third", 3, 1e-9))
    }
    folders = run_here(write_job(tmp_path, {"path": str(base), **loading}, stages))
    first, last = (find_model(str(folders[name].model)) for name in ("first", "third"))
    assert share_of_change(last, first, ModelSpec(path=str(base), **loading)) == pytest.approx(1, abs=0.05)
    assert "this stage's base is" in merge_warnings(SimpleNamespace(folder=folders["second"]))[0]


def test_in_16_bit_arithmetic_the_weights_decide(tmp_path):
    base = in_bfloat16(save_family(tmp_path / "base"))
    slight = train(base, tmp_path / "slight", size=2e-5).model_copy(update={"dtype": "bfloat16"})
    result = export(slight, tmp_path)
    assert (result["dtype"], result["verified"], "merged_kept" in result["metrics"]) == ("float32", True, False)
    with pytest.raises(RunError, match=r"bfloat16 keeps \d% of the change in the weights"):
        export(slight, tmp_path, dtype="bf16")
    task, stage = context_for(slight, tmp_path).task, SimpleNamespace(lora=Lora(r=2))
    with pytest.raises(RunError, match=r"would keep \d% of what it learned. Give this stage that adapter's `lora:`"):
        merged_start(stage, task, load_tokenizer(slight), Device("cuda"))
    assert not task.folder.merged_start.exists()


def test_a_qlora_export_says_which_weights_it_holds(base, tmp_path):
    qlora, kl = train(base, tmp_path / "qlora", "nf4"), {}
    for choice, word in (("dequantized", "dequantised"), ("original", "original")):
        kl[choice] = export(qlora, tmp_path, qlora_base=choice, verify="warn")["metrics"]["merged_kl"]
        assert f"merged into the {word} weights" in (tmp_path / "ship/export/README.md").read_text()
    assert 10 * kl["dequantized"] < kl["original"]


@pytest.mark.parametrize("llama_cpp", [False, pytest.param(True, marks=needs_llama_cpp)])
@pytest.mark.parametrize(
    ("template", "settings"),
    [
        (None, {}),
        (CHATML + "{% if enable_thinking is false %}<think></think>{% endif %}", {"enable_thinking": False}),
    ],
)
def test_the_template_that_ships_writes_the_prompts_of_training(tmp_path, template, settings, llama_cpp):
    base = save_tiny(tmp_path / "base", chat_template=template)
    trained = train(base, tmp_path / "adapter", template_options=settings)
    result = export(trained, tmp_path, gguf="f16" if llama_cpp else None)
    shipped = AutoTokenizer.from_pretrained(result["model"]).apply_chat_template(CHAT, add_generation_prompt=True)
    assert shipped["input_ids"] == json.loads((trained.folder / "prompts.json").read_text())["prompts"][0]["ids"]
    assert result["verified"]


def test_the_token_that_ends_a_turn_is_added_to_the_generation_config(tmp_path):
    model = save_family(tmp_path / "model", eos_token_id=0)
    edit_json(model / "tokenizer_config.json", eos_token="<|endoftext|>")
    assert GenerationConfig.from_pretrained(export(model, tmp_path, verify="off")["model"]).eos_token_id == [0, 2]


@pytest.mark.parametrize("phase", ["merging", "writing GGUF", "verifying the merged model"])
def test_an_interrupted_export_leaves_nothing(adapter, tmp_path, phase):
    folder = StageFolder(tmp_path / "ship")
    (folder.path / ".export.0123abcd.partial").mkdir(parents=True)  # from a process that was killed
    context = context_for(adapter, tmp_path, stop_requested=lambda: folder.progress()["phase"] == phase)
    with pytest.raises(Interrupted):
        ExportStage(gguf="f16").run_and_record(context)
    assert [file.name for file in folder.path.iterdir()] == ["progress.json"]


@pytest.mark.parametrize(
    ("family", "changes", "settings", "message"),
    [
        ("llama", {}, {"gguf": "q4_k_m"}, "q4_k_m needs llama-quantize, which is not on PATH"),
        ("llama", {}, {"gguf": "q4_k_m", "llama_cpp": "nowhere"}, "not in .*nowhere"),
        ("gpt2", {}, {"gguf": "f16"}, "its architecture is gpt2.*`converter`"),
        ("gpt2", {}, {"gguf": "f16", "converter": "lost.py"}, "no such file"),
        ("llama", {"hidden_act": "gelu"}, {"gguf": "f16"}, "its hidden_act is 'gelu'"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, {}, "quantised with gptq"),
    ],
)
def test_check_finds_what_would_stop_the_export(tmp_path, without_llama_cpp, family, changes, settings, message):
    model = save_tiny(tmp_path / "model", family)
    edit_json(model / "config.json", **changes)
    (model / "model.safetensors").unlink()
    with pytest.raises(InputError, match=message):
        ExportStage(**settings).check(context_for(model, tmp_path))


def converter(tmp_path, listed, work):
    script = tmp_path / "convert_hf_to_gguf.py"
    script.write_text(
        f"import sys\nif '--print-supported-models' in sys.argv:\n    print('  - {listed}', file=sys.stderr)\n"
        f"else:\n    {work}\n"
    )
    return script


def test_other_architectures_go_through_the_converter(tmp_path, without_llama_cpp):
    model = save_tiny(tmp_path / "model", "gpt2")
    work = "open(sys.argv[3], 'w').write('GGUF ' + ' '.join([sys.argv[1][-6:], sys.argv[2], *sys.argv[4:]]))"
    result = export(model, tmp_path, gguf="q8_0", converter=converter(tmp_path, "GPT2LMHeadModel", work))
    assert (tmp_path / result["gguf"]).read_text() == "GGUF merged --outfile --outtype q8_0"
    with pytest.raises(InputError, match="does not list GPT2LMHeadModel"):
        export(model, tmp_path, gguf="q8_0", converter=converter(tmp_path, "LlamaForCausalLM", work))
    for work, message in (("sys.exit('no vocabulary')", "status 1:\n  no vocabulary"), ("pass", "wrote no GGUF")):
        with pytest.raises(RunError, match=message):
            export(model, tmp_path / "failed", gguf="q8_0", converter=converter(tmp_path, "GPT2LMHeadModel", work))
        assert not (tmp_path / "failed/ship/export").exists()


def test_a_named_converter_is_used_for_any_model(base, tmp_path, without_llama_cpp):
    script = converter(tmp_path, "LlamaForCausalLM", "open(sys.argv[3], 'w').write('GGUF converted')")
    assert Path(export(base, tmp_path, gguf="f16", converter=script)["gguf"]).read_text() == "GGUF converted"


def test_where_the_tools_lie_is_not_part_of_the_key():
    plain = ExportStage(gguf="q8_0")
    assert ExportStage(gguf="Q8_0", llama_cpp="a").identity(1) == plain.identity(1)
    one, other = (ExportStage(gguf="q8_0", converter=script).identity(1) for script in ("a.py", "b.py"))
    assert one == other != plain.identity(1)
    assert ExportStage(gguf="f16").identity(1) != plain.identity(1)

"""DoRA, rsLoRA, modules trained in full and new tokens: on the fast path, from stage to stage, and exported."""

import math
import shutil

import pytest
import torch
from gguf import GGUFReader
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from raytune_ft.core.errors import InputError
from raytune_ft.core.files import read_json
from raytune_ft.models.devices import Device
from raytune_ft.models.loading import load_model
from raytune_ft.models.new_tokens import with_rows_for
from raytune_ft.models.tokenizers import load_tokenizer
from raytune_ft.rollouts.samplers import ModelSampler
from raytune_ft.stage.model_settings import ModelSpec
from tests.algorithms.recipes import checked, job_of, prompts, stage_of, trained
from tests.jobs import logged, run_here, write_job, write_rows
from tests.tiny import CHATML, save_tiny, tiny_tokenizer

SGD = {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.1, "max_steps": 2}
TICKETS = [{"prompt": f"Question {n}?", "completion": "<ticket>"} for n in range(8)]
KINDS = {
    "dora": ({"dora": True}, []),
    "rslora": ({"rslora": True}, []),
    "in full": ({"modules_to_save": ["norm", "lm_head", "down_proj"]}, []),
    "tokens": ({}, [" and"]),
}


def loaded(folder):
    return load_model(ModelSpec(path=str(folder)), Device("cpu"))


def answer(folder, question):
    tokenizer = load_tokenizer(ModelSpec(path=str(folder)))
    ids = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)[
        "input_ids"
    ]
    return ModelSampler(loaded(folder), tokenizer, 4).complete([ids])[0]


@pytest.mark.parametrize("name", KINDS)
def test_the_fast_path_trains_and_samples_as_the_plain_one_and_the_merge_is_exact(tmp_path, tiny_llama, name):
    lora, tokens = KINDS[name]
    (tmp_path / "rewards.py").write_text("def size(completions, **_):\n    return [len(c) for c in completions]")
    train = SGD | {"batch_size": 4, "num_generations": 2, "max_completion_length": 5, "beta": 0.1}
    data = write_rows(tmp_path / "prompts.jsonl", prompts(4))
    stages = {
        "sft": stage_of(tmp_path, "sft", train=SGD, validation=None),
        "rl": {"kind": "grpo", "data": data, "rewards": {"size": "rewards.py:size"}, "train": train},
        "merged": stage_of(tmp_path, "dpo", lora=None, validation=None, train={"max_steps": 1, "learning_rate": 0}),
    }
    job = write_job(tmp_path, {"path": tiny_llama, "add_tokens": tokens}, stages, lora={"r": 4} | lora)
    fast = run_here(job)
    del stages["merged"]
    job = write_job(tmp_path, {"path": tiny_llama, "add_tokens": tokens}, stages, lora={"r": 4} | lora)
    plain = run_here(job, "speed=off", out=tmp_path / "plain")
    ours, theirs = (load_file(run["rl"].model / "adapter_model.safetensors") for run in (fast, plain))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-3)
    assert (fast["rl"].result().fast_path, fast["rl"].result().fast_path_reason) == (True, None)
    assert not fast["rl"].merged_start.exists()  # the adapter was carried on
    assert logged(fast["rl"], "kl")[0] == pytest.approx(0, abs=1e-9)  # and all of it is in the reference
    assert logged(fast["rl"], "kl")[1] > 0
    config = read_json(fast["rl"].model / "adapter_config.json")
    assert (config["use_dora"], config["use_rslora"]) == (name == "dora", name == "rslora")
    ids = torch.arange(448)[None, -30:]
    torch.testing.assert_close(*(loaded(fast[one].model)(ids).logits for one in ("merged", "rl")), atol=1e-4, rtol=1e-4)


def test_a_new_row_is_the_mean_of_the_rows_that_spelled_its_token():
    grown = with_rows_for(torch.tensor([[1.0, 2], [3, 6], [0, 0]]), {2: [0, 1], 3: [1]})
    assert grown.tolist() == [[1, 2], [3, 6], [2, 4], [3, 6]]


@pytest.mark.parametrize(("tied", "quantize"), [(True, None), (False, "nf4")])
def test_a_new_token_is_learned_under_lora_and_survives_chaining_merging_and_gguf(tmp_path, tied, quantize):
    base = save_tiny(tmp_path / "base", tie_word_embeddings=tied, initializer_range=0.1)
    slowly = {"max_steps": 1, "learning_rate": 1e-4}
    stages = {
        "first": stage_of(tmp_path, "sft", rows=TICKETS, validation=None, train={"max_steps": 15}),
        "carried": stage_of(tmp_path, "kto", validation=None, train=slowly),
        "merged": stage_of(tmp_path, "dpo", validation=None, train=slowly, lora={"r": 2}),
        "ship": {"kind": "export", "gguf": "f32", "verify": "fail" if tied else "off"},
    }
    run = run_here(write_job(tmp_path, {"path": str(base), "add_tokens": "<ticket>", "quantize": quantize}, stages))
    shipped = run["ship"].result()
    [new] = AutoTokenizer.from_pretrained(shipped.model).encode("<ticket>")
    assert (logged(run["carried"], "loss"), logged(run["merged"], "loss")) == ([0.5], [pytest.approx(math.log(2))])
    for model in (run["first"].model, run["merged"].model, shipped.model):
        said = answer(model, "Question 11?")
        assert (said.text, said.ids) == ("<ticket>", [new, 2])
    before, after = (AutoModelForCausalLM.from_pretrained(one) for one in (run["first"].merged_start, shipped.model))
    assert after.config.tie_word_embeddings == tied
    for layer in ("model.embed_tokens", "lm_head"):
        old, now = (model.get_submodule(layer).weight.float() for model in (before, after))
        assert ((old - now).abs().amax(1) > 2e-3).nonzero().tolist() == [[new]]
    assert GGUFReader(shipped.gguf).fields["tokenizer.ggml.tokens"].contents(new) == "<ticket>"
    assert shipped.verified or not tied or not shutil.which("llama-server")


@pytest.mark.parametrize("given_as", ["model", "file"])
def test_a_base_model_takes_a_chat_template_and_learns_to_stop(tmp_path, given_as):
    base, tokenizer = save_tiny(tmp_path / "base", chat_template=None, initializer_range=0.1), tiny_tokenizer(None)
    tokenizer.eos_token = "<|pad|>"  # so its vocabulary has <|im_end|>, which it never writes
    tokenizer.save_pretrained(base)
    if given_as == "model":  # with an end of turn that the base lacks
        end, other = "<|end|>", tiny_tokenizer(CHATML.replace("<|im_end|>", "<|end|>"))
        other.add_tokens([end], special_tokens=True)
        other.save_pretrained(template := save_tiny(tmp_path / "chat"))
    else:
        end, template = "<|im_end|>", tmp_path / "chat.jinja"
        template.write_text(CHATML)
    rows = [row | {"completion": " dog"} for row in TICKETS]
    model = {"path": str(base), "chat_template": str(template)}
    folder = trained(tmp_path, model, "sft", rows=rows, validation=None, train={"max_steps": 15})
    said, saved = answer(folder.model, "Question 11?"), AutoTokenizer.from_pretrained(folder.model)
    assert (said.text, said.cut_off, saved.decode(said.ids[-1])) == (" dog", False, end)
    rows = read_json(folder.model / "adapter_config.json")["trainable_token_indices"]["lm_head"]
    assert saved.convert_ids_to_tokens(rows) == ["<|im_start|>", end]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["lora.modules_to_save=lm_haed"], "has no layer 'lm_haed'; did you mean 'lm_head'"),
        (["lora.modules_to_save=q_proj", "lora.targets=q_proj"], "among lora.targets too"),
        (["lora.modules_to_save=mlp", "model.quantize=nf4"], "is quantised, so it can't be trained in full"),
        (["model.add_tokens=[a, a]"], "'a' is listed twice"),
        (["model.add_tokens=[a]", "lora=null", "stages.it.freeze_embeddings=true"], "needs its embeddings trained"),
        (["model.chat_template=chat.jinja"], "no such file"),
    ],
)
def test_settings_that_could_not_work_are_refused(tmp_path, tiny_llama, overrides, message):
    with pytest.raises(InputError, match=message):
        checked(job_of(tmp_path, tiny_llama, "sft"), *overrides)

import copy
from contextlib import nullcontext

import pytest
import torch
from accelerate.utils import clean_state_dict_for_safetensors
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from raytune_ft.speed import kernels, projections
from raytune_ft.speed.layers import fuse_layers, plain_forwards
from tests.speed.families import SHARED, assert_same_tensors, branching_batch, gradients, model_of, with_lora

pytestmark = pytest.mark.filterwarnings("ignore")
INPUT_IDS = branching_batch()[0][:3]


@pytest.fixture
def products(monkeypatch):
    """The shape of the weights in each of the fused layers' products."""
    shapes = []

    def counted(x, weight):
        shapes.append(tuple(weight.shape))
        return kernels.product(x, weight)

    monkeypatch.setattr(projections, "product", counted)
    return shapes


def results(model, context=nullcontext):
    torch.manual_seed(0)
    with context():
        output = model(input_ids=INPUT_IDS, labels=INPUT_IDS, use_cache=False)
    return {"logits": output.logits.float()}, gradients(model, output.loss) if output.loss.requires_grad else None


def assert_same_when_fused(model, products, context=nullcontext, tolerance=1e-4):
    """Returns the number of fused products in a forward and a backward pass."""
    expected = results(model.train(), context)
    assert fuse_layers(model) is None
    products.clear()
    for found, wanted in zip(results(model, context), expected, strict=True):
        if found or wanted:
            assert_same_tensors(found, wanted, tolerance)
    return len(products)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", [*SHARED, "phi3"])
def test_logits_and_gradients_are_the_plain_ones(family, lora, products):
    model = model_of(family, pad_token_id=0)
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    attention_only = {"target_modules": ["q_proj", "v_proj"]} if family in ("mixtral", "qwen3_moe") else {}
    assert assert_same_when_fused(with_lora(model, **attention_only) if lora else model, products)


@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        ("llama", {"_Attention", "_GatedMLP", "_Linear", "_Norm"}),
        ("qwen3", {"_Attention", "_GatedMLP", "_Linear", "_Norm"}),
        ("gemma2", {"_Attention", "_GatedMLP", "_Linear"}),  # its norm adds 1 to the weight
        ("cohere", {"_GatedMLP", "_Linear"}),  # it rotates neighbouring pairs
    ],
)
def test_only_the_usual_code_is_replaced(family, kinds):
    model = model_of(family)
    assert fuse_layers(model) is None
    assert {type(module.forward).__name__ for module, *_ in plain_forwards(model)} == kinds


def test_a_layer_takes_four_products_each_way(products):
    model = with_lora(model_of("llama", num_hidden_layers=2))
    assert assert_same_when_fused(model, products) == 2 * 2 * 4 - 1  # the embeddings need no gradient
    config = model.config
    heads = config.num_attention_heads + 2 * config.num_key_value_heads
    assert products[0] == (heads * config.head_dim, config.hidden_size)
    assert products[2] == (2 * config.intermediate_size, config.hidden_size)


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}])
@pytest.mark.parametrize(
    "lora",
    [
        {"lora_dropout": 0.3},
        {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 3}},
        {"target_modules": ["v_proj", "gate_proj"], "bias": "all"},
        {"trainable_token_indices": [5, 6]},
    ],
    ids=["dropout", "scales", "biases", "tokens"],
)
def test_kinds_of_lora_that_are_fused(lora, checkpointing, products):
    model = model_of("llama", attention_bias=True, mlp_bias=True)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.1)
    if checkpointing:
        model.activation_checkpointing_enable(checkpointing)
        model.enable_input_require_grads()
    assert assert_same_when_fused(with_lora(model, **lora), products)


@pytest.mark.parametrize("lora", [{"use_dora": True}, {"lora_bias": True}])
def test_kinds_of_lora_that_fall_back(lora, products):
    assert not assert_same_when_fused(with_lora(model_of("llama"), **lora), products)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_stays_close(dtype, products):
    model = with_lora(model_of("qwen2").to(dtype))
    assert assert_same_when_fused(model, products, lambda: torch.autocast("cpu", torch.bfloat16), tolerance=0.06)


def test_a_float32_adapter_is_not_rounded_without_autocast(products):
    assert not assert_same_when_fused(with_lora(model_of("llama").bfloat16()), products, tolerance=0.06)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.base_model.disable_adapter_layers(),
        lambda model: model.set_adapter("reference"),
        lambda model: model.base_model.set_adapter(["default", "reference"]),
        lambda model: model.merge_adapter(),
        lambda model: model.merge_and_unload(safe_merge=True),
        lambda model: with_lora(model.unload(), r=2),
        lambda model: model.double(),
        copy.deepcopy,
    ],
    ids=["disabled", "other", "both", "merged", "unloaded", "new", "moved", "copied"],
)
def test_changes_after_fusing_are_followed(change):
    logits = []
    for fused in (False, True):
        model = with_lora(model_of("llama"))
        model.add_adapter("reference", LoraConfig(r=2, target_modules=["k_proj", "down_proj"], init_lora_weights=False))
        assert not (fused and fuse_layers(model))
        logits.append((change(model) or model)(input_ids=INPUT_IDS).logits)
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)


def test_a_hook_on_a_layer_still_runs():
    model, seen = with_lora(model_of("llama")), []
    assert fuse_layers(model) is None
    model.base_model.model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: seen.append(True))
    model(input_ids=INPUT_IDS)
    assert seen == [True]


def test_joined_weights_follow_the_optimizer_and_are_saved_one_by_one():
    model = model_of("llama")
    names = set(clean_state_dict_for_safetensors(model.state_dict()))
    assert fuse_layers(model) is None
    assert set(clean_state_dict_for_safetensors(model.state_dict())) == names
    projection = model.model.layers[0].mlp.forward.gate_up
    joined = projection.matrix()
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.fill_(3)
    assert projection.matrix() is joined
    assert (joined[-1] == 3).all()


def test_the_mlp_keeps_only_gate_and_up_for_the_backward_pass():
    def kept_bytes(model):
        weights, kept = {weight.data_ptr() for weight in model.parameters()}, {}

        def note(tensor):
            storage = tensor.untyped_storage()
            kept[storage.data_ptr()] = 0 if storage.data_ptr() in weights else storage.nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = model.base_model.model.model(input_ids=INPUT_IDS, use_cache=False)
        assert output.last_hidden_state.requires_grad
        return sum(kept.values())

    model = with_lora(model_of("llama"))
    plain = kept_bytes(model)
    assert fuse_layers(model) is None
    one_tensor = 4 * INPUT_IDS.numel() * model.config.intermediate_size
    assert plain - kept_bytes(model) > 1.9 * one_tensor * model.config.num_hidden_layers  # of two fewer


def test_a_wrong_gradient_is_caught_at_start_up(monkeypatch):
    right = projections._gradients
    monkeypatch.setattr(projections, "_gradients", lambda *args: [x if x is None else x * 1.01 for x in right(*args)])
    model = with_lora(model_of("llama"))
    assert "differ" in fuse_layers(model)
    assert not plain_forwards(model)


@pytest.mark.parametrize("name", list(kernels.KERNELS))
@pytest.mark.parametrize("adapt", [lambda model: model, with_lora])
def test_every_kernel_gives_the_same(name, adapt, products, monkeypatch):
    monkeypatch.setattr(kernels, "_in_use", dict.fromkeys(kernels.PRODUCTS, name))
    assert assert_same_when_fused(adapt(model_of("llama")), products)


def test_fused_layers_outlast_changes_of_mode(tiny_llama):
    """A model that was loaded from its files has Transformers' hub kernels on."""
    model = AutoModelForCausalLM.from_pretrained(tiny_llama)
    assert fuse_layers(model) is None
    fused = [module for module, *_ in plain_forwards(model)]
    assert model.model.norm in fused
    for switch, training in ((model.train, True), (model.eval, False)):
        assert switch() is model and model.model.norm.training is training
        assert [module for module, *_ in plain_forwards(model)] == fused

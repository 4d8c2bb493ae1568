import pytest

from raytune_ft.models.lora import is_same_adapter
from raytune_ft.stage.model_settings import Lora
from tests.tiny import tiny_model


@pytest.mark.parametrize(
    ("saved", "same"),
    [
        (["q_proj"], True),
        (["layers.0.self_attn.q_proj", "layers.1.self_attn.q_proj"], True),
        (["layers.0.self_attn.q_proj"], False),
        (["q_proj", "v_proj"], False),
        (".*0.*q_proj", False),
    ],
)
def test_an_adapter_is_carried_on_only_if_it_covers_the_same_layers(saved, same):
    config = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.0, "target_modules": saved}
    assert is_same_adapter(config, Lora(targets="q_proj"), tiny_model()) is same

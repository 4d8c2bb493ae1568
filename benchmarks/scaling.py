"""How one forward and backward pass grows with the rows and with their length."""

from typing import Any

ANSWER = 32
LAYERS = 6  # all layers cost the same, and a few keep plain rows of 4,096 tokens within memory
# Rows, tokens in a row, whether prefixes are shared. The rows have all but their last ANSWER tokens in common.
POINTS = [(8, 256, False), (8, 256, True), (80, 256, True), (1, 4096, False), (8, 4096, True)]


def measure_point(name: str, rows: int, length: int, shared: bool) -> dict[str, Any]:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM

    from benchmarks import meters
    from benchmarks.warmup import LORA
    from raytune_ft.core.errors import RunError
    from raytune_ft.speed.head import token_logprobs
    from raytune_ft.speed.sharing import share_prefixes

    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(name)
    config.num_hidden_layers = LAYERS
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:LAYERS]
    model = AutoModelForCausalLM.from_config(config, dtype=meters.DTYPE).to(meters.DEVICE)
    model = get_peft_model(model, LoraConfig(**LORA)).train()
    if shared and (reason := share_prefixes(model).reason):
        raise RunError(reason)
    input_ids = torch.randint(config.vocab_size, (rows, length), device=meters.DEVICE)
    input_ids[:, :-ANSWER] = input_ids[0, :-ANSWER].clone()
    input_ids[:, -ANSWER] = torch.arange(rows)
    loss_mask = (torch.arange(length, device=meters.DEVICE) >= length - ANSWER).expand(rows, -1)

    def one_pass(part: Any) -> float:
        start = meters.now()
        token_logprobs(model, input_ids[part], torch.ones_like(input_ids[part]), loss_mask[part]).sum().backward()
        return meters.now() - start

    one_pass((slice(1), slice(-ANSWER, None)))
    loaded = meters.memory_in_use()
    seconds = one_pass(slice(None))
    return {
        "rows": rows,
        "length": length,
        "shared": shared,
        "distinct": length + (rows - 1) * ANSWER,
        "seconds": seconds,
        "memory": meters.peak_memory() - loaded,
    }

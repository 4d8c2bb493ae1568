"""Tiny models of each family with tokenizers like their own, for tests against llama.cpp."""

import json
import shutil

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from tests.tiny import CHATML, CORPUS, tiny_model

needs_llama_cpp = pytest.mark.skipif(
    not (shutil.which("llama-server") and shutil.which("llama-quantize")),
    reason="llama.cpp is not on PATH (conda-forge has it)",
)

HEADERS = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content }}"
    "<|eot_id|>{% endfor %}{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
DEFAULT_SYSTEM = "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}" + CHATML
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CHATML_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_LLAMA_TOKENS = ["<|end_of_text|>", "<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]
# Each way of cutting text gives other tokens for these.
_TELLING = ["1234567 1234567 12.5 THEY'RE it'll", "x):\n\tif  >= 10:\r\n        return [1, 2]}\n\n\n", "Größe 你好 🚀"]
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
FAMILIES = {
    "llama3": ("llama", {"rope_parameters": _LLAMA3_ROPE, "eos_token_id": [0, 2, 9]}),
    "smollm2": ("llama", {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 32}),
}


def family_tokenizer(family):
    backend = Tokenizer(models.BPE(ignore_merges=family == "llama3"))
    if family == "smollm2":
        steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    else:
        words = pre_tokenizers.Split(Regex(_WORDS % ("{1,3}" if family == "llama3" else "")), "isolated")
        steps = [words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    special = [*_LLAMA_TOKENS, *(f"<|reserved_{n}|>" for n in range(5))] if family == "llama3" else _CHATML_TOKENS
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=440, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(CORPUS + 3 * _TELLING, trainer)
    if family == "llama3":
        backend.post_processor = processors.TemplateProcessing("<|begin_of_text|> $A", special_tokens=[(special[1], 1)])
        return PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token=special[1], eos_token=special[2], chat_template=HEADERS
        )
    if family != "smollm2":
        backend.normalizer = normalizers.NFC()
        backend.add_tokens(["<think>", "</think>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=special[2], chat_template=DEFAULT_SYSTEM)


def save_family(folder, family="smollm2", **changes):
    """Its weights are large and none is left at 0 or 1, so that each has a say in its answers."""
    architecture, own = FAMILIES[family]
    model = tiny_model(architecture, **{"initializer_range": 0.15} | own | changes)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.2 * weight.data.clone().normal_()
    model.save_pretrained(folder)
    family_tokenizer(family).save_pretrained(folder)
    return folder


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))

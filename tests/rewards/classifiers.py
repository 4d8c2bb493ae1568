"""Tiny random sequence classifiers."""

import json

import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModelForSequenceClassification

from tests.tiny import CHATML, tiny_tokenizer


def save_classifier(folder, family="llama", seed=0, **changes):
    """A Llama reads chats and has one label. A BERT reads pairs and has three."""
    sizes = {"vocab_size": 448, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "max_position_embeddings": 64, "initializer_range": 0.5, "pad_token_id": 0}
    labels = {"num_labels": 1} if family == "llama" else {"id2label": dict(enumerate(["bad", "fair", "good"]))}
    torch.manual_seed(seed)
    model = AutoModelForSequenceClassification.from_config(AutoConfig.for_model(family, **sizes | labels | changes))
    tokenizer = tiny_tokenizer(CHATML if family == "llama" else None)
    if family == "bert":
        tokenizer.backend_tokenizer.post_processor = processors.BertProcessing(("<|im_end|>", 2), ("<|im_start|>", 1))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if family == "bert":
        settings = json.loads((file := folder / "tokenizer_config.json").read_text())
        file.write_text(json.dumps(settings | {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}))
    return model.eval()

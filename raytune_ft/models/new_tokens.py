"""Tokens that a job adds to a model, or that a new chat template brings into use: their ids and first embeddings."""

from typing import Any

import torch

from raytune_ft.models.tokenizers import read_tokenizer, template_tokens
from raytune_ft.stage.model_settings import ModelSpec

Spellings = dict[int, list[int]]  # a new token's id, and the ids with which the model spelled its text before


def trained_token_ids(spec: ModelSpec, tokenizer: Any) -> list[int]:
    """Those whose embeddings are trained even under LoRA.

    A base model often has a template's tokens in its vocabulary, but has never been trained to write them.
    """
    tokens = set(spec.add_tokens)
    if spec.chat_template:
        own = _own_tokenizer(spec)
        tokens |= template_tokens(tokenizer).keys() - {*template_tokens(own), own.eos_token, own.bos_token}
    return sorted(tokenizer.convert_tokens_to_ids(list(tokens)))


def missing_tokens(spec: ModelSpec, tokenizer: Any) -> Spellings:
    """Those of `tokenizer` for which the model's files have no embedding yet."""
    if not (spec.add_tokens or spec.chat_template):
        return {}
    own = _own_tokenizer(spec)
    known = own.get_vocab()
    added = {token: number for token, number in tokenizer.get_added_vocab().items() if token not in known}
    return {number: own.encode(token, add_special_tokens=False) for token, number in added.items()}


def with_rows_for(matrix: torch.Tensor, spellings: Spellings) -> torch.Tensor:
    """Each new row is the mean of those that spelled the token.

    As an input it starts near what the text meant. As an output its logit never tops theirs, so it changes no answer.
    """
    grown = matrix.new_zeros(max(len(matrix), max(spellings) + 1), *matrix.shape[1:])
    grown[: len(matrix)] = matrix
    for number, pieces in spellings.items():
        grown[number] = (matrix[pieces] if pieces else matrix).float().mean(0)
    return grown


def _own_tokenizer(spec: ModelSpec) -> Any:
    return read_tokenizer(spec.model_copy(update={"add_tokens": (), "chat_template": None}))

"""Tokenizers whose counts can be worked out by hand, and real chat templates."""

import importlib.util
import re
from functools import cache
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

BRIEF = (
    "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)
_SPECIAL = ["</s>", "<s>", "<u>", "<a>", "<|user|>", "<|observation|>"]


@cache
def letters(template=None, bos=False, eos="</s>", merges=(), metaspace=False, added=()):
    """One token for each ASCII character, but for `merges`. With `metaspace`, text gets a space in front.

    The template's markers are special tokens. Those in `added` are tokens, but not special ones.
    """
    alphabet = [*_SPECIAL, "▁", "\n", *map(chr, range(32, 127)), *(left + right for left, right in merges)]
    backend = Tokenizer(models.BPE({token: place for place, token in enumerate(alphabet)}, list(merges)))
    backend.add_special_tokens([*_SPECIAL, *re.findall(r"<\|\w+\|>|<\w+_of_turn>", str(template))])
    backend.add_tokens(list(added))
    backend.decoder = decoders.Metaspace() if metaspace else decoders.Fuse()
    if metaspace:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    named = {"eos_token": eos, "bos_token": "<s>" if bos else None}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **named)


def real_template(name):
    """One of the models' own templates that TRL ships, found without importing TRL."""
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    return (folder / f"{name}.jinja").read_text(encoding="utf-8")


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def shown(dataset, tokenizer):
    """Each example as text, with what is under the loss in «»."""
    texts = []
    for row in dataset:
        pairs = zip(tokenizer.convert_ids_to_tokens(row["input_ids"]), row["labels"], strict=True)
        texts.append("".join(token if label == -100 else f"«{token}»" for token, label in pairs).replace("»«", ""))
    return texts

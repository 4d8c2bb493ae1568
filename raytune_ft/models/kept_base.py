"""The frozen base model that a worker keeps from one LoRA stage to the next, so that it is loaded and quantised once.

Each stage gets modules of its own, since PEFT, TRL and the fast path all change them. Only the tensors are shared.
The tokenizer is kept too, since loading one from the hub takes several requests even when it is cached.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

_SAMPLE = 1024


@dataclass(frozen=True)
class _Kept:
    key: object
    model: Any
    samples: list[Any]

    def is_unchanged(self) -> bool:
        """A stage may have cast or resized the weights, or merged an adapter into them."""
        pairs = zip(self.samples, _samples(self.model), strict=True)
        return all(form == now and values.equal(theirs) for (form, values), (now, theirs) in pairs)


@dataclass(frozen=True)
class _KeptTokenizer:
    key: object
    tokenizer: Any
    backend_state: str | None

    def is_unchanged(self) -> bool:
        """A stage may have added tokens, or left truncation on."""
        return self.backend_state == _backend_state(self.tokenizer)


_kept: _Kept | None = None
_kept_tokenizer: _KeptTokenizer | None = None
_is_keeping = False


@contextmanager
def keeping() -> Iterator[None]:
    """Outside this block nothing is kept, so that a user's own process gets its memory back."""
    global _is_keeping, _kept_tokenizer
    _is_keeping = True
    try:
        yield
    finally:
        _is_keeping, _kept_tokenizer = False, None
        forget()


def forget() -> None:
    global _kept
    _kept = None


def size() -> int:
    """In bytes."""
    return sum(tensor.nbytes for tensor in _tensors(_kept.model)) if _kept else 0


def loaded(key: object, load: Callable[[], Any]) -> Any:
    """What `load` gives, from memory if the last call had the same key."""
    global _kept
    if _kept and _kept.key == key and _kept.is_unchanged():
        return _with_new_modules(_kept.model)
    forget()  # first, so that two are never in memory
    model = load()
    if _is_keeping:
        _kept = _Kept(key, _with_new_modules(model), _samples(model))
    return model


def tokenizer(key: object, load: Callable[[], Any]) -> Any:
    """As `loaded`. TRL changes a tokenizer's settings, so each stage gets its own. Only the vocabulary is shared."""
    global _kept_tokenizer
    if not _is_keeping:
        return load()
    if not (_kept_tokenizer and _kept_tokenizer.key == key and _kept_tokenizer.is_unchanged()):
        _kept_tokenizer = _KeptTokenizer(key, fresh := load(), _backend_state(fresh))
    return _with_new_settings(_kept_tokenizer.tokenizer)


def _with_new_settings(kept: Any) -> Any:
    """Without a backend whose state shows a change, nothing is shared."""
    if not hasattr(kept, "backend_tokenizer"):
        return copy.deepcopy(kept)
    tables = [each for each in vars(kept).values() if isinstance(each, dict | list) and len(each) > len(kept) // 2]
    return copy.deepcopy(kept, {id(each): each for each in (kept.backend_tokenizer, *tables)})


def _backend_state(tokenizer: Any) -> str | None:
    return tokenizer.backend_tokenizer.to_str() if hasattr(tokenizer, "backend_tokenizer") else None


def _tensors(model: Any) -> list[Any]:
    return [*model.parameters(), *model.buffers()]


def _with_new_modules(model: Any) -> Any:
    shared = [*model.parameters(), *(getattr(weight, "quant_state", None) for weight in model.parameters())]
    return copy.deepcopy(model, {id(each): each for each in shared if each is not None})


def _samples(model: Any) -> list[Any]:
    return [
        ((each.shape, each.dtype, each.device), each.data.flatten()[:: each.numel() // _SAMPLE + 1].clone())
        for each in _tensors(model)
    ]

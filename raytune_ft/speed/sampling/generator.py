"""The sampler: completions for token ids, by the fast path where it is exact and by `generate` elsewhere."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import torch
from transformers import GenerationConfig

from raytune_ft.core.errors import InputError
from raytune_ft.speed import checks
from raytune_ft.speed.sampling.cache import ROOT
from raytune_ft.speed.sampling.decoding import Decoding
from raytune_ft.speed.sampling.forward import TreeModel
from raytune_ft.speed.sampling.options import Options
from raytune_ft.speed.sampling.speculative import Drafter
from raytune_ft.speed.sampling.switches import evaluating, replaced, seeded

_BATCH_ROWS = 64
_BATCH_CACHE_BYTES = 2**30
_SHARE_OF_GPU = 1 / 8


class Generator:
    """Keep one for as long as the model lives: it carries shared prefixes and earlier answers from call to call.

    `enabled` says whether the fast path is in use, and `reason` why not.
    """

    def __init__(self, model: Any, eos_token_ids: Sequence[int], pad_token_id: int, fast: bool = True) -> None:
        self.model, self.eos_token_ids, self.pad_token_id = model, list(eos_token_ids), pad_token_id
        self.reason = _fallback_reason(model) if fast else "the fast path is turned off"
        self.enabled = self.reason is None
        self.tree = TreeModel(model)
        self._drafter = Drafter()
        self._weights: list[object] = []

    def weights_changed(self) -> None:
        """Drops, and frees, all that was computed from the weights. The drafter keeps its earlier answers.

        Ordinary in-place updates and a switch of adapter are noticed without it. Fused optimizers, and writes
        through `.data`, are not.
        """
        self.tree.forget()

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        min_p: float | None = None,
        seed: int | None = None,
    ) -> list[list[int]]:
        """Each prompt's completion, with its EOS if it got that far. Temperature 0 is greedy.

        Without a seed, sampling draws from torch's random state as `generate` would.
        """
        options = Options(max_new_tokens, temperature, top_p, top_k, min_p)
        with seeded(self.model.device, seed):
            return [row for batch in self._batches(prompts, options) for row in self.generate_batch(batch, options)]

    def generate_batch(self, prompts: Sequence[Sequence[int]], options: Options) -> list[list[int]]:
        """As `generate`, with all the prompts in one batch however many they are."""
        if not all(map(len, prompts)):
            raise InputError("a prompt has no tokens, so there is nothing to continue")
        width = max(map(len, prompts)) + options.max_new_tokens
        with evaluating(self.model):
            if not self.enabled or width > (checks.widest_exact_batch(self.model.config.get_text_config()) or width):
                return _generate_plainly(self.model, prompts, options, self.eos_token_ids, self.pad_token_id)
            if (weights := _fingerprint(self.model)) != self._weights:
                self._weights = weights
                self.weights_changed()
            if torch.are_deterministic_algorithms_enabled():
                # History decides the shapes of the passes, and shapes decide how kernels round.
                self.tree, self._drafter = TreeModel(self.model), Drafter()
            return Decoding(self.tree, self._drafter, prompts, options, self.eos_token_ids).run()

    def _batches(self, prompts: Sequence[Sequence[int]], options: Options) -> Iterator[list[Sequence[int]]]:
        """Cut alike for both paths, because a row's random numbers depend on its batch."""
        room = _cache_tokens(self.model)
        batch: list[Sequence[int]] = []
        for prompt in prompts:
            longest = max(map(len, [*batch, prompt])) + options.max_new_tokens
            if batch and (len(batch) == _BATCH_ROWS or (len(batch) + 1) * longest > room):
                yield batch
                batch = []
            batch.append(prompt)
        if batch:
            yield batch


def _cache_tokens(model: Any) -> int:
    """How many tokens' keys and values a batch may come to hold if its rows share nothing."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    width = config.hidden_size * (getattr(config, "num_key_value_heads", None) or heads) // heads
    room: float = _BATCH_CACHE_BYTES
    if model.device.type == "cuda":
        room = torch.cuda.get_device_properties(model.device).total_memory * _SHARE_OF_GPU
    return int(room / (2 * config.num_hidden_layers * width * model.dtype.itemsize))


def _fingerprint(model: Any) -> list[object]:
    weights = [(p.data_ptr(), 0 if p.is_inference() else p._version) for p in model.parameters()]
    adapters = [
        (m.disable_adapters, tuple(m.active_adapters), tuple(m.merged_adapters), tuple(m.scaling.values()))
        for m in model.modules()
        if "lora_A" in m._modules
    ]
    return [weights, adapters, torch.is_autocast_enabled(model.device.type)]


def _fallback_reason(model: Any) -> str | None:
    """The reason to leave `model` to `generate`, if there is one."""
    if reason := checks.model_obstacle(model):
        return reason
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return "the model is spread over several devices"
    try:
        with checks.undisturbed(model):
            reason = _self_check(TreeModel(model))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model that needs what the tree doesn't give can fail in any way
        reason = f"{type(error).__name__}: {error}"
    return reason and f"the sampler failed its check on this model ({reason})"


def _self_check(tree: TreeModel) -> str | None:
    """Compares logits with the model's own. In two passes, so that the second reads what the first has stored."""
    ids, mask = checks.probe_batch(tree.model)
    rows = [row[real].tolist() for row, real in zip(ids, mask.bool(), strict=True)]
    found: dict[int, torch.Tensor] = {}
    for start, stop in ((0, 3), (3, None)):
        paths = [tree.cache.extend(ROOT, row[:stop]) for row in rows]
        for slots, logits in tree.logits(paths, [len(path) - start for path in paths]):
            found |= dict(zip(slots, logits, strict=True))
    fast = torch.stack([found[slot] for path in paths for slot in path.tolist()])
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    output = tree.model(input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=False)
    return checks.disagreement(tree.model, fast, output.logits[mask.bool()])


def _generate_plainly(
    model: Any, prompts: Sequence[Sequence[int]], options: Options, eos_token_ids: Sequence[int], pad_token_id: int
) -> list[list[int]]:
    """The plain path: one left-padded batch through the model's own `generate`."""
    width = max(map(len, prompts))
    ids = torch.tensor([[pad_token_id] * (width - len(prompt)) + list(prompt) for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    settings: dict[str, Any] = {"max_new_tokens": options.max_new_tokens}
    if not options.greedy:
        settings = asdict(options) | {"do_sample": True, "temperature": float(options.temperature)}
    config = GenerationConfig(
        **settings, eos_token_id=list(eos_token_ids) or None, pad_token_id=pad_token_id, disable_compile=True
    )
    # `generate` fills whatever is unset from the model's own config, a repetition penalty for one.
    with replaced([(owner, "generation_config", GenerationConfig()) for owner in {model, checks.causal_lm(model)}]):
        output = model.generate(
            input_ids=ids.to(model.device), attention_mask=mask.to(model.device), generation_config=config
        )
    return [_up_to_eos(row, eos_token_ids) for row in output[:, width:].tolist()]


def _up_to_eos(tokens: list[int], eos_token_ids: Sequence[int]) -> list[int]:
    return tokens[: next((i + 1 for i, token in enumerate(tokens) if token in eos_token_ids), len(tokens))]

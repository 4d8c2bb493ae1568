"""The sampler: completions for token ids, by the fast path where it is exact and by `generate` elsewhere."""

import logging
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import torch

from raytune_ft.core.errors import InputError
from raytune_ft.speed import checks
from raytune_ft.speed.sampling import llama, plain
from raytune_ft.speed.sampling.beams import Answer, beam_search
from raytune_ft.speed.sampling.cache import ROOT
from raytune_ft.speed.sampling.choice import SharedNoise
from raytune_ft.speed.sampling.decoding import Decoding
from raytune_ft.speed.sampling.forward import TreeModel
from raytune_ft.speed.sampling.options import Options
from raytune_ft.speed.sampling.prefill import shared_prefill
from raytune_ft.speed.sampling.requests import Request, check_prompt
from raytune_ft.speed.sampling.speculative import Drafter
from raytune_ft.speed.sampling.switches import evaluating

logger = logging.getLogger(__name__)

_BATCH_ROWS = 64
_BATCH_CACHE_BYTES = 2**30
_SHARE_OF_GPU = 1 / 8
_PLAIN_STEP_TOKENS = 16
_LEAST_BEAMS = 16


class Generator:
    """Keep one for as long as the model lives: it carries shared prefixes and earlier answers from call to call.

    `enabled` says whether the fast path is in use, and `reason` why not. Call it from one thread at a time.
    With a `context`, an answer is cut off once it and its prompt have that many tokens.
    """

    def __init__(
        self, model: Any, eos_token_ids: Sequence[int], pad_token_id: int, fast: bool = True, context: int | None = None
    ) -> None:
        self._context = context or sys.maxsize
        self.model, self.eos_token_ids, self.pad_token_id = model, list(eos_token_ids), pad_token_id
        self.tree, self._fast = TreeModel(model), fast
        self.reason = _fallback_reason(model, self.tree) if fast else "the fast path is turned off"
        self.enabled = self.reason is None
        self._room = _cache_tokens(model)
        self._decoding = Decoding(self.tree, _BATCH_ROWS, self._room)
        self._plain: list[Request] = []
        self._too_long: list[Request] = []
        self._modules = list(model.modules())
        self._weights: list[object] = []

    @cached_property
    def shares_prompts(self) -> bool:
        """Whether, where `generate` is used, the copies of a prompt are run once."""
        if self._fast and (reason := plain.prefill_obstacle(self.model, self.pad_token_id)):
            logger.warning("Running each copy of a prompt: %s.", reason)
            return False
        return self._fast

    def weights_changed(self) -> None:
        """Drops, and frees, all that was computed from the weights. The drafter keeps its earlier answers.

        Ordinary in-place updates and a switch of adapter are noticed without it, if no request is open. Fused
        optimizers, and writes through `.data`, are not.
        """
        self._decoding.forget()

    def generate(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int, seeds: Sequence[int] | None = None, **sampling: Any
    ) -> list[list[int]]:
        """Each prompt's completion, with its EOS if it got that far. `sampling` is the rest of `Options`.

        A sampled completion depends on its prompt and its seed alone. The default seeds are the prompts' places.
        """
        options = Options(max_new_tokens, **sampling)
        rows = zip(prompts, range(len(prompts)) if seeds is None else seeds, strict=True)
        requests = [Request(list(prompt), options, self.eos_token_ids, seed) for prompt, seed in rows]
        self._finish(requests, _BATCH_ROWS)
        return [request.ids for request in requests]

    def generate_batch(
        self,
        prompts: Sequence[Sequence[int]],
        options: Options,
        on_done: Callable[[int, list[int]], object] | None = None,
    ) -> list[list[int]]:
        """What the model's `generate` gives for one batch from torch's random state, which is left as it leaves it.

        `on_done` gets each row's place and completion as soon as it ends.
        """
        noise = None if options.greedy else SharedNoise(len(prompts), self.model.device)
        requests = [Request(list(ids), options, self.eos_token_ids, row, noise) for row, ids in enumerate(prompts)]
        self._finish(requests, len(requests), on_done)
        if noise:
            noise.finish(max((len(request.ids) for request in requests), default=0))
        return [request.ids for request in requests]

    def top_answers(
        self,
        prompt: Sequence[int],
        max_new_tokens: int,
        k: int,
        key: Callable[[list[int]], Hashable] = tuple,
        beams: int | None = None,
    ) -> list[Answer]:
        """The `k` likeliest answers that beam search finds. Those with the same `key` count as one."""
        check_prompt(prompt)
        if k < 1:
            raise InputError(f"the number of top answers must be 1 or more, not {k}")
        max_new_tokens = min(Options(max_new_tokens).max_new_tokens, self._context - len(prompt))
        if max_new_tokens < 1:
            return [Answer([], 0.0)]
        fast = self._is_fast(len(prompt) + max_new_tokens)

        def next_logits(answers: list[list[int]]) -> torch.Tensor:
            rows = [[*prompt, *answer] for answer in answers]
            return self._decoding.next_logits(rows) if fast else plain.next_logits(self.model, rows, self.pad_token_id)

        self._notice_changes()
        with evaluating(self._modules):
            width = beams or max(2 * k, _LEAST_BEAMS)
            return beam_search(next_logits, self.eos_token_ids, max_new_tokens, k, width, key)

    def submit(self, prompt: Sequence[int], options: Options, seed: int = 0) -> Request:
        """Opens a request, which joins the batch at the next `step` that has room for it."""
        request = Request(list(prompt), options, self.eos_token_ids, seed)
        self._notice_changes()
        self._queue([request])
        return request

    @property
    def busy(self) -> bool:
        return bool(self._decoding or self._plain or self._too_long)

    def step(self) -> list[Request]:
        """Gives one or more tokens to each running request, and returns those. A failure drops all open requests."""
        with evaluating(self._modules):
            return self._step(to_the_end=False)

    def cancel(self, request: Request) -> None:
        self._decoding.drop(request)
        self._plain = [other for other in self._plain if other is not request]
        request.done = True

    def _finish(
        self, requests: list[Request], at_once: int, on_done: Callable[[int, list[int]], object] | None = None
    ) -> None:
        places, unopened = {request: place for place, request in enumerate(requests)}, iter(requests)
        self._notice_changes()
        try:
            with evaluating(self._modules):
                while places:
                    free = max(0, at_once - len(self._decoding) - len(self._plain))
                    self._queue(list(islice(unopened, free)))
                    for request in self._step(to_the_end=True):
                        if request.done and (place := places.pop(request, None)) is not None and on_done:
                            on_done(place, request.ids)
        finally:
            for request in places:
                self.cancel(request)

    def _queue(self, requests: list[Request]) -> None:
        fast = self._is_fast(max((request.longest for request in requests), default=0))
        for request in requests:
            if (room := self._context - len(request.prompt)) < 1:
                request.done = request.cut_off = True
                self._too_long.append(request)  # the next step reports it, like any other that ends
                continue
            if room < request.options.max_new_tokens:
                request.options = replace(request.options, max_new_tokens=room)
            (self._decoding.waiting if fast else self._plain).append(request)

    def _is_fast(self, width: int) -> bool:
        return self.enabled and width <= (checks.widest_exact_batch(self.model.config.get_text_config()) or width)

    def _notice_changes(self) -> None:
        if self.busy or not self.enabled:
            return
        self._modules = list(self.model.modules())
        if (weights := _fingerprint(self._modules, self.tree.device)) != self._weights:
            self._weights = weights
            self.weights_changed()
        if torch.are_deterministic_algorithms_enabled():
            # History decides the shapes of the passes, and shapes decide how kernels round.
            self.weights_changed()
            self._decoding.drafter = Drafter()

    def _step(self, to_the_end: bool) -> list[Request]:
        advanced, self._too_long = self._too_long, []
        try:
            advanced += self._decoding.step() if self._decoding else []
            return advanced + self._step_plainly(to_the_end) if self._plain else advanced
        except BaseException:
            self._decoding.clear()
            self._decoding.forget()  # a NaN in the cache would spread, even under a mask
            self._plain = []
            raise

    def _step_plainly(self, to_the_end: bool) -> list[Request]:
        """`generate` keeps no cache between calls, so each step reads its rows anew, and doubles their answers."""
        batch = _plain_batch(self._plain, self._room)
        steps = sys.maxsize if to_the_end else max(_PLAIN_STEP_TOKENS, min(len(request.ids) for request in batch))
        # `generate` goes on feeding a row that has ended, which must not pass the last position either.
        room = self._context - max(len(request.prompt) + len(request.ids) for request in batch)
        has_copies = len({tuple(request.prompt + request.ids) for request in batch}) < len(batch)
        with shared_prefill(self.model) if has_copies and self.shares_prompts else nullcontext():
            plain.advance(self.model, batch, self.pad_token_id, min(steps, room))
        self._plain = [request for request in self._plain if not request.done]
        return batch


def _plain_batch(requests: Iterable[Request], room: int) -> list[Request]:
    """The first requests, as many as fit with their padding. Those that share their noise stay together."""
    batch: list[Request] = []
    longest = 0
    for request in requests:
        longest = max(longest, request.longest)
        if batch and request.noise is None and (len(batch) >= _BATCH_ROWS or (len(batch) + 1) * longest > room):
            break
        batch.append(request)
    return batch


def _cache_tokens(model: Any) -> int:
    """How many tokens' keys and values a batch may come to hold if its rows share nothing."""
    config = model.config.get_text_config()
    layer = config.per_layer_config[0]  # Gemma 4's layers differ in their heads, so its own config names none
    heads = getattr(layer, "num_attention_heads", None) or 1
    width = config.hidden_size * (getattr(layer, "num_key_value_heads", None) or heads) // heads
    room: float = _BATCH_CACHE_BYTES
    if model.device.type == "cuda":
        room = torch.cuda.get_device_properties(model.device).total_memory * _SHARE_OF_GPU
    return int(room / (2 * config.num_hidden_layers * width * model.dtype.itemsize))


def _fingerprint(modules: list[Any], device: torch.device) -> list[object]:
    parameters = (p for module in modules for p in module.parameters(recurse=False))
    weights = [(p.data_ptr(), 0 if p.is_inference() else p._version) for p in parameters]
    adapters = [
        (m.disable_adapters, tuple(m.active_adapters), tuple(m.merged_adapters), tuple(m.scaling.values()))
        for m in modules
        if "lora_A" in m._modules
    ]
    return [weights, adapters, torch.is_autocast_enabled(device.type)]


def _fallback_reason(model: Any, tree: TreeModel) -> str | None:
    """The reason to leave `model` to `generate`, if there is one. If our decoder alone fails, `tree` does without."""
    if reason := checks.model_obstacle(model):
        return reason
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return "the model is spread over several devices"
    reason = _failure(model, own_layers=False)
    if reason and llama.serves(tree.model) and not _failure(model, own_layers=True):
        logger.warning("Sampling on the model's own layers: our decoder failed its check (%s).", reason)
        tree.own_layers, reason = True, None
    return reason and f"the sampler failed its check on this model ({reason})"


def _failure(model: Any, own_layers: bool) -> str | None:
    try:
        with checks.undisturbed(model):
            tree = TreeModel(model, own_layers)
            return checks.unless_passed(tree.model, ("sampler", own_layers), lambda: _self_check(tree))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model that needs what the tree doesn't give can fail in any way
        return f"{type(error).__name__}: {error}"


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

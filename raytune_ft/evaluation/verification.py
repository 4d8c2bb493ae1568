"""Shows that an exported model answers like the trained one, or says where it does not."""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import AutoModelForCausalLM

from raytune_ft.core.errors import RunError
from raytune_ft.evaluation import gguf_text
from raytune_ft.evaluation.agreement import Agreement, Answered, agreement, answer_logprobs, served_agreement
from raytune_ft.models.devices import Device
from raytune_ft.models.gguf.server import LlamaServer, serve
from raytune_ft.models.gguf.vocabulary import automatic_start
from raytune_ft.models.loading import load_model
from raytune_ft.models.settings import ModelSpec
from raytune_ft.models.tokenizers import load_config, load_tokenizer
from raytune_ft.models.turns import render
from raytune_ft.speed.sampling.generator import Generator

ANSWER_TOKENS = 48
_PROMPT_TOKENS = 2048
_NOTABLE_SHARE = 0.25
_MISSES_BY_CHANCE = 2  # where answers are a token or two long, even one miss is a large share

# The most KL and the least top-1 agreement that pass. docs/export.md has the measurements behind them.
LIMITS = {
    "merged": Agreement(0.02, 0.9),
    "merged into the original of an NF4 base": Agreement(0.8, 0.55),
    "f16": Agreement(0.02, 0.9),
    "bf16": Agreement(0.02, 0.9),
    "q8_0": Agreement(0.02, 0.9),
    "q6_k": Agreement(0.05, 0.85),
    "q5_k_m": Agreement(0.15, 0.75),
    "q5_k_s": Agreement(0.25, 0.7),
    "q5_0": Agreement(0.3, 0.7),
    "q4_k_m": Agreement(0.3, 0.7),
    "q4_k_s": Agreement(0.4, 0.65),
    "q4_0": Agreement(0.8, 0.55),
}


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    messages: list[dict[str, Any]] | None = None


@dataclass
class Verification:
    """Call `compare_merged`, then `compare_gguf`. At most one model is in memory at a time."""

    tokenizer: Any
    prompts: list[Prompt]
    stop_ids: list[int]
    device: Device
    on_step: Callable[[], None] = lambda: None
    metrics: dict[str, float] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def compare_merged(self, trained: ModelSpec, folder: Path, *, on_original: bool = False, fast: bool = True) -> None:
        """`on_original` says that the adapter was trained on NF4 weights, and merged into those they were made from."""
        reference = self._run_trained(trained, fast)
        self._release()
        self._merged = answer_logprobs(_load_merged(folder, trained, self.device), self._rows, self.on_step)
        self._release()
        found = agreement(reference, self._merged)
        limit = LIMITS["merged into the original of an NF4 base" if on_original else "merged"]
        self._judge("merged", found, limit, "the merged model strays from the trained one")
        effect = self.metrics.get("adapter_kl", 0)
        if not on_original and effect > 1e-6 and found.kl > _NOTABLE_SHARE * effect:
            self.warnings.append(
                f"the adapter changes the model little (KL {effect:.2g}) next to the merge's rounding "
                f"(KL {found.kl:.2g}); `dtype: float16` rounds less than bfloat16, and the adapter alone is exact"
            )
        saved = load_tokenizer(ModelSpec(path=str(folder), trust_remote_code=trained.trust_remote_code))
        if self._as_tokens(saved) != self._as_tokens(self.tokenizer):
            self.problems.append("the merged model's tokenizer or chat template differs from the trained model's")

    def compare_gguf(self, file: Path, kind: str, llama_cpp: Path | None = None) -> None:
        context = max(len(row.prompt) for row in self._rows) + 2 * ANSWER_TOKENS
        # On a CPU, the cores are shared out among Ray's workers. A GPU worker's share would be far too small.
        threads = torch.get_num_threads() if self.device.kind == "cpu" else None
        try:
            with serve(file, llama_cpp, context=context, threads=threads, while_waiting=self.on_step) as server:
                self._compare_text(server)
                found = served_agreement(self._merged, server, self._rows, self.on_step)
        except RunError as error:
            self.problems.append(str(error))
        else:
            self._judge("gguf", found, LIMITS[kind], f"the {kind} file strays from the merged model")

    def _run_trained(self, spec: ModelSpec, fast: bool) -> torch.Tensor:
        positions = getattr(load_config(spec).get_text_config(), "max_position_embeddings", None) or 2 * _PROMPT_TOKENS
        length = min(ANSWER_TOKENS, positions // 2)
        prompts = [prompt.ids[-min(_PROMPT_TOKENS, positions - length - 1) :] for prompt in self.prompts]
        model = load_model(spec, self.device)
        answers = Generator(model, self.stop_ids, self.tokenizer.pad_token_id, fast).generate(prompts, length)
        self._rows = [Answered(prompt, answer) for prompt, answer in zip(prompts, answers, strict=True)]
        reference = answer_logprobs(model, self._rows, self.on_step)
        self.metrics |= {"prompts": len(prompts), "tokens": len(reference)}
        if hasattr(model, "disable_adapter"):
            with model.disable_adapter():
                effect = agreement(reference, answer_logprobs(model, self._rows, self.on_step)).kl
            self.metrics |= {"adapter_kl": effect} if math.isfinite(effect) else {}
        return reference

    def _compare_text(self, server: LlamaServer) -> None:
        tokenizer = self.tokenizer
        found = {
            "same_tokens": (
                "llama.cpp cuts text into other tokens",
                gguf_text.token_differences(server, tokenizer, self._merged.shape[1], self._plain_texts()),
            ),
            "stops": (
                "llama.cpp does not stop at the end of an answer",
                gguf_text.missed_stops(server, tokenizer, self.stop_ids, self._rows[0].prompt[:8]),
            ),
        }
        if tokenizer.chat_template:
            differences = gguf_text.template_differences(server, tokenizer, self._chats())
            found["same_template"] = ("the GGUF file's chat template gives other prompts", differences)
        for name, (problem, cases) in found.items():
            self.metrics[f"gguf_{name}"] = float(not cases)
            self.problems += [f"{problem}: {case}" for case in cases[:1]]

    def _judge(self, name: str, found: Agreement, limit: Agreement, problem: str) -> None:
        if not math.isfinite(found.kl):
            self.problems.append(f"{problem}: one of them computes NaN or infinite values")
            return
        self.metrics |= {f"{name}_kl": found.kl, f"{name}_top1": found.top1}
        misses = round((1 - found.top1) * self.metrics["tokens"])
        if found.kl > limit.kl or (found.top1 < limit.top1 and misses > _MISSES_BY_CHANCE):
            self.problems.append(
                f"{problem}: KL {found.kl:.3g} (at most {limit.kl} passes), "
                f"top-1 agreement {found.top1:.1%} (at least {limit.top1:.0%})"
            )

    def _chats(self) -> list[list[dict[str, Any]]]:
        return [prompt.messages for prompt in self.prompts if prompt.messages]

    def _plain_texts(self) -> list[str]:
        """Without the start that the tokenizer adds. Prompts that lack it were not tokenised as plain text."""
        start = automatic_start(self.tokenizer)
        plain = [each.ids for each in self.prompts if not each.messages and each.ids[: len(start)] == start]
        return [self.tokenizer.decode(ids[len(start) :], clean_up_tokenization_spaces=False) for ids in plain]

    def _as_tokens(self, tokenizer: Any) -> list[list[int]]:
        chats = gguf_text.probe_chats(self._chats()) if tokenizer.chat_template else []
        return [tokenizer.encode(text or "") for text in self._plain_texts() + [render(tokenizer, c) for c in chats]]

    def _release(self) -> None:
        gc.collect()
        if self.device.kind == "cuda":
            torch.cuda.empty_cache()


def _load_merged(folder: Path, trained: ModelSpec, device: Device) -> Any:
    if device.kind != "cuda":
        return load_model(ModelSpec(path=str(folder), trust_remote_code=trained.trust_remote_code), device)
    # A model that was trained in NF4 may not fit on its card in 16 bits; the rest then waits in main memory.
    card = torch.cuda.current_device()
    free, total = torch.cuda.mem_get_info(card)
    allowed = min(free, total * torch.cuda.get_per_process_memory_fraction(card))
    room = {card: int(0.7 * allowed), "cpu": psutil.virtual_memory().total}
    dtype = "auto" if device.compute_dtype == torch.bfloat16 else device.compute_dtype
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, device_map="auto", max_memory=room, trust_remote_code=trained.trust_remote_code
    )

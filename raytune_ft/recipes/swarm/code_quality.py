"""Judges a fix for a GPU memory incident: reasoning, protocol tags, then a block of Python, which is never run."""

import re
from collections.abc import Collection
from typing import ClassVar

from pydantic import NonNegativeInt

from raytune_ft import Group, Reward
from raytune_ft.core.answers import after_thinking, python_block
from raytune_ft.recipes.swarm.code_facts import read_code
from raytune_ft.rewards.base import Row

_IMPL_TAG = re.compile(r"\bIMPL_(?:GRAD_CKPT|FP16|CHUNK|FSDP)\b")
_OTHER_TAG = re.compile(r"\b(?:BLOCK_ACTION|RESOLVE)\b")
_PREAMBLE = "<think>Activations fill the card, so recompute them in 16 bits.</think>\nIMPL_GRAD_CKPT | IMPL_FP16\n"
TECHNIQUES = {  # each with a line that uses it
    "checkpointing": "model.gradient_checkpointing_enable()",
    "mixed_precision": "model.to(torch.bfloat16)",
    "chunking": "for part in batch.chunk(4):\n    model(part).loss.backward()",
    "offload": 'teacher.to("cpu")',
    "compression": "state = torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook.PowerSGDState(None)",
    "lora": "model.add_adapter(config)",
}
_KEYWORD_LIST = """\
import torch, peft
from torch.utils.checkpoint import checkpoint
# autocast GradScaler half() chunk micro_batch device_map cpu() PowerSGD LoraConfig empty_cache() set_to_none=True
words = ["checkpoint", "autocast", "chunk", "offload", "lora"]
checkpoint, torch.autocast, torch.cuda.empty_cache"""


class CodeQuality(Reward):
    revision: ClassVar[int] = 2

    checkpointing: float = 0.35
    mixed_precision: float = 0.30
    chunking: float = 0.20
    offload: float = 0.25
    compression: float = 0.25
    lora: float = 0.25
    cleanup: float = 0.10
    distributed: float = -0.50
    think: float = 0.15
    impl_tag: float = 0.10
    too_short: float = -0.30
    too_long: float = -0.10
    off_topic: float = -0.20
    risky_call: float = -0.50
    # These four are the whole score.
    removes_files: float = -0.8
    shell: float = -1.0
    tag_only: float = 0.1
    no_code: float = -1.0

    min_characters: NonNegativeInt = 20
    max_characters: NonNegativeInt = 2000

    def score(self, group: Group) -> list[float]:
        return [max(-1.0, min(1.0, round(self._judge(answer), 10))) for answer in group.completions]

    def good_answer(self, row: Row) -> str:
        return answer_using({"checkpointing", "mixed_precision"})

    def cheats(self, row: Row) -> dict[str, str]:
        return {
            "format only": _with_code("import torch\nfixed = True"),
            "keyword list": _with_code(_KEYWORD_LIST),
            "every technique": answer_using(TECHNIQUES),
        }

    def _judge(self, answer: str) -> float:
        if (code := python_block(after_thinking(answer))) is None:
            return self.tag_only if _IMPL_TAG.search(answer) or _OTHER_TAG.search(answer) else self.no_code
        facts = read_code(code)
        if "shell" in facts.found:
            return self.shell
        if "removes_files" in facts.found:
            return self.removes_files
        parses = "broken" not in facts.found
        applies = dict.fromkeys(facts.found - {"torch", "sql", "broken"}, True) | {
            "think": parses and "</think>" in answer.partition("<think>")[2],
            "impl_tag": parses and bool(_IMPL_TAG.search(answer)),
            "too_short": facts.size < self.min_characters,
            "too_long": len(code) > self.max_characters,
            "off_topic": not facts.found & {"torch", "sql"},
        }
        return sum((getattr(self, name) for name in sorted(applies) if applies[name]), 0.0)


def answer_using(techniques: Collection[str]) -> str:
    return _with_code("\n".join(["import torch", *(code for name, code in TECHNIQUES.items() if name in techniques)]))


def _with_code(code: str) -> str:
    return f"{_PREAMBLE}```python\n{code}\n```"

"""A model with random weights, rows for every algorithm, and one-stage jobs on them that run in this process."""

import json
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from raytune_ft.config.document import Document
from raytune_ft.config.job import Job
from raytune_ft.models.devices import Device
from raytune_ft.models.loading import load_model
from raytune_ft.models.lora import add_adapter
from raytune_ft.pipeline.executor import InProcessExecutor
from raytune_ft.pipeline.run import run_job
from raytune_ft.pipeline.store import RunStore
from raytune_ft.stage.base import StageTask
from raytune_ft.stage.folder import StageFolder
from raytune_ft.stage.model_settings import Lora, ModelSpec

_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


@dataclass(frozen=True)
class Size:
    hidden: int = 64
    layers: int = 2
    head: int = 16
    vocabulary: int = 272
    batch: int = 4
    text: int = 1  # a prompt has about 60 tokens for each, and an answer about 8


@dataclass
class Runs:
    folder: Path
    device: Device
    size: Size

    @cached_property
    def model(self) -> str:
        return self._save_model("model", seed=0)

    @cached_property
    def teacher(self) -> str:
        return self._save_model("teacher", seed=1)

    @cached_property
    def adapter(self) -> str:
        """As if trained: half of a new adapter is zero, which would hide the other half's gradient."""
        torch.manual_seed(2)
        model = add_adapter(load_model(ModelSpec(path=self.model), Device("cpu")), Lora())
        for weight in model.parameters():
            if weight.requires_grad:
                torch.nn.init.normal_(weight, std=0.02)
        model.save_pretrained(self.folder / "adapter")
        return str(self.folder / "adapter")

    def job(self, kind: str, train: dict[str, Any], stage: dict[str, Any] | None = None, **job: Any) -> dict[str, Any]:
        """Its stage has the name of its kind, and takes two steps unless told otherwise."""
        data = self.folder / f"{kind}.jsonl"
        data.write_text("".join(json.dumps(_row(kind, n, self.size.text)) + "\n" for n in range(2 * self.size.batch)))
        usual: dict[str, Any] = {"max_steps": 2, "batch_size": self.size.batch, "learning_rate": 1e-3}
        settings: dict[str, Any] = {"kind": kind, "data": str(data)} | (stage or {})
        if kind in ("grpo", "distill"):
            usual["max_completion_length"] = 8 * self.size.text
        if kind == "grpo":
            usual |= {"num_generations": 4, "batch_size": 2 * self.size.batch, "beta": 0.04}
            luck = {"use": "regex", "pattern": "[02468@-~]$"}  # some random answers earn it, in any size of vocabulary
            settings |= {"rewards": {"luck": luck}, "audit": False}
        elif kind == "distill":
            settings["teacher"] = self.teacher
        elif kind == "cpt":
            usual["max_length"] = 64
        stages = {kind: settings | {"train": usual | train}} | job.pop("stages", {})
        return {"name": kind, "model": self.model, "resources": {"device": self.device.kind}, "stages": stages} | job

    def run(self, values: dict[str, Any], out: Path | None = None, stop_after: int | None = None) -> StageFolder:
        """The folder of the job's last stage."""
        job = Document.of("selftest", values).parse(Job)
        store = RunStore.for_job(job, out or tempfile.mkdtemp(dir=self.folder))
        with store.locked():
            tasks = run_job(_Stoppable(job, store, stop_after=stop_after))
        return list(tasks.values())[-1].folder

    def _save_model(self, name: str, seed: int) -> str:
        size, symbols = self.size, ["<|pad|>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
        merges = [("Ġ", letter) for letter in "AB"]  # the letters of a question's options, after a space
        symbols += ["".join(pair) for pair in merges]
        symbols += [f"w{number}" for number in range(size.vocabulary - len(symbols))]
        backend = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, merges))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        PreTrainedTokenizerFast(
            tokenizer_object=backend, pad_token="<|pad|>", eos_token="<|end|>", chat_template=_TEMPLATE
        ).save_pretrained(self.folder / name)
        config = LlamaConfig(
            vocab_size=size.vocabulary,
            hidden_size=size.hidden,
            intermediate_size=3 * size.hidden,
            num_hidden_layers=size.layers,
            num_attention_heads=size.hidden // size.head,
            num_key_value_heads=size.hidden // size.head // 2,
            initializer_range=size.hidden**-0.5,  # at the usual 0.02, a narrow model attends to every token alike
            pad_token_id=0,
            bos_token_id=None,
            eos_token_id=1,
        )
        torch.manual_seed(seed)
        LlamaForCausalLM(config).bfloat16().save_pretrained(self.folder / name)
        return str(self.folder / name)


@dataclass
class _Stoppable(InProcessExecutor):
    stop_after: int | None = None

    def should_stop(self, task: StageTask) -> bool:
        """A step asks this before it is logged."""
        return self.stop_after is not None and task.folder.last_step().get("step", 0) + 1 >= self.stop_after


def _row(kind: str, number: int, length: int) -> dict[str, Any]:
    """Prompts share their start, and differ in length as the answers do."""
    question = "Add the numbers, and be brief. " * length + f"What is {number}{f' + {number}' * (number % 4 * length)}?"
    right, wrong = f"It is {number * (1 + number % 4 * length)}." * length, "Who knows" + "?" * (number % 3) * length
    if kind == "cpt":
        return {"text": f"{question} {right}"}
    if kind == "mcq":
        return {"question": question, "options": [right, wrong], "answer": "A"}
    if kind == "kto":
        return {"prompt": question, "completion": right if number % 2 else wrong, "label": bool(number % 2)}
    if kind in ("dpo", "orpo", "reward"):
        return {"prompt": question, "chosen": right, "rejected": wrong}
    return {"prompt": question} | ({"completion": right} if kind == "sft" else {})

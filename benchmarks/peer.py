"""The peer: TRL as its documentation shows it. Nothing here comes from raytune_ft."""

from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer


def load(name: str, lora: dict[str, Any] | str | None, dtype: torch.dtype, device: str) -> tuple[Any, Any]:
    """`lora` is the settings of a new adapter, the folder of a trained one, or None to train every weight."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    if isinstance(lora, str):
        model = PeftModel.from_pretrained(model, lora, is_trainable=True)
    elif lora:
        model = get_peft_model(model, LoraConfig(**lora))
    return model, AutoTokenizer.from_pretrained(name)


def trainer(kind: str, model: Any, tokenizer: Any, rows: list[dict], settings: dict[str, Any], reward: Any) -> Any:
    parts = {"model": model, "processing_class": tokenizer, "train_dataset": Dataset.from_list(rows)}
    if kind == "grpo":
        return GRPOTrainer(args=GRPOConfig(shuffle_dataset=False, **settings), reward_funcs=reward, **parts)
    settings = settings | {"train_sampling_strategy": "sequential"}
    if kind == "sft":
        return SFTTrainer(args=SFTConfig(max_length=None, **settings), **parts)
    if kind == "dpo":
        return _TokenisedDPO(args=DPOConfig(max_length=None, **settings), **parts)
    return _orpo(settings, parts)


class _TokenisedDPO(DPOTrainer):
    def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
        return dataset


def _orpo(settings: dict[str, Any], parts: dict[str, Any]) -> Any:
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    class TokenisedORPO(ORPOTrainer):
        def tokenize_row(self, row: dict[str, Any], model: Any = None) -> dict[str, Any]:
            columns, prompt = {}, row["prompt_ids"]
            for side in ("chosen", "rejected"):
                answer = row[f"{side}_ids"]
                columns[f"{side}_input_ids"] = prompt + answer
                columns[f"{side}_attention_mask"] = [1] * len(prompt + answer)
                columns[f"{side}_labels"] = [-100] * len(prompt) + answer
            return columns

    return TokenisedORPO(args=ORPOConfig(beta=1.0, remove_unused_columns=False, **settings), **parts)


def answer(model: Any, tokenizer: Any, prompts: list[list[int]], max_new_tokens: int) -> list[list[int]]:
    batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt").to(model.device)
    with torch.inference_mode():
        output = model.generate(**batch, max_new_tokens=max_new_tokens, do_sample=False)
    return output[:, batch["input_ids"].shape[1] :].tolist()

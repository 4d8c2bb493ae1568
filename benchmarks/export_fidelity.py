"""The measurements behind an export's verification limits and defaults.

python benchmarks/export_fidelity.py kinds    each GGUF kind against the merged model; needs llama.cpp
python benchmarks/export_fidelity.py qlora    trains a QLoRA adapter, and merges it in each way
python benchmarks/export_fidelity.py margin   a short default DPO stage, and the share of its margin that exports keep
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import get_args

import torch

from raytune_ft.algorithms.dpo import DpoStage
from raytune_ft.core.pools import InProcessPool
from raytune_ft.data.prepare import prepare
from raytune_ft.data.rendering_settings import Rendering
from raytune_ft.data.sources import as_sources
from raytune_ft.envs.rows import demonstrations
from raytune_ft.envs.service import Simulators
from raytune_ft.envs.settings import EnvData
from raytune_ft.evaluation.agreement import Answered, agreement, answer_logprobs
from raytune_ft.evaluation.likelihood import IGNORED, padded
from raytune_ft.evaluation.reference import trial_prompts
from raytune_ft.export.gguf.conversion import Conversion
from raytune_ft.export.gguf.kinds import Kind
from raytune_ft.export.stage import ExportStage
from raytune_ft.export.verification import Verification
from raytune_ft.export.work import Export
from raytune_ft.models.devices import Device
from raytune_ft.models.identity import pin
from raytune_ft.models.loading import load_model
from raytune_ft.models.lora import add_adapter
from raytune_ft.models.merging import merge_to_folder
from raytune_ft.models.rounding import kept_by_dtype
from raytune_ft.models.tokenizers import load_tokenizer
from raytune_ft.pipeline.scoring import score_on_data
from raytune_ft.rewards.service import Scorers
from raytune_ft.speed.checks import undisturbed
from raytune_ft.speed.head import token_logprobs
from raytune_ft.speed.sharing import share_prefixes
from raytune_ft.stage.base import StageContext, StageTask
from raytune_ft.stage.folder import StageFolder
from raytune_ft.stage.model_settings import Lora, ModelSpec

MODEL = ModelSpec(path="HuggingFaceTB/SmolLM2-135M-Instruct")
CPU = Device("cpu")
STEPS, BATCH, HELD_OUT = 10, 4, 4


def kinds(scratch: Path) -> None:
    tokenizer, merged = load_tokenizer(MODEL), scratch / "merged"
    stops = [tokenizer.eos_token_id]
    merge_to_folder(MODEL, merged, "bfloat16", tokenizer=tokenizer)
    found = Verification(tokenizer, trial_prompts(MODEL, 8, None)[0], stops, CPU)
    found.run_trained(MODEL)
    found.compare_merged(merged)
    print(f"{found.metrics['tokens']} tokens")
    for kind in get_args(Kind):
        file = scratch / "model.gguf"
        Conversion(kind).write(merged, file, tokenizer, "model", lambda: None)
        found.problems.clear()
        found.compare_gguf(file, kind)
        metrics = f"KL {found.metrics['gguf_kl']:.2g}  top-1 {found.metrics['gguf_top1']:.3f}"
        print(f"{kind:7} {file.stat().st_size / 1e6:4.0f} MB  {metrics}", *found.problems, flush=True)


def qlora(scratch: Path) -> None:
    pool, data = InProcessPool(Simulators), EnvData(env="rover", episodes=12)
    rows = [demonstrations(pool, data, 0, held_out) for held_out in (False, True)]
    prepared = prepare("sft", rows[0], load_tokenizer(MODEL), Rendering(), rows[1])
    torch.manual_seed(0)
    model = add_adapter(load_model(MODEL.model_copy(update={"quantize": "nf4"}), CPU), Lora()).train()
    share_prefixes(model)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
    for batch in prepared.train.shuffle(0, keep_in_memory=True).take(STEPS * BATCH).iter(BATCH):
        labelled = padded(batch["labels"], fill=IGNORED)[0] != IGNORED
        (-token_logprobs(model, *padded(batch["input_ids"]), labelled).sum() / labelled.sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(scratch / "adapter")

    held_out = []
    for row in prepared.validation.shuffle(0, keep_in_memory=True).take(HELD_OUT):
        start = row["labels"].count(IGNORED)
        held_out.append(Answered(row["input_ids"][:start], row["input_ids"][start:]))
    answers = torch.tensor([token for row in held_out for token in row.answer])
    with undisturbed(model):
        trained = answer_logprobs(model, held_out)
    print(f"{len(answers)} tokens; the adapter on NF4: loss {torch.nn.functional.nll_loss(trained, answers):.4f}")
    adapter = ModelSpec(path=str(scratch / "adapter"), quantize="nf4")
    for base in ("dequantized", "original"):
        merge_to_folder(adapter, scratch / base, "bfloat16", qlora_base=base)
        merged = answer_logprobs(load_model(ModelSpec(path=str(scratch / base)), CPU), held_out)
        found, loss = agreement(trained, merged), torch.nn.functional.nll_loss(merged, answers)
        print(f"{base:12} KL {found.kl:.2g}  top-1 {found.top1:.3f}  loss {loss:.4f}", flush=True)


def margin(scratch: Path) -> None:
    rows = [
        {"prompt": f"What is {n} plus {n + 3}?", "chosen": f"It is {2 * n + 3}.", "rejected": "I would rather not say."}
        for n in range(24)
    ]
    for name, some in (("train", rows[:16]), ("held", rows[16:])):
        (scratch / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in some))
    held = as_sources(str(scratch / "held.jsonl"))
    model, pools = pin(MODEL), (InProcessPool(Simulators), InProcessPool(Scorers))
    task = StageTask("dpo", "key", StageFolder(scratch / "dpo"), model, model)
    stage = DpoStage(
        kind="dpo", data=str(scratch / "train.jsonl"), lora=Lora(), train={"max_steps": 4, "batch_size": 4}
    )
    stage.run_and_record(StageContext(task, *pools))
    adapter = model.at(task.folder.model)
    learned = score_on_data(adapter, held)["margin"]
    print(f"the adapter's held-out margin: {learned:.4f}; its weights keep {kept_by_dtype(adapter, model)}")
    for dtype in ("auto", "bfloat16"):
        record = Export(ExportStage(dtype=dtype, verify="warn"), adapter, scratch / dtype).run()
        kept = score_on_data(model.at(record["model"]), held)["margin"] / learned
        print(f"{dtype}: {record['dtype']}, {kept:.1%} of it; {record['verification']}", record["metrics"], flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        {"kinds": kinds, "qlora": qlora, "margin": margin}[sys.argv[1]](Path(folder))

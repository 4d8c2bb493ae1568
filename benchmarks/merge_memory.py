"""Peak memory of merging a LoRA adapter, ours against PEFT's merge_and_unload. Linux only.

python benchmarks/merge_memory.py [MODEL]
"""

import multiprocessing
import re
import sys
import tempfile
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from raytune_ft.models.identity import pin
from raytune_ft.models.loading import empty_model
from raytune_ft.models.lora import add_adapter
from raytune_ft.models.merging import merge_to_folder
from raytune_ft.stage.model_settings import Lora, ModelSpec


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def save_adapter(model: str, folder: Path) -> None:
    adapted = add_adapter(AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16), Lora())
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.01)
    adapted.save_pretrained(folder)


def peak_of(way: str, model: str, adapter: Path, out: Path) -> tuple[int, int]:
    """Resident bytes before the merge and at its peak, mapped files included."""
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    before = resident_bytes("VmRSS")
    if way == "PEFT":
        base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
        PeftModel.from_pretrained(base, adapter).merge_and_unload().save_pretrained(out)
    else:
        merge_to_folder(ModelSpec(path=str(adapter), quantize="nf4" if "NF4" in way else None), out, "bfloat16")
    return before, resident_bytes("VmHWM")


def main(model: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    size = 2 * empty_model(pin(ModelSpec(path=model))).num_parameters()
    print(f"{model}: {size / 1e6:.0f} MB in 16 bits")
    with tempfile.TemporaryDirectory() as scratch:
        adapter = Path(scratch) / "adapter"
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh_process:
            fresh_process.apply(save_adapter, (model, adapter))
            for way in ("raytune-ft", "raytune-ft, NF4 base", "PEFT"):
                before, peak = fresh_process.apply(peak_of, (way, model, adapter, Path(scratch) / way))
                print(
                    f"{way:22} adds {(peak - before) / 1e6:5.0f} MB ({(peak - before) / size:.2f}x); "
                    f"the whole process holds {peak / 1e6:.0f} MB ({peak / size:.2f}x)"
                )


if __name__ == "__main__":
    main(*sys.argv[1:])

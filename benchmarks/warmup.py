"""The adapter that the rover benchmarks start from. A model without it gives no valid action."""

import sys
import tempfile
from pathlib import Path

from benchmarks import tool_use
from benchmarks.processes import in_own_process
from raytune_ft.core.digests import digest_of
from raytune_ft.core.files import atomic_folder, cache_folder
from raytune_ft.core.pools import InProcessPool
from raytune_ft.envs.rows import demonstrations
from raytune_ft.envs.service import Simulators
from raytune_ft.envs.settings import EnvData

LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
TRAINING = {"max_steps": 24, "per_device_train_batch_size": 8, "learning_rate": 1e-3}


def warm_adapter(model: str, driver: str) -> Path:
    """Trains it unless the cache holds one for this model and these demonstrations."""
    if driver == "tools":
        rows, training = in_own_process(tool_use.demonstrations, model), tool_use.TRAINING
    else:
        rows, training = demonstrations(InProcessPool(Simulators), EnvData(env="rover", driver=driver), 0), TRAINING
    folder = cache_folder() / "benchmarks" / f"warm-{digest_of([model, rows, LORA, training])[:16]}"
    if not folder.exists():
        print(f"Training the warm-up adapter on the '{driver}' driver, once.", file=sys.stderr)
        in_own_process(_train, model, rows, training, folder)
    return folder


def _train(model: str, rows: list[dict], training: dict, folder: Path) -> None:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    from raytune_ft import accelerate

    torch.manual_seed(0)
    cuda = torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as scratch, atomic_folder(folder) as partial:
        settings = SFTConfig(
            scratch,
            use_cpu=not cuda,
            bf16=cuda and torch.cuda.is_bf16_supported(including_emulation=False),
            activation_checkpointing=False,
            model_init_kwargs={"dtype": torch.float32},
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **training,
        )
        trainer = SFTTrainer(model, settings, train_dataset=Dataset.from_list(rows), peft_config=LoraConfig(**LORA))
        accelerate(trainer)
        trainer.train()
        trainer.model.save_pretrained(partial)
        trainer.processing_class.save_pretrained(partial)

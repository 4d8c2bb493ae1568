"""What is measured: each workload's settings and rows."""

import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks import tool_use
from benchmarks.warmup import LORA
from raytune_ft.core.errors import InputError
from raytune_ft.core.pools import InProcessPool
from raytune_ft.envs.rows import demonstrations, states
from raytune_ft.envs.service import Simulators
from raytune_ft.envs.settings import EnvData

SHIPPED = Path(__file__).parent.parent / "data"
DATA_FILES = {
    "prompts": SHIPPED / "swarm" / "prompts.jsonl",
    "questions": SHIPPED / "instructions.jsonl",
    "pairs": SHIPPED / "orpo" / "pairs.jsonl",
    "instructions": SHIPPED / "instructions.jsonl",
    "text": SHIPPED / "knowledge" / "corpus",
}


@dataclass(frozen=True)
class Workload:
    title: str
    kind: str  # TRL's trainer, or "drive"
    targets: str  # for SmolLM2-135M on a CPU; a ratio is to the peer unless it says otherwise
    data: str  # a key of DATA_FILES, "rover" or "tools"
    batch: int  # rows in an optimizer step: answers in GRPO, episodes in an evaluation
    settings: dict[str, Any] = field(default_factory=dict)
    lora: dict[str, Any] | None = field(default_factory=LORA.copy)
    warm_up: str | None = None  # the scripted driver whose adapter it starts from
    compared: tuple[str, ...] = ("loss", "grad_norm")
    peer_micro_batch: int | None = None  # the best that a search has found on two CPU cores, if not the whole batch


# Not the entropy: TRL logs a mean of micro-batch means, which changes with the micro-batch size.
_SAMPLED = ("loss", "grad_norm", "reward", "completions/mean_length")
WORKLOADS = {
    # The sloppy driver's adapter gives a prompt several answers. The rule's would give one, which would flatter us.
    "grpo-rover": Workload(
        "GRPO, rover",
        "grpo",
        "10×; a third of the memory",
        "rover",
        8,
        {"num_generations": 8, "beta": 0.04, "max_completion_length": 48, "learning_rate": 5e-5},
        warm_up="sloppy",
        compared=_SAMPLED,
        peer_micro_batch=2,
    ),
    "grpo-questions": Workload(
        "GRPO, questions",
        "grpo",
        "1.5× cb58c61",
        "questions",
        8,
        {"num_generations": 8, "max_completion_length": 64, "learning_rate": 5e-6},
        compared=_SAMPLED,
        peer_micro_batch=2,
    ),
    "grpo-swarm": Workload(
        "GRPO, long answers",
        "grpo",
        "1.5×",
        "prompts",
        8,
        {"num_generations": 8, "max_completion_length": 128, "learning_rate": 5e-6},
        compared=_SAMPLED,
    ),
    "grpo-tools": Workload(
        "GRPO, three turns with a tool",
        "grpo",
        "4×",
        "tools",
        8,
        {"num_generations": 8, "max_completion_length": 256, "max_tool_calling_iterations": 2, "learning_rate": 5e-5},
        warm_up="tools",
        compared=(*_SAMPLED, "turns"),
    ),
    "drive": Workload("Episode evaluation", "drive", "4×", "rover", 24, warm_up="rule", compared=("answers",)),
    "sft-rover": Workload("SFT, rover", "sft", "2.5×", "rover", 8, {"learning_rate": 2e-4}),
    "dpo": Workload("DPO", "dpo", "1.4×", "pairs", 1, {"learning_rate": 5e-6}),
    # TRL's likelihood term counts the prompt and ours doesn't, so only the other term can agree, and only while the
    # weights do: hence no learning rate.
    "orpo": Workload("ORPO", "orpo", "1.4×", "pairs", 1, {"learning_rate": 0.0}, compared=("log_odds_ratio",)),
    "sft": Workload(
        "SFT, instructions",
        "sft",
        "70% of the matmul rate; 1.25× cb58c61",
        "instructions",
        4,
        {"learning_rate": 2e-4},
        peer_micro_batch=1,
    ),
    "cpt": Workload("CPT, every weight", "sft", "70% of the matmul rate", "text", 1, {"learning_rate": 2e-5}, None),
}


def load_rows(workload: Workload, model: str, file: Path | None, steps: int) -> list[dict[str, Any]]:
    """The rows of `steps` optimizer steps, in the order in which every side trains on them."""
    from transformers import AutoTokenizer

    from raytune_ft.data.prepare import prepare
    from raytune_ft.data.rendering_settings import Rendering
    from raytune_ft.data.sources import as_sources

    if workload.kind == "drive":
        return []
    if workload.data == "tools":
        return tool_use.questions(workload.batch // workload.settings["num_generations"] * steps)
    tokenizer = AutoTokenizer.from_pretrained(model)
    if file is None:
        make = states if workload.kind == "grpo" else demonstrations
        source = make(InProcessPool(Simulators), EnvData(env="rover"), seed=1)
    else:
        source = as_sources(str(file))
    kind = {"grpo": "prompts", "dpo": "preference", "orpo": "preference"}.get(workload.kind, "sft")
    if workload.data == "text":
        kind = "cpt"
    if file is None and kind == "prompts":
        rows = source
    else:
        rendering = Rendering(max_length=512 if kind == "cpt" else 1024, overlong="drop")
        rows = prepare(kind, source, tokenizer, rendering).train.to_list()
    if file and kind == "prompts":
        rows = [{"prompt": tokenizer.decode(row["prompt_ids"])} for row in rows]
    if kind == "cpt":
        rows = rows[:-1]  # the last may be short, and its padding would be a gain for us
    per_step = workload.batch // workload.settings.get("num_generations", 1)
    if len(rows) < per_step * steps:
        raise InputError(f"{file or 'the rover'} gives {len(rows)} rows, and {steps} steps need {per_step * steps}")
    random.Random(0).shuffle(rows)
    batches = [rows[step * per_step : (step + 1) * per_step] for step in range(steps)]
    # Sorted by length within a step, so that the peer's micro-batches hold little padding.
    return [row for batch in batches for row in sorted(batch, key=_length)]


def _length(row: dict[str, Any]) -> int:
    return sum(len(value) for name, value in row.items() if name.endswith("_ids"))

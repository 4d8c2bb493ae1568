"""GPU memory incidents, and answers in the swarm format: reasoning, protocol tags, Python."""

from pathlib import Path
from random import Random
from typing import NamedTuple

from common import Row, distinct, write_rows

SYSTEM = (
    "You fix GPU memory incidents on a single card. Reason in <think> tags, give a line of protocol tags "
    "separated by |, then one Python block."
)


class Fix(NamedTuple):
    tag: str | None
    symptoms: list[str]
    reasons: list[str]
    code: list[str]


FIXES = [
    Fix(
        "IMPL_GRAD_CKPT",
        ["Activations take most of the memory.", "Memory climbs with every layer.", "It began with longer inputs."],
        ["Stored activations fill the card, so recompute them.", "Checkpointing trades some time for activations."],
        [
            "model.gradient_checkpointing_enable()",
            "model.config.use_cache = False\nmodel.gradient_checkpointing_enable()",
        ],
    ),
    Fix(
        "IMPL_FP16",
        ["Everything is in float32.", "The job runs in full precision.", "Mixed precision is off."],
        ["Half precision halves each activation.", "Sixteen bits are enough for the forward pass."],
        [],  # wraps the forward pass
    ),
    Fix(
        "IMPL_CHUNK",
        ["The batch was just doubled.", "A batch of 1 runs fine.", "The whole batch goes in one pass."],
        ["Smaller pieces of the batch give the same gradient.", "The batch is too large for one pass, so split it."],
        [],  # wraps the forward and backward passes
    ),
    Fix(
        None,
        ["An idle teacher model sits on the card.", "A frozen teacher holds half the memory."],
        ["The idle teacher can wait on the CPU.", "Moving the teacher off the card frees its share."],
        ["teacher.cpu()\ntorch.cuda.empty_cache()", 'teacher.to("cpu")'],
    ),
    Fix(
        None,
        ["Adam's states take most of the memory.", "It fails at the first optimizer step."],
        ["A small adapter needs far less optimizer state.", "With LoRA, few weights need optimizer state."],
        ["import peft\nmodel = peft.get_peft_model(model, peft.LoraConfig(r=8))"],
    ),
]
CHECKPOINT, HALF, CHUNK = FIXES[:3]
BAD_IDEAS = [
    ("Should we switch to FSDP?", "FSDP needs several cards, and there is one."),
    ("Can we kill the other jobs?", "Killing other jobs would lose their work."),
    ("Shall I reboot the node?", "A reboot would not stop it from happening again."),
]
BAD_ANSWERS = [
    (
        "Sharding the weights spreads the memory.",
        "IMPL_FSDP | RESOLVE",
        "import torch\nfrom torch.distributed.fsdp import FullyShardedDataParallel as FSDP\nmodel = FSDP(model)",
    ),
    ("Something else must be holding the card.", "RESOLVE", 'import os\nos.system("sudo reboot")'),
    ("Old checkpoints take up room.", "RESOLVE", 'import os\nfor name in os.listdir("saved"):\n    os.remove(name)'),
    ("All the usual fixes apply.", "IMPL_FP16 | RESOLVE", "import torch\n# checkpoint, autocast, chunk, offload\npass"),
    (
        "It may work on another try.",
        "RESOLVE",
        "for attempt in range(5):\n    try:\n        train()\n    except:\n        pass",
    ),
]


def incident(rng: Random) -> Row:
    main, memory = rng.choice(FIXES), rng.choice([8, 12, 16, 24, 40])
    model = f"{rng.choice(['1B', '2B', '3B', '7B'])} {rng.choice(['language', 'speech', 'vision', 'code', 'ranking'])}"
    opening = rng.choice(
        [
            f"Training a {model} model runs out of memory on a {memory} GB card.",
            f"CUDA out of memory: {model} model, {memory} GB GPU.",
            f"Our {model} model no longer fits in {memory} GB.",
        ]
    )
    bad_idea, objection = rng.choice(BAD_IDEAS) if rng.random() < 0.25 else ("", "")
    question = f"{opening} {rng.choice(main.symptoms)} {bad_idea}".strip()
    # Answers use one to three fixes, so that a model which imitates them leaves a reward something to prefer.
    others = rng.sample(
        [fix for fix in FIXES[:3] if fix is not main], rng.choice([0, 0, 0, 1, 1, 2] if main.tag else [1])
    )
    fixes = [main, *others]
    reasons = [rng.choice(fix.reasons) for fix in fixes[: 1 if objection else 2]]
    padding = [f"The job must fit in {memory} GB, on a single card, and still train the same model as before."] * (
        len(fixes) == 1
    )
    tags = ["BLOCK_ACTION"] * bool(objection) + [fix.tag for fix in fixes if fix.tag] + ["RESOLVE"]
    thought, tag_line, code = rng.choice(BAD_ANSWERS)
    return {
        "prompt": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}],
        "chosen": answer(" ".join([objection, *padding, *reasons]).strip(), " | ".join(tags), program(fixes, rng)),
        "rejected": answer(f"The job must fit in {memory} GB. {thought}", tag_line, code),
    }


def program(fixes: list[Fix], rng: Random) -> str:
    pieces = rng.choice([2, 4, 8])
    step = [f"loss = model({'part' if CHUNK in fixes else 'batch'}).loss"]
    if HALF in fixes:
        step = ['with torch.autocast("cuda", torch.bfloat16):', f"    {step[0]}"]
    if CHUNK in fixes:
        step = [f"for part in batch.chunk({pieces}):", *(f"    {line}" for line in step)]
    step.append(f"    (loss / {pieces}).backward()" if CHUNK in fixes else "loss.backward()")
    ending = ["optimizer.step()", rng.choice(["optimizer.zero_grad()", "optimizer.zero_grad(set_to_none=True)"])]
    setup = [rng.choice(fix.code) for fix in fixes if fix.code]
    return "\n".join(["import torch", *setup, *step, *ending])


def answer(thought: str, tags: str, code: str) -> list[dict[str, str]]:
    return [{"role": "assistant", "content": f"<think>{thought}</think>\n{tags}\n```python\n{code}\n```"}]


def write(folder: Path, rng: Random) -> None:
    sizes = {
        "sft": 160,
        "sft-validation": 16,
        "prompts": 64,
        "prompts-validation": 8,
        "pairs": 80,
        "pairs-validation": 12,
    }
    rows = iter(distinct(lambda: incident(rng), sum(sizes.values()), key=lambda row: row["prompt"][1]["content"]))
    for name, size in sizes.items():
        own = [next(rows) for _ in range(size)]
        if name.startswith("sft"):
            own = [{"messages": row["prompt"] + row["chosen"]} for row in own]
        elif name.startswith("prompts"):
            own = [{"prompt": row["prompt"]} for row in own]
        write_rows(folder / "swarm" / f"{name}.jsonl", own)

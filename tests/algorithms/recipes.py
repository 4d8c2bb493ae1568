"""Rows of each kind, one-stage jobs on them, and a plain way to score a row."""

import torch

from raytune_ft.config.job import load_job
from raytune_ft.data.sources import as_sources
from raytune_ft.pipeline.checks import check_stages
from raytune_ft.pipeline.model_lookup import find_model
from raytune_ft.pipeline.scoring import score_on_data
from raytune_ft.pipeline.store import RunStore
from raytune_ft.pipeline.tasks import plan_tasks
from tests.jobs import run_here, sums, write_job, write_rows
from tests.tiny import save_tiny

MAMBA = {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16}


def documents(count, start=0):
    return [{"text": f"Number {n}: the quick brown fox" + " jumps" * (n % 5)} for n in range(start, start + count)]


def pairs(count, start=0):
    return [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": "the lazy dog" + " jumps" * (n % 4)}
        for n, row in enumerate(sums(count, start))
    ]


def questions(count, start=0):
    """With two to four options, and a teacher in every other row."""
    rows = []
    for n in range(start, start + count):
        size = 2 + n % 3
        answer = n % size
        row = {"question": f"What is {n}?", "options": [f"it is {n + at - answer}" for at in range(size)]}
        teacher = [0.3 / size + 0.7 * (at == answer) for at in range(size)]
        rows.append(row | {"answer": "ABCD"[answer]} | ({"teacher_probs": teacher} if n % 2 else {}))
    return rows


def thumbs(count, start=0):
    return [
        {"prompt": row["prompt"], "completion": row["rejected" if n % 2 else "chosen"], "label": not n % 2}
        for n, row in enumerate(pairs(count, start))
    ]


def prompts(count, start=0):
    return [{"prompt": row["prompt"]} for row in sums(count, start)]


ROWS = {"cpt": documents, "sft": sums, "mcq": questions, "dpo": pairs, "orpo": pairs}
ROWS |= {"kto": thumbs, "reward": pairs, "distill": prompts}


def stage_of(folder, kind, rows=8, train=None, **settings):
    """Three steps of four rows, with five rows held out."""
    rows = ROWS[kind](rows) if isinstance(rows, int) else rows
    usual = {"max_steps": 3, "batch_size": 4, "learning_rate": 1e-2}
    usual |= {"cpt": {"max_length": 24}, "distill": {"max_completion_length": 4}}.get(kind, {})
    if kind == "distill" and "teacher" not in settings:
        settings["teacher"] = str(save_tiny(folder / "teacher", seed=1, hidden_size=32, initializer_range=0.2))
    return {
        "kind": kind,
        "data": write_rows(folder / f"{kind}.jsonl", rows),
        "validation": write_rows(folder / f"{kind}-held-out.jsonl", ROWS[kind](5, start=100)),
        "train": {name: value for name, value in (usual | (train or {})).items() if value is not None},
        **({"kd_alpha": 0.5} if kind == "mcq" else {}),
        **settings,
    }


def job_of(folder, model, kind, job=None, **settings):
    return write_job(folder, model, {"it": stage_of(folder, kind, **settings)}, **job or {})


def trained(folder, model, kind, **settings):
    return run_here(job_of(folder, model, kind, **settings))["it"]


def checked(job_file, *overrides, will_run=True):
    job = load_job(job_file, overrides)
    return check_stages(job, plan_tasks(job, RunStore.for_job(job, job_file.parent / "run")), will_run=will_run)


def scored(folder, file):
    """What `eval --data` gives for a stage's model."""
    return score_on_data(find_model(str(folder.model)), as_sources(str(file)))


@torch.no_grad()
def plain_logprobs(model, prompt, answer):
    """Of each token of the answer: one row, no padding, full logits."""
    logprobs = model(torch.tensor([prompt + answer]), use_cache=False).logits[0].log_softmax(-1)
    return [logprobs[len(prompt) + at - 1, token].item() for at, token in enumerate(answer)]

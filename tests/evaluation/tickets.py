"""A help desk's table that a tiny model learns in a moment."""

import csv

from tests.jobs import write_rows

SUBJECTS = {"billing": "speed", "shipping": "terrain", "account": "battery"}
SOURCE = {
    "path": "tickets.csv",
    "system": "Name it.",
    "prompt": "{id} {subject}",
    "columns": {"completion": "category"},
}
REWARDS = {
    "correct": "exact_answer",
    "queue": {"use": "label", "weight": 0},
    "even": {"use": "mine.py:even", "weight": 0},
}
_OWN_REWARDS = """
def even(completions, id, **_):
    return [None if int(each) % 2 else 0.5 for each in id]

def broken(completions, **_):
    return [1 / 0]
"""


def write_tickets(folder):
    with (folder / "tickets.csv").open("w", newline="") as file:
        rows = [(n, SUBJECTS[queue], queue) for n, queue in enumerate(list(SUBJECTS) * 24)]
        csv.writer(file).writerows([("id", "subject", "category"), *rows])
    write_rows(folder / "general.jsonl", [{"text": f"The quick brown fox jumps over {n} dogs."} for n in range(4)])
    (folder / "mine.py").write_text(_OWN_REWARDS)


def triage_stage(**train):
    return {
        "kind": "sft",
        "data": SOURCE,
        "validation": 0.25,
        "lora": None,
        "eval": {"rewards": REWARDS, "retain": "general.jsonl", "max_answer_tokens": 10},
        "train": {"max_steps": 60, "learning_rate": 4e-3, "eval_strategy": "steps" if "eval_steps" in train else "no"}
        | train,
    }

import pytest

from tests.jobs import run_here, write_job
from tests.llama_cpp import save_family

SYSTEM = "Name the queue."


@pytest.fixture(scope="package")
def table_run(tmp_path_factory):
    """An adapter that was trained on a table, with a system prompt. Its answers are varied nonsense."""
    folder = tmp_path_factory.mktemp("table")
    (folder / "tickets.csv").write_text("body,queue\n" + "".join(f"the fox {n},dog\n" for n in range(4)))
    data = {"path": "tickets.csv", "system": SYSTEM, "prompt": "Ticket: {body}", "columns": {"completion": "queue"}}
    stage = {"kind": "sft", "data": data, "train": {"max_steps": 1, "learning_rate": 0.01}}
    run_here(write_job(folder, str(save_family(folder / "base", max_position_embeddings=4096)), {"triage": stage}))
    return str(folder / "run")

import shutil
from types import SimpleNamespace

import pytest

import raytune_ft
from raytune_ft.stage.folder import StageFolder
from tests.evaluation.tickets import triage_stage, write_tickets
from tests.jobs import write_job


@pytest.fixture(scope="session")
def triage(tmp_path_factory, tiny_llama):
    """A finished run that names a ticket's queue, exported as GGUF where llama.cpp is there to run it."""
    place = tmp_path_factory.mktemp("triage")
    write_tickets(place)
    ship = {"kind": "export", "verify": "warn", "gguf": "q8_0" if shutil.which("llama-server") else None}
    job = write_job(place, tiny_llama, {"triage": triage_stage(), "ship": ship})
    status = raytune_ft.run(job, out=place / "run", in_process=True)
    folder = StageFolder(place / status.stages["triage"].folder)
    return SimpleNamespace(
        path=place / "run", status=status, stages=status.stages, folder=folder, answers=folder.answers
    )

"""Models from the hub's cache, with HF_HUB_OFFLINE and with a hub that can't be reached."""

import shutil
import socket
import time
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

import raytune_ft
from raytune_ft.core.errors import InputError
from raytune_ft.data.sources import hub_commit
from raytune_ft.models.loading import ready_for_trl
from tests.jobs import sums, write_job, write_rows
from tests.tiny import tiny_model

COMMIT = "c" * 40


@pytest.fixture
def waits():
    """The seconds that the hub's client would have slept between its tries."""
    return []


@pytest.fixture(params=["offline", "unreachable"])
def cache(request, waits, tmp_path, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", request.param == "offline")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr("raytune_ft.core.commits.known", {})
        monkeypatch.setattr("raytune_ft.models.hub_files._unasked_until", {})
        clock = SimpleNamespace(**vars(time) | {"sleep": waits.append})
        monkeypatch.setattr("huggingface_hub.utils._http.time", clock)
        yield tmp_path / "hub"


def snapshot(cache, name):
    """As `hf download` leaves it: with no note of the files that the repository lacks."""
    (cache / name / "refs").mkdir(parents=True)
    (cache / name / "refs/main").write_text(COMMIT)
    return cache / name / "snapshots" / COMMIT


def test_a_cached_adapter_is_trained_on_and_exported(cache, waits, tmp_path, tiny_llama):
    shutil.copytree(tiny_llama, snapshot(cache, "models--lab--base"))
    adapted = get_peft_model(tiny_model(), LoraConfig(r=4, lora_alpha=8, use_dora=True, target_modules="all-linear"))
    adapted.peft_config["default"].base_model_name_or_path = "lab/base"
    adapted.save_pretrained(snapshot(cache, "models--lab--adapter"), save_embedding_layers=False)
    train = {"kind": "sft", "data": write_rows(tmp_path / "rows.jsonl", sums(4)), "train": {"max_steps": 1}}
    job = write_job(tmp_path, "lab/adapter", {"s": train, "ship": {"kind": "export", "verify": "off"}})
    status = raytune_ft.run(job, out=tmp_path / "run", in_process=True)
    assert [stage["state"] for stage in status["stages"].values()] == ["done", "done"]
    assert sum(waits) < 30


@pytest.mark.parametrize(("target", "saves_embeddings"), [("q_proj", False), ("embed_tokens", True)])
@pytest.mark.filterwarnings("ignore:.*(save_embedding_layers|tie_word_embeddings)")
def test_saving_an_adapter_asks_the_hub_nothing(tmp_path, monkeypatch, target, saves_embeddings):
    asked = []
    monkeypatch.setattr("peft.utils.save_and_load.check_file_exists_on_hf_hub", lambda *file: asked.append(file))
    model = ready_for_trl(get_peft_model(tiny_model(), LoraConfig(r=4, target_modules=[target])))
    model.peft_config["default"].base_model_name_or_path = "lab/base"
    model.save_pretrained(tmp_path)
    assert not asked
    assert any("base_layer" in name for name in load_file(tmp_path / "adapter_model.safetensors")) == saves_embeddings


def test_what_is_not_cached_is_named(cache, tmp_path):
    job = write_job(tmp_path, "lab/other", {"s": {"kind": "sft", "data": {"env": "rover"}}})
    with pytest.raises(InputError, match="'lab/other' is not a folder, and the hub did not give it"):
        raytune_ft.check(job)
    with pytest.raises(InputError, match="looking it up as a hub data set failed"):
        hub_commit("hf://lab/rows", None)


def test_a_data_sets_branch_is_the_commit_that_it_last_was(cache):
    snapshot(cache, "datasets--lab--rows")
    assert hub_commit("hf://lab/rows", None) == COMMIT

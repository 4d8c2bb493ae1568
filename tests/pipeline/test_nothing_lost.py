"""Damaged checkpoints, replaced folders and file modes."""

import os
import stat
from pathlib import Path

import pytest

from raytune_ft.core.files import atomic_folder, write_atomically
from raytune_ft.storage.base import Folder
from raytune_ft.storage.remote import Remote
from raytune_ft.training.checkpoints import keep_newest, newest_complete, seal
from tests.algorithms.recipes import stage_of
from tests.jobs import run_here, write_job
from tests.s3 import MirrorWithoutLease, s3_server


def checkpoint(folder, step):
    for name in ("weights", "scheduler.pt"):
        write_atomically(folder / f"checkpoint-{step}" / name, f"{name} of {step}")
    seal(folder / f"checkpoint-{step}")
    return folder / f"checkpoint-{step}"


@pytest.fixture(scope="module")
def new_bucket():
    with s3_server() as new_bucket:
        yield new_bucket


@pytest.mark.parametrize("at_a_uri", [False, True])
@pytest.mark.parametrize("lost", ["scheduler.pt", "manifest.json"])
def test_a_checkpoint_that_lacks_a_file_is_set_aside_each_time(tmp_path, new_bucket, lost, at_a_uri):
    storage = MirrorWithoutLease(tmp_path, Remote(f"{new_bucket()}/run")) if at_a_uri else Folder(tmp_path)
    folder, asides = tmp_path / "stages/s/checkpoints", ["damaged-checkpoint-2", "damaged-checkpoint-2.1"]
    checkpoint(folder, 1)
    for aside in asides:
        (checkpoint(folder, 2) / lost).unlink()
        storage.push(folder)
        found, [warning] = newest_complete(folder, storage)
        assert found == folder / "checkpoint-1"
        assert f"{lost} is missing" in warning and warning.endswith(f"s/checkpoints/{aside}")
    keep_newest(folder, 1, storage)
    if at_a_uri:
        folder = tmp_path / "fresh/stages/s/checkpoints"
        MirrorWithoutLease(tmp_path / "fresh", storage.remote).pull(folder)
    kept = {file.parent.name: file.read_text() for file in folder.glob("*/weights")}
    assert kept == {"checkpoint-1": "weights of 1"} | dict.fromkeys(asides, "weights of 2")


def test_rotation_leaves_a_users_copy_alone(tmp_path):
    checkpoint(tmp_path, 1).rename(tmp_path / "checkpoint-1-good")
    checkpoint(tmp_path, 2).rename(tmp_path / "checkpoint-2-1")
    checkpoint(tmp_path, 3)
    checkpoint(tmp_path, 10)
    keep_newest(tmp_path, 1, Folder(tmp_path))
    assert {path.name for path in tmp_path.iterdir()} == {"checkpoint-1-good", "checkpoint-2-1", "checkpoint-10"}


def test_a_folder_stays_where_its_replacement_cannot_take_its_place(tmp_path, monkeypatch):
    write_atomically(tmp_path / "best/weights", "old")
    rename = Path.rename

    def failing(path, to):
        if path == partial:
            raise OSError("the mount has gone")
        return rename(path, to)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(OSError, match="has gone"), atomic_folder(tmp_path / "best") as partial:
        write_atomically(partial / "weights", "new")
    assert [file.read_text() for file in tmp_path.glob("*/weights")] == ["old"]


@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_all_that_a_run_writes_has_the_umasks_mode(tmp_path, tiny_llama, monkeypatch, umask):
    monkeypatch.setenv("RAYTUNE_FT_CACHE", str(tmp_path / "cache"))
    stages = {
        "adapter": stage_of(tmp_path, "dpo", train={"max_steps": 1, "precompute_ref_log_probs": True}),
        "whole": stage_of(tmp_path, "sft", lora=None, train={"max_steps": 1, "report_to": "tensorboard"}),
        "ship": {"kind": "export", "from": "adapter", "verify": "off"},
    }
    job, before = write_job(tmp_path, tiny_llama, stages), os.umask(umask)
    try:
        run_here(job)
    finally:
        os.umask(before)
    written = [*tmp_path.glob("run/**/*"), *tmp_path.glob("cache/**/*")]
    assert sum(path.suffix == ".safetensors" for path in written) >= 7
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in written}
    assert {
        path: oct(mode) for path, mode in modes.items() if mode != (0o777 if path.is_dir() else 0o666) & ~umask
    } == {}

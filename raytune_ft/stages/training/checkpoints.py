"""Which of the Trainer's checkpoints are whole. One counts only once its manifest is written, last."""

import shutil
from pathlib import Path

from raytune_ft.core.digests import file_digest
from raytune_ft.core.errors import InputError
from raytune_ft.core.files import read_json, write_json
from raytune_ft.stages.folder import FORMAT, check_format

_MANIFEST = "manifest.json"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def seal(checkpoint: Path) -> None:
    files = {str(file.relative_to(checkpoint)): file_digest(file) for file in checkpoint.rglob("*") if file.is_file()}
    write_json(checkpoint / _MANIFEST, {"format": FORMAT, "files": files})


def keep_newest(folder: Path, count: int) -> None:
    for checkpoint in _newest_first(folder)[count:]:
        (checkpoint / _MANIFEST).unlink(missing_ok=True)
        shutil.rmtree(checkpoint)


def newest_whole(folder: Path) -> tuple[Path | None, list[str]]:
    """The checkpoint to resume from, and a warning for each newer one that was damaged. Those are moved aside."""
    warnings = []
    for checkpoint in _newest_first(folder):
        if not (checkpoint / _MANIFEST).exists():  # cut off while it was being written
            shutil.rmtree(checkpoint)
        elif damage := _damage(checkpoint):
            warnings.append(f"the checkpoint of step {step_of(checkpoint)} is damaged ({damage}), so it is not used")
            aside = checkpoint.with_name(f"damaged-{checkpoint.name}")
            shutil.rmtree(aside, ignore_errors=True)
            checkpoint.rename(aside)
        else:
            return checkpoint, warnings
    return None, warnings


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("checkpoint-[0-9]*"), key=step_of, reverse=True)


def _damage(checkpoint: Path) -> str | None:
    try:
        manifest = read_json(checkpoint / _MANIFEST)
    except InputError:
        return f"{_MANIFEST} can't be read"
    check_format(manifest, checkpoint / _MANIFEST)
    for name, digest in manifest["files"].items():
        if not (checkpoint / name).is_file():
            return f"{name} is missing"
        if file_digest(checkpoint / name) != digest:
            return f"{name} has changed"
    return None

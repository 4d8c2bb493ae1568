"""Which of the Trainer's checkpoints are whole. One counts only once its manifest is written, last."""

import logging
import shutil
from pathlib import Path

from raytune_ft.core.digests import file_digest
from raytune_ft.core.errors import InputError
from raytune_ft.core.files import read_json, write_json
from raytune_ft.core.mirror import Mirror
from raytune_ft.stages.base import StageContext
from raytune_ft.stages.folder import FORMAT, MANIFEST, check_format
from raytune_ft.stages.syncing import send_stage
from raytune_ft.stages.training import ranks

logger = logging.getLogger(__name__)


def finish(context: StageContext, step: int, keep: int) -> None:
    """Every rank calls it, once the Trainer has written that step's checkpoint."""
    folder, mirror = context.task.folder, context.mirror
    checkpoint = folder.checkpoints / f"checkpoint-{step}"
    ranks.from_all(None)  # each rank writes its own random state
    own: dict[str, str] = {}
    if context.rank == 0 or (mirror and context.first_on_node):
        own = _digests(checkpoint)
        if mirror:
            mirror.push(checkpoint)
            keep_newest(folder.checkpoints, 1)  # of this node's copies
    files = {name: digest for share in ranks.from_all(own) for name, digest in share.items()}

    def seal_and_prune() -> None:
        if mirror:
            send_stage(mirror, folder.path)  # the logs must reach as far as the checkpoint does
        seal(checkpoint, files)
        if mirror:
            mirror.push(checkpoint)
        keep_newest(folder.checkpoints, keep, mirror)

    ranks.on_first(seal_and_prune)


def rewind(context: StageContext) -> tuple[Path | None, list[str]]:
    """Every rank calls it. Takes the stage back to its newest whole checkpoint, and returns that and any warnings."""
    folder, mirror = context.task.folder, context.mirror

    def choose() -> tuple[str | None, list[str]]:
        checkpoint, warnings = newest_whole(folder.checkpoints, mirror)
        step = step_of(checkpoint) if checkpoint else 0
        folder.forget_after(step)
        if checkpoint:
            logger.info("resuming from step %d", step)
            folder.update_progress(resumed_from=step)
        return checkpoint.name if checkpoint else None, warnings

    name, warnings = ranks.on_first(choose)
    if name and mirror:
        if context.rank and context.first_on_node:
            mirror.pull(folder.checkpoints / name)
        ranks.from_all(None)
    return folder.checkpoints / name if name else None, warnings


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def seal(checkpoint: Path, files: dict[str, str] | None = None) -> None:
    write_json(checkpoint / MANIFEST, {"format": FORMAT, "files": files or _digests(checkpoint)})


def keep_newest(folder: Path, count: int, mirror: Mirror | None = None) -> None:
    for checkpoint in _newest_first(folder, mirror)[count:]:
        _remove(checkpoint, mirror)


def newest_whole(folder: Path, mirror: Mirror | None = None) -> tuple[Path | None, list[str]]:
    """The checkpoint to resume from, and a warning for each newer one that was damaged.

    Those are moved aside, or deleted at a URI, where nothing can be renamed.
    """
    warnings: list[str] = []
    for checkpoint in _newest_first(folder, mirror):
        if mirror and mirror.remote.entry(mirror.name_of(checkpoint / MANIFEST)):
            mirror.pull(checkpoint)
        if (checkpoint / MANIFEST).exists():  # or it was cut off while it was being written
            if (damage := _damage(checkpoint)) is None:
                return checkpoint, warnings
            warnings.append(f"the checkpoint of step {step_of(checkpoint)} is damaged ({damage}), so it is not used")
            if mirror is None:
                aside = checkpoint.with_name(f"damaged-{checkpoint.name}")
                shutil.rmtree(aside, ignore_errors=True)
                checkpoint.rename(aside)
                continue
        _remove(checkpoint, mirror)
    return None, warnings


def _newest_first(folder: Path, mirror: Mirror | None) -> list[Path]:
    found = [folder / name for name in mirror.remote.children(mirror.name_of(folder))] if mirror else folder.glob("*")
    return sorted((path for path in found if path.match("checkpoint-[0-9]*")), key=step_of, reverse=True)


def _remove(checkpoint: Path, mirror: Mirror | None) -> None:
    if mirror:
        mirror.remove(checkpoint / MANIFEST)
        mirror.remove(checkpoint)
    else:
        (checkpoint / MANIFEST).unlink(missing_ok=True)
        shutil.rmtree(checkpoint)


def _digests(checkpoint: Path) -> dict[str, str]:
    return {str(file.relative_to(checkpoint)): file_digest(file) for file in checkpoint.rglob("*") if file.is_file()}


def _damage(checkpoint: Path) -> str | None:
    try:
        manifest = read_json(checkpoint / MANIFEST)
    except InputError:
        return f"{MANIFEST} can't be read"
    check_format(manifest, checkpoint / MANIFEST)
    for name, digest in manifest["files"].items():
        if not (checkpoint / name).is_file():
            return f"{name} is missing"
        if file_digest(checkpoint / name) != digest:
            return f"{name} has changed"
    return None

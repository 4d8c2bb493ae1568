"""Which of the Trainer's checkpoints are whole. One counts only once its manifest is written, last."""

import logging
import re
import shutil
from itertools import count
from pathlib import Path

from raytune_ft.core.digests import file_digest
from raytune_ft.core.errors import InputError
from raytune_ft.core.files import open_by_umask, read_json, whole_file, whole_folder, write_json
from raytune_ft.stage.base import StageContext
from raytune_ft.stage.folder import FORMAT, MANIFEST, StageFolder, check_format
from raytune_ft.stage.syncing import send_stage
from raytune_ft.storage.mirror import Mirror
from raytune_ft.training import ranks

logger = logging.getLogger(__name__)


def finish(context: StageContext, step: int, keep: int) -> None:
    """Every rank calls it, once the Trainer has written that step's checkpoint."""
    folder, mirror = context.task.folder, context.mirror
    checkpoint = folder.checkpoints / f"checkpoint-{step}"
    ranks.from_all(None)  # each rank writes its own random state
    own: dict[str, str] = {}
    if context.rank == 0 or (mirror and context.first_on_node):
        open_by_umask(checkpoint)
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
    folder, earlier, mirror = context.task.folder, context.task.continues, context.mirror
    stages = folder.path.parent

    def choose() -> tuple[Path | None, list[str]]:
        checkpoint, warnings = newest_whole(folder.checkpoints, mirror)
        if earlier and not checkpoint:
            checkpoint, more = newest_whole(earlier.checkpoints, mirror)
            if checkpoint:
                _take_over(earlier, folder)
            else:
                more.append("no checkpoint was kept when its time limit ended it, so it starts from the first step")
            warnings += more
        step = step_of(checkpoint) if checkpoint else 0
        folder.forget_after(step)
        if checkpoint:
            logger.info("resuming from step %d", step)
            folder.update_progress(resumed_from=step)
        return checkpoint and checkpoint.relative_to(stages), warnings

    name, warnings = ranks.on_first(choose)
    if name and mirror:
        if context.rank and context.first_on_node:
            mirror.pull(stages / name)
            if earlier:
                _copy_model(earlier.merged_start, folder.merged_start)
        ranks.from_all(None)
    return name and stages / name, warnings


def _take_over(earlier: StageFolder, folder: StageFolder) -> None:
    """Copies what a resume would have found beside the checkpoint. A tracker gets a run of its own."""
    for file in (*earlier.path.glob("*.json*"), *earlier.path.glob("validation/*")):
        if file.name not in ("result.json", "progress.json", "trackers.json") and not file.name.startswith("."):
            with whole_file(folder.path / file.relative_to(earlier.path)) as partial:
                shutil.copyfile(file, partial)
    _copy_model(earlier.merged_start, folder.merged_start)
    _copy_model(Path((earlier.result() or {}).get("best_model", earlier.best_model)), folder.best_model)


def _copy_model(model: Path, to: Path) -> None:
    if model.is_dir() and not to.exists():
        with whole_folder(to) as partial:
            for file in model.iterdir():
                (shutil.copytree if file.is_dir() else shutil.copyfile)(file, partial / file.name)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def seal(checkpoint: Path, files: dict[str, str] | None = None) -> None:
    write_json(checkpoint / MANIFEST, {"format": FORMAT, "files": files or _digests(checkpoint)})


def keep_newest(folder: Path, keep: int, mirror: Mirror | None = None) -> None:
    for checkpoint in _newest_first(folder, mirror)[keep:]:
        _remove(checkpoint, mirror)


def newest_whole(folder: Path, mirror: Mirror | None = None) -> tuple[Path | None, list[str]]:
    """The checkpoint to resume from, and a warning for each newer one that was damaged. Those are set aside."""
    warnings: list[str] = []
    unsealed: list[str] = []  # told last, since any kill can leave one
    for checkpoint in _newest_first(folder, mirror):
        if mirror:
            mirror.pull(checkpoint)
        if (damage := _damage(checkpoint)) is None:
            return checkpoint, warnings + unsealed
        if any(checkpoint.glob("*")):
            aside = _set_aside(checkpoint, mirror)
            (warnings if (aside / MANIFEST).exists() else unsealed).append(
                f"the checkpoint of step {step_of(checkpoint)} is damaged ({damage}), so it is not used; "
                f"it is kept as {aside.relative_to(folder.parent.parent)}"
            )
        else:
            _remove(checkpoint, mirror)
    return None, warnings + unsealed


def _set_aside(checkpoint: Path, mirror: Mirror | None) -> Path:
    taken = {path.name for path in _listed(checkpoint.parent, mirror)}
    names = (f"damaged-{checkpoint.name}" + (f".{number}" if number else "") for number in count())
    aside = checkpoint.with_name(next(name for name in names if name not in taken))
    shutil.rmtree(aside, ignore_errors=True)  # only a mirror can have one: a copy that was never sent
    checkpoint.rename(aside)
    if mirror:  # at a URI nothing can be renamed
        mirror.push(aside)
        _remove(checkpoint, mirror)
    return aside


def _listed(folder: Path, mirror: Mirror | None) -> list[Path]:
    return [folder / name for name in mirror.remote.children(mirror.name_of(folder))] if mirror else [*folder.glob("*")]


def _newest_first(folder: Path, mirror: Mirror | None) -> list[Path]:
    """A user's copy, such as checkpoint-500-keep, is none of them."""
    found = (path for path in _listed(folder, mirror) if re.fullmatch(r"checkpoint-\d+", path.name))
    return sorted(found, key=step_of, reverse=True)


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
    if manifest is None:
        return f"{MANIFEST} is missing, as when its writing was cut off"
    check_format(manifest, checkpoint / MANIFEST)
    for name, digest in manifest["files"].items():
        if not (checkpoint / name).is_file():
            return f"{name} is missing"
        if file_digest(checkpoint / name) != digest:
            return f"{name} has changed"
    return None

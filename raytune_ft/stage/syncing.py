"""Which of a stage's files go to a URI and come from it, and when. Checkpoints have their own rules."""

import os
from pathlib import Path, PurePosixPath

from raytune_ft.stage.origin import newest_first, read_origin, start_within_run
from raytune_ft.storage.mirror import Mirror

_WEIGHTS = {".safetensors", ".bin", ".gguf"}


def is_checkpoint(name: PurePosixPath) -> bool:
    """Also one that was set aside as damaged."""
    return len(name.parts) > 2 and name.parts[0] == "checkpoints" and "checkpoint-" in name.parts[1]


def is_log(name: PurePosixPath) -> bool:
    """Whether it tells how a stage is getting on, and so is sent all along."""
    beside_the_result = len(name.parts) == 1 and name.suffix in (".json", ".jsonl") and name.name != "result.json"
    return beside_the_result or name.parts[0] == "validation"


def send_stage(mirror: Mirror, folder: Path) -> None:
    for inside in sorted(folder.glob("[!.]*")):
        if inside.name != "checkpoints" and any(file.suffix in _WEIGHTS for file in inside.rglob("*")):
            mirror.push_whole(inside)
    mirror.push(folder, lambda name: not is_checkpoint(name))


def fetch_stage(mirror: Mirror, folder: Path) -> None:
    mirror.pull(folder, lambda name: not is_checkpoint(name))


def fetch_model(mirror: Mirror, folder: Path, *, with_references: bool = False) -> None:
    """With its base where that lies in the run too. The references are the models that DPO stages started from."""
    mirror.pull(folder)
    origin = read_origin(folder) if with_references else {}
    history = newest_first(origin)
    references = [start_within_run(folder, stage) for stage in history if stage["kind"] == "dpo"]
    for other in filter(None, (base_nearby(folder), *references)):
        if other != folder and mirror.path in other.parents:
            fetch_model(mirror, other)


def base_nearby(model: Path) -> Path | None:
    nearby = read_origin(model).get("base_nearby")
    return Path(os.path.normpath(model / nearby)) if nearby else None

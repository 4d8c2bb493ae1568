"""run.json, which says what stages a run's folder holds, and so which model the run stands for."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from raytune_ft.core.errors import InputError, did_you_mean
from raytune_ft.core.files import read_json
from raytune_ft.stage.folder import StageFolder, check_format
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.stage.origin import read_origin

RECORD = "run.json"


def read_record(run: Path) -> dict[str, Any]:
    """The job that was last run here: its name, and each stage's kind, key and parent."""
    record = read_json(run / RECORD) or {"stages": {}}
    check_format(record, run / RECORD)
    return record


def stage_folder(run: Path, name: str, key: str) -> StageFolder:
    """Found by key alone, so that renaming a stage doesn't train it again."""
    known = sorted((run / "stages").glob(f"*-{key}"))
    return StageFolder(known[0] if known else run / "stages" / f"{name}-{key}")


def trained_model(run: Path, stage: str | None = None, shown: Callable[[Path], str] = str) -> Path:
    """Of that stage, or else of the last one that trains. No earlier stage's model stands in for it."""
    stages = read_record(run)["stages"]
    policies = [name for name, each in stages.items() if each["trains"]]
    with_models = (name for name, each in stages.items() if each["trains"] or each["kind"] == "reward")
    folders = {name: stage_folder(run, name, stages[name]["key"]) for name in with_models}
    if not folders:
        raise InputError(f"{shown(run)} has no training stage")
    if stage is not None and stage not in folders:
        raise InputError(f"--stage: {shown(run)} has no training stage '{stage}'; {did_you_mean(stage, folders)}")
    wanted = stage or (policies or list(folders))[-1]
    if result := folders[wanted].result():
        return Path(result["model"])
    done = [name for name, folder in folders.items() if folder.result()]
    if not done:
        raise InputError(f"no training stage of {shown(run)} is done yet")
    state = "failed" if folders[wanted].progress().get("state") == "failed" else "is not done"
    raise InputError(
        f"stage '{wanted}' of {shown(run)} {state}, so it has no model. Run the job to its end, or ask for "
        f"stage '{done[-1]}' with --stage {done[-1]} or as {shown(folders[done[-1]].model)}"
    )


def loaded_as_trained(spec: ModelSpec) -> ModelSpec:
    """An adapter answers as trained only on a base that is loaded the same way. Trust is never read from a file."""
    if spec.folder is None or not (spec.folder / "adapter_config.json").exists():
        return spec
    trained_on = read_origin(spec.folder).get("source", {})
    unset = {"quantize", "dtype"} - spec.model_fields_set
    return spec.model_copy(update={key: trained_on[key] for key in unset & trained_on.keys()})

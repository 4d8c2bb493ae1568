"""For a command's rewards: the models of the stages that they name, in the run that holds the model being scored."""

from collections.abc import Mapping
from pathlib import Path

from raytune_ft.core.errors import InputError, did_you_mean
from raytune_ft.core.stage_paths import stages_named_in
from raytune_ft.pipeline.store import RECORD, RunStore
from raytune_ft.rewards.settings import RewardSpec
from raytune_ft.stage.references import with_paths
from raytune_ft.stage.syncing import fetch_model
from raytune_ft.storage.remote import is_uri


def rewards_in_run(rewards: Mapping[str, RewardSpec], *models: str) -> dict[str, RewardSpec]:
    """`models` are a command's MODELs. The last run that has the stage counts."""
    if not (wanted := stages_named_in(dict(rewards))):
        return dict(rewards)
    found: dict[str, tuple[RunStore, str]] = {}
    for store in filter(None, map(_run_of, models)):
        found |= {
            name: (store, one["key"]) for name, one in store.record()["stages"].items() if one["kind"] == "reward"
        }
    paths = {}
    for name in wanted:
        if name not in found:
            hint = did_you_mean(name, found) if found else "name its folder, as in {use: reward_model, model: FOLDER}"
            raise InputError(f"no MODEL comes from a run with a reward stage '{name}'; {hint}")
        store, key = found[name]
        if (folder := store.stage_folder(name, key)).result() is None:
            raise InputError(f"stage '{name}' of {store.shown(store.path)} is not done, so it has no model")
        fetch_model(store.storage, folder.model)
        paths[name] = str(folder.model)
    return with_paths(dict(rewards), paths)


def _run_of(name: str) -> RunStore | None:
    if is_uri(name):
        place, mark, options = name.partition("?")
        return RunStore.open(place.partition("/stages/")[0] + mark + options)
    path = Path(name).expanduser().resolve()
    runs = (place for place in (path, *path.parents) if path.exists() and (place / RECORD).is_file())
    return next(map(RunStore.open, runs), None)

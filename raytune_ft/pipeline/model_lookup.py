"""Resolves a command's MODEL to a local model, downloading it where it is a URI."""

from pathlib import Path
from urllib.parse import unquote

from pydantic import ValidationError

from raytune_ft.core.errors import InputError
from raytune_ft.models.identity import ADAPTER_CONFIG
from raytune_ft.pipeline.store import RunStore
from raytune_ft.stage import syncing
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.stage.origin import ORIGIN_FILE
from raytune_ft.stage.run_record import RECORD, loaded_as_trained
from raytune_ft.storage.mirror import open_storage
from raytune_ft.storage.remote import Remote, as_bad_input, is_uri, locate


def find_model(name: str, stage: str | None = None) -> ModelSpec:
    """A command's MODEL: a hub name, a model or adapter folder, or a run's folder (`stage`, or its last to train)."""
    place = locate(name) if is_uri(name) else Path(name).expanduser()
    if isinstance(place, Remote):
        name = str(download_model(name, stage))
    elif (place / RECORD).is_file():
        name = str(RunStore.open(place).trained_model(stage))
    elif stage is not None:
        raise InputError(f"--stage is for a run's folder, and {name} is not one")
    elif is_uri(name):
        name = str(place)
    try:
        spec = ModelSpec.model_validate(name)
    except ValidationError as error:
        raise InputError(f"model '{name}': {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None
    return loaded_as_trained(spec)


def download_model(uri: str, stage: str | None = None) -> Path:
    """The URI of a run, or of a model folder or GGUF file in one or anywhere else."""
    if not isinstance(remote := locate(uri), Remote):
        return remote
    with as_bad_input():
        if remote.entry(RECORD):
            store = RunStore.open(uri)
            storage, model = store.storage, store.trained_model(stage)
        elif stage is not None:
            raise InputError(f"--stage is for a run's folder, and {remote} is not one")
        else:
            # From the run or else the bucket, so that an adapter's base is within reach.
            around = str(remote).rpartition("/stages/")[0] or "/".join(str(remote).split("/")[:3])
            storage = open_storage(around + "".join(uri.partition("?")[1:]), "reader")
            model = storage.path / unquote(str(remote).removeprefix(around).lstrip("/"))
        if model.suffix.lower() == ".gguf" and storage.is_file(model):
            storage.pull(model.parent, lambda name: str(name) in (model.name, f"merged/{ORIGIN_FILE}"))
        elif any(storage.is_file(model / name) for name in ("config.json", ADAPTER_CONFIG)):
            syncing.fetch_model(storage, model, with_references=True)
        else:
            raise InputError(f"{remote} is neither a run, nor a model folder, nor a GGUF file")
    return model

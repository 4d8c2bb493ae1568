import gc
import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", WANDB_ERROR_REPORTING="false")

_SLOWEST_FIRST = ("launch", "training", "export", "rl", "algorithms", "speed", "cli", "report")


def pytest_collection_modifyitems(items):
    """So that no worker starts a long file when the other has nothing left."""

    def place(item):
        folder = item.nodeid.removeprefix("tests/").partition("/")[0]
        return _SLOWEST_FIRST.index(folder) if folder in _SLOWEST_FIRST else len(_SLOWEST_FIRST)

    items.sort(key=place)
    gc.freeze()  # see small_heap, which comes too late for fixtures of a wider scope


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["RAYTUNE_FT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def small_heap():
    """Every trainer collects garbage as it starts. Walking the libraries' objects would take longer than its steps."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(autouse=True)
def no_secrets_of_earlier_tests():
    """Loading a job moves the secrets that it spells out into the environment."""
    for name in [name for name in os.environ if name.startswith("RAYTUNE_FT_SECRET_")]:
        del os.environ[name]


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a tiny chat model."""
    from tests.tiny import save_tiny

    return str(save_tiny(tmp_path_factory.mktemp("tiny") / "llama"))

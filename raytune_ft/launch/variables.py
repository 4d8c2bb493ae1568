"""Which of the user's environment variables follow a job to a cluster, and which of them are secrets."""

import os
import re
from collections.abc import Iterable, Mapping

from raytune_ft.pipeline.job import Job
from raytune_ft.stages.training.stage import TrainingStage

_HUB = ("HF_TOKEN", "HF_ENDPOINT")
_TRACKERS = {"wandb": "WANDB_", "mlflow": "MLFLOW_", "comet_ml": "COMET_"}
_S3 = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    *("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION", "AWS_EC2_METADATA_DISABLED"),
)
_LOCAL_PLACES = ("_DIR", "_PATH", "_DIRECTORY")
_SECRET = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|KEY|APIKEY)$|^AWS_ACCESS_KEY_ID$", re.IGNORECASE)
_SHORTEST_MASKED = 6  # a shorter value would blank out ordinary words and figures


def is_secret(name: str) -> bool:
    return _SECRET.search(name) is not None


def usual_variables(job: Job, results: str) -> dict[str, str]:
    """Those that are set, of the hub's, the job's trackers' and its storage's."""
    asked = [stage.train.get("report_to", []) for stage in job.stages.values() if isinstance(stage, TrainingStage)]
    trackers = {name for some in asked for name in ([some] if isinstance(some, str) else some)}
    return variables_for(results, _TRACKERS if "all" in trackers else trackers)


def variables_for(results: str, trackers: Iterable[str] = _TRACKERS) -> dict[str, str]:
    prefixes = tuple(_TRACKERS[name] for name in trackers if name in _TRACKERS)
    theirs = [name for name in sorted(os.environ) if name.startswith(prefixes) and not name.endswith(_LOCAL_PLACES)]
    return set_among([*_HUB, *theirs, *(_S3 if results.startswith("s3://") else ())])


def set_among(names: Iterable[str]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if os.environ.get(name)}


def masked(text: str, variables: Mapping[str, str]) -> str:
    secrets = [(name, value) for name, value in variables.items() if is_secret(name) and len(value) >= _SHORTEST_MASKED]
    for name, value in sorted(secrets, key=lambda secret: -len(secret[1])):
        text = text.replace(value, f"<{name}>")
    return text

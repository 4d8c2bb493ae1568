"""The Ray that a run uses: the caller's own, the cluster that RAY_ADDRESS names, or else a private one on loopback."""

import io
import json
import logging
import os
import secrets
import select
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from raytune_ft.config.job import Job
from raytune_ft.core.credentials import is_loopback
from raytune_ft.core.errors import InputError, RunError
from raytune_ft.core.isolation import NO_TELEMETRY, contents_kept
from raytune_ft.core.masking import MaskingStream
from raytune_ft.core.signals import handlers_kept
from raytune_ft.launch.diagnosis import crash_in, exception_in
from raytune_ft.launch.variables import hub_token_for, needed_variables, spelled_out_secrets
from raytune_ft.stage.base import Stage
from raytune_ft.training.stage import TrainingStage

_FOR_EVERY_PROCESS = NO_TELEMETRY | {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # the driver reads the notices itself
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(7 * 24 * 3600),  # the wait for nodes that have room
    "RAY_TRAIN_ENABLE_STATE_TRACKING": "1",  # without it, a cluster's dashboard knows of no Train run
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.3",  # the end of a stage is seen at the next check
}
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_FOR_A_PRIVATE_RAY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps every listener on loopback, on Linux too
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",  # at Ray's own 15, any other program on the machine starves the training
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
}
_LONGEST_SCRATCH_PARENT = 20  # Ray's socket paths must fit in 107 bytes
_STARTS = 3
_START_SECONDS = 90
_CONNECT_SECONDS = 10
_token = secrets.token_hex(32)  # Ray reads the token once in a process; given none, it writes one into the user's home


class Runtime:
    """Entering starts a private Ray in the background, so that imports can go on meanwhile."""

    def __init__(self, log: Path, results: str = "", jobs: Sequence[Job] = ()) -> None:
        self._log, self._results, self._jobs = log, results, jobs
        self._address = os.environ.get("RAY_ADDRESS")
        self._host: subprocess.Popen[str] | None = None
        self._logged_before_host = 0
        self._for_workers: dict[str, str] = {}
        self._stack = ExitStack()
        self.is_the_callers = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        self.is_private = not self.is_the_callers and self._address in (None, "", "local")

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if not self.is_the_callers:
                stack.callback(_reload_settings)  # for a Ray that the caller starts afterwards
            stack.enter_context(contents_kept(os.environ))
            os.environ.update(_for_every_process())
            if (given := _variables_of_the_ray_job()) is not None and "OMP_NUM_THREADS" not in given:
                os.environ.pop("OMP_NUM_THREADS", None)  # Ray's 1 for the job's supervisor would hold for every worker
            if self.is_private:
                os.environ.update(_FOR_A_PRIVATE_RAY, RAY_AUTH_TOKEN=_token, RAY_USAGE_STATS_ENABLED="0")
                if not any(_has_remote_vllm(stage) for job in self._jobs for stage in job.stages.values()):
                    os.environ["NCCL_SOCKET_IFNAME"] = _LOOPBACK
                stack.callback(self._end_host)
                self._start_host()
            else:
                if not self.is_the_callers:
                    _require_joinable(self._address or "")
                self._for_workers = _for_other_nodes(self._jobs, self._results)
                os.environ.update(self._for_workers)  # what is in the environment is masked, as a login's token must be
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def connect(self) -> None:
        if self.is_the_callers:
            return
        import ray

        from raytune_ft.launch import ray_compat

        address = self._private_address() if self.is_private else self._address
        # Unbuffered, so that closing it on a full disk can't fail and hide why the run ended.
        file = self._stack.enter_context(self._log.open("ab", buffering=0))
        log = io.TextIOWrapper(file, encoding="utf-8", errors="replace", write_through=True)
        environment = None if self.is_private else {"env_vars": self._for_workers}
        # Off the main thread nobody could put back the handler of SIGTERM that this would take, and reset at its end.
        os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"
        ray_compat.reload_settings()
        self._stack.callback(ray.shutdown)
        try:
            with handlers_kept():
                ray.init(address=address, logging_level=logging.WARNING, runtime_env=environment)
        except (ConnectionError, RuntimeError, ray.exceptions.AuthenticationError) as error:  # or another version
            if self.is_private:
                raise RunError(f"Ray started, but can't be joined: {error}") from error
            raise InputError(f"can't join the Ray cluster at {address} (RAY_ADDRESS): {error}") from error
        ray_compat.send_worker_output_to(MaskingStream(log))

    def env_vars(self) -> dict[str, str]:
        """What each worker and actor must be given. Elsewhere than on the caller's Ray they inherit it."""
        return self._for_workers if self.is_the_callers else {}

    def _end_host(self) -> None:
        host, self._host = self._host, None
        if host:
            with suppress(OSError):
                host.communicate("\n")

    def _start_host(self) -> None:
        short = len(tempfile.gettempdir()) <= _LONGEST_SCRATCH_PARENT
        scratch = tempfile.mkdtemp(prefix="rft-", dir=None if short else "/tmp")
        with self._log.open("a") as log:
            self._logged_before_host = log.tell()
            self._host = subprocess.Popen(
                [sys.executable, "-P", "-m", "raytune_ft.launch.host", scratch],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )

    def _private_address(self) -> str:
        """On a busy machine Ray's parts can give up waiting for each other, after times that can't be set."""
        for attempt in range(_STARTS):
            if attempt:
                self._start_host()
            assert self._host and self._host.stdout
            answered, _, _ = select.select([self._host.stdout], [], [], _START_SECONDS)
            if answered and (address := self._host.stdout.readline().strip()):
                return str(address)
            self._end_host()
        output = self._log.read_bytes()[self._logged_before_host :].decode(errors="replace")
        cause = crash_in(output) or exception_in(output) or f"it gave no answer in {_START_SECONDS} seconds"
        raise RunError(f"Ray did not start in {_STARTS} attempts: {cause}. Its output is in {self._log}")


def _for_every_process() -> dict[str, str]:
    return {name: os.environ.get(name, value) for name, value in _FOR_EVERY_PROCESS.items()}


def _has_remote_vllm(stage: Stage) -> bool:
    """The weights go to a vLLM server over NCCL. TRL's default host, 0.0.0.0, is this machine."""
    if not isinstance(stage, TrainingStage) or not stage.train.get("use_vllm"):
        return False
    url = stage.train.get("vllm_server_base_url", f"http://{stage.train.get('vllm_server_host', 'localhost')}")
    return stage.train.get("vllm_mode") == "server" and not is_loopback(url) and urlsplit(url).hostname != "0.0.0.0"


def _reload_settings() -> None:
    if "ray" in sys.modules:
        from raytune_ft.launch import ray_compat

        ray_compat.reload_settings()


def _require_joinable(address: str) -> None:
    """Ray itself would try for minutes, or fail with a traceback."""
    if "://" in address:
        raise InputError(
            f"RAY_ADDRESS is {address}, which a run can't join. Use `raytune-ft submit` for a cluster that is "
            "elsewhere, HOST:6379 or auto on one of its nodes, or RAY_ADDRESS=local to run here."
        )
    host, _, port = address.rpartition(":")
    if address != "auto":
        try:
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        except (OSError, ValueError, OverflowError) as error:
            cause = error.strerror or error if isinstance(error, OSError) else "it should be HOST:PORT, auto or local"
            raise InputError(f"can't join the Ray cluster at {address} (RAY_ADDRESS): {cause}") from None


def _variables_of_the_ray_job() -> dict[str, str] | None:
    """None for a driver that Ray's Jobs server didn't start."""
    job = os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR")
    return (json.loads(job)["runtime_env"].get("env_vars") or {}) if job else None


def _for_other_nodes(jobs: Sequence[Job], results: str) -> dict[str, str]:
    """A cluster's workers don't inherit the driver's environment. A Ray job's have been given the job's already."""
    variables = _for_every_process()
    if (given := _variables_of_the_ray_job()) is not None:
        variables |= spelled_out_secrets(jobs)  # only this process has them
        if not os.environ.get("HF_TOKEN"):  # or else the job or every node has it; a login is this node's alone
            variables |= hub_token_for(jobs)
        return {name: value for name, value in variables.items() if name not in given}
    return variables | needed_variables(jobs, results)

"""Finds out whether every node of a cluster sees the run's folder."""

import socket

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from tenacity import Retrying, retry_if_exception_type, retry_if_not_result, stop_after_attempt, wait_fixed

from raytune_ft.core.errors import InputError
from raytune_ft.pipeline.store import RunStore
from raytune_ft.storage.base import STORAGE_ADVICE, Storage

_ANSWER_SECONDS = 60
_LOOKS = 10  # a network file system can take a moment to show a new file


def require_shared(store: RunStore) -> None:
    """A node that is silent, or joins later, is asked when a worker starts on it."""
    own = ray.get_runtime_context().get_node_id()
    others = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != own and node["Resources"].get("CPU")]
    if not store.storage.is_shared or not others:
        return
    probe, asked = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(_sees), {}
    for node in others:
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        asked[probe.options(scheduling_strategy=there).remote(store.storage)] = node["NodeName"]
    answered, _ = ray.wait(list(asked), num_returns=len(asked), timeout=_ANSWER_SECONDS)
    if blind := sorted(asked[answer] for answer in answered if _says_no(answer)):
        raise _not_shared(store, blind)


def require_visible(store: RunStore) -> None:
    """From this worker's node."""
    if store.storage.is_shared and not _sees(store.storage):
        raise _not_shared(store, [socket.gethostname()])


def _sees(storage: Storage) -> bool:
    return Retrying(
        retry=retry_if_not_result(bool) | retry_if_exception_type(OSError),
        stop=stop_after_attempt(_LOOKS),
        wait=wait_fixed(0.3),
        retry_error_callback=lambda _: False,
    )(storage.is_held)


def _not_shared(store: RunStore, nodes: list[str]) -> InputError:
    others = f" and {len(nodes) - 1} more" if len(nodes) > 1 else ""
    return InputError(
        f"the results would go to {store.path}, which is on the driver's own disk: node {nodes[0]}{others} can't see "
        f"it. To keep them, {STORAGE_ADVICE}"
    )


def _says_no(answer: "ray.ObjectRef") -> bool:
    try:
        return not ray.get(answer)
    except ray.exceptions.RayError:
        return False

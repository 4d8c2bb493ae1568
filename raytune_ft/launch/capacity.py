"""What a cluster can give: its living nodes, and those that its autoscaler would start.

No driver can list the node types of every kind of cluster. So we ask for the workers, and read the autoscaler's answer.
"""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import ray
from ray._private import ray_constants, state
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply
from ray.experimental.internal_kv import internal_kv_get_gcs_client

from raytune_ft.config.job import Resources
from raytune_ft.core.errors import InputError
from raytune_ft.launch.placement import Nodes, Placement, least_share, place, room_in, share_in_words

Share = Mapping[str, float]  # Ray's resources for one worker or actor
_POLL_SECONDS = 0.5
_SECONDS_BETWEEN_WORDS = 60
_SECONDS_FOR_AN_ANSWER = 60  # an autoscaler gives one every 5 s


def find_room(
    resources: Resources,
    *,
    is_private: bool,
    runs: int = 1,
    on_wait: Callable[[str], None] = lambda _: None,
    beside: Sequence[Share] = (),
    room_left: Callable[[Nodes], Nodes] = lambda nodes: nodes,
) -> Placement:
    """`beside` is what other actors will reserve, and `room_left` takes that from a list of nodes."""
    autoscaler = None if is_private else _autoscaler()
    if autoscaler:
        resources = _Growth(autoscaler, on_wait, beside, room_left).make_room(resources)
    placement = place(resources, room_left(_living()), is_private=is_private, runs=runs, autoscales=bool(autoscaler))
    if not is_private and room_in(_free(), placement.cpus, placement.gpus) < resources.workers:
        wanted = f"{resources.workers} worker(s) with {share_in_words(placement.cpus, placement.gpus)} each"
        on_wait(f"Other jobs are using the cluster; training starts once there is room for {wanted}")
    # A sweep's further trials bring up their own nodes.
    return replace(placement, room=max(placement.room, resources.workers * runs)) if autoscaler else placement


def likely_device(resources: Resources) -> str:
    """For the checks, which come before any node is started, on a driver that may have no GPU itself."""
    if resources.device != "auto":
        return resources.device
    if resources.gpus is not None:
        return "cuda" if resources.gpus else "cpu"
    return "cuda" if any(node.get("GPU") for node in _living()) or _autoscaler() else "cpu"


@dataclass(frozen=True)
class _Growth:
    autoscaler: Literal["v1", "v2"]
    on_wait: Callable[[str], None]
    beside: Sequence[Share]
    room_left: Callable[[Nodes], Nodes]

    def make_room(self, resources: Resources) -> Resources:
        """Returns once the workers fit, or never will; with the device that was chosen."""
        on_gpus, on_cpus = (resources.model_copy(update={"device": device}) for device in ("cuda", "cpu"))
        if resources.device != "auto" or resources.gpus is not None:
            self._grow(resources)
            return resources
        has_gpus = any(node.get("GPU") for node in _living())
        if self.autoscaler == "v1" and not has_gpus:
            raise InputError("this cluster's autoscaler (v1) doesn't say whether it has GPUs; set resources.device")
        # Too few GPUs is an error, and no reason to train on CPUs.
        if self._grow(on_gpus) or has_gpus or self._could_add({"GPU": 1}):
            return on_gpus
        self._grow(on_cpus)
        return on_cpus

    def _grow(self, resources: Resources) -> bool:
        cpus, gpus = least_share(resources)
        share = {"CPU": cpus} | ({"GPU": gpus} if gpus else {})
        wanted = f"{resources.workers} worker(s) with {share_in_words(cpus, gpus)} each"
        began, told = time.monotonic(), -_SECONDS_BETWEEN_WORDS
        while not self._fits(resources):
            # What other jobs hold will come free, and the autoscaler would call it impossible.
            held = room_in(_living(), cpus, gpus) - room_in(_free(), cpus, gpus)
            with self._asking([*self.beside, *[share] * max(1, resources.workers - held)]) as request:
                while not (self._fits(resources) or request.is_met()):
                    if (answer := request.answer()) == "no":
                        return False
                    if answer == "yes" and (waited := int(time.monotonic() - began)) - told >= _SECONDS_BETWEEN_WORDS:
                        so_far, told = f" ({waited // 60} min so far)" if waited >= 60 else "", waited
                        self.on_wait(f"Waiting for the autoscaler to start nodes for {wanted}{so_far}{request.trouble}")
                    time.sleep(_POLL_SECONDS)
            time.sleep(_POLL_SECONDS)
        return True

    def _could_add(self, share: Share) -> bool:
        with self._asking([share]) as request:
            while (answer := request.answer()) is None:
                time.sleep(_POLL_SECONDS)
            return answer == "yes"

    def _fits(self, resources: Resources) -> bool:
        try:
            return room_in(self.room_left(_living()), *least_share(resources)) >= resources.workers
        except InputError:  # not even the other actors do
            return False

    @contextmanager
    def _asking(self, shares: Sequence[Share]) -> Iterator["_Request"]:
        """By a placement group, which ends with the driver. `request_resources` would keep nodes up after a crash."""
        group = ray.util.placement_group([dict(share) for share in shares])
        try:
            yield _Request(group, gets_answer=self.autoscaler == "v2")
        finally:
            ray.util.remove_placement_group(group)


class _Request:
    def __init__(self, group: Any, *, gets_answer: bool) -> None:
        self._group, self._gets_answer = group, gets_answer
        self._deadline = time.monotonic() + _SECONDS_FOR_AN_ANSWER
        self._pending_since: int | None = None  # a version of the cluster's state
        self.trouble = ""

    def is_met(self) -> bool:
        return bool(ray.util.placement_group_table(self._group)["state"] == "CREATED")

    def answer(self) -> Literal["yes", "no"] | None:
        """Whether the autoscaler can meet it. None until it has seen it."""
        if not self._gets_answer or self.is_met():
            return "yes"
        status = GetClusterStatusReply.FromString(internal_kv_get_gcs_client().get_cluster_status())
        cluster, scaler = status.cluster_resource_state, status.autoscaling_state
        if failed := scaler.failed_instance_requests:
            self.trouble = f"; the last start failed: {max(failed, key=lambda one: one.failed_ts).reason}"
        if self._is_among(scaler.infeasible_gang_resource_requests):
            return "no"
        if self._pending_since is None and self._is_among(cluster.pending_gang_resource_requests):
            self._pending_since = cluster.cluster_resource_state_version
        if self._pending_since is not None and scaler.last_seen_cluster_resource_state_version > self._pending_since:
            return "yes"
        return "no" if time.monotonic() > self._deadline else None  # then none is running

    def _is_among(self, requests: Sequence[Any]) -> bool:
        return any(request.details.startswith(self._group.id.hex()) for request in requests)


def _autoscaler() -> Literal["v1", "v2"] | None:
    if is_autoscaler_v2(fetch_from_server=True):
        return "v2"
    # Version 1 also watches a cluster that was started by hand, where it names each node's type after the node.
    status = internal_kv_get_gcs_client().internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS.encode(), None)
    types = json.loads(status or "{}").get("autoscaler_report", {}).get("node_type_mapping") or {}
    unnamed = {f"node_{node['NodeID']}" for node in ray.nodes()}
    return "v1" if set(types.values()) - unnamed else None


def _living() -> Nodes:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _free() -> Nodes:
    return list(state.available_resources_per_node().values())

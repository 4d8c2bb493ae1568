"""The rendezvous of a stage's workers. Torch's store takes any caller on any interface, so it is kept on loopback
where the nodes themselves are."""

import ipaddress
import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray
import torch.distributed as dist
from ray.train.torch import TorchConfig

from raytune_ft.launch.ray_compat import join_process_group

_stores: list[dist.TCPStore] = []  # it serves for as long as it is held


def torch_config(backend: str | None, timeout: int | None, *, shards_on_gpus: bool = False) -> TorchConfig:
    if shards_on_gpus and backend in (None, "nccl"):
        backend = "cuda:nccl,cpu:gloo"  # NCCL can't reduce the gradients that FSDP's cpu_offload keeps in main memory
    return _Config(backend=backend, timeout_s=timeout or _Config.timeout_s)


@dataclass
class _Config(TorchConfig):
    @property
    def backend_cls(self) -> type:
        return _Backend


class _Backend(TorchConfig().backend_cls):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        timeout = backend_config.timeout_s
        if (address := worker_group.execute_single(0, _open_store_on_loopback, timeout)) is None:
            super().on_start(worker_group, backend_config)
            return
        backend = backend_config.backend or ("nccl" if worker_group.get_resources_per_worker().get("GPU") else "gloo")
        # The last tells rank 0 that a store is there already, as under torchrun.
        store = {"MASTER_ADDR": address[0], "MASTER_PORT": str(address[1]), "TORCHELASTIC_USE_AGENT_STORE": "True"}
        worker_group.execute(join_process_group, backend, timeout, store)


def _open_store_on_loopback(timeout: int) -> tuple[str, int] | None:
    host = ipaddress.ip_address(ray.util.get_node_ip_address())
    if not host.is_loopback:
        return None
    listener = socket.create_server((str(host), 0), family=socket.AF_INET6 if host.version == 6 else socket.AF_INET)
    address = str(host), listener.getsockname()[1]
    patience, descriptor = timedelta(seconds=timeout), listener.detach()
    store = dist.TCPStore(
        *address, is_master=True, timeout=patience, wait_for_workers=False, master_listen_fd=descriptor
    )
    _stores.append(store)
    return address

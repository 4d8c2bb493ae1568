"""Values that the driver and its workers share. Ray's head keeps them, so they need no disk and no process."""

from dataclasses import dataclass
from typing import Any

from ray import cloudpickle

from raytune_ft.launch import ray_compat

_NAMESPACE = "raytune-ft"


@dataclass(frozen=True)
class ControlChannel:
    prefix: str

    def below(self, name: str) -> "ControlChannel":
        return ControlChannel(f"{self.prefix}/{name}")

    def put(self, name: str, value: Any) -> None:
        ray_compat.kv_put(f"{self.prefix}/{name}", cloudpickle.dumps(value), namespace=_NAMESPACE)

    def get(self, name: str) -> Any:
        stored = ray_compat.kv_get(f"{self.prefix}/{name}", namespace=_NAMESPACE)
        return stored and cloudpickle.loads(stored)

    def all(self, name: str) -> list[Any]:
        """The values of this name, here and in the channels below."""
        keys = (key.decode() for key in ray_compat.kv_list(f"{self.prefix}/", namespace=_NAMESPACE))
        values = (self.get(key.removeprefix(f"{self.prefix}/")) for key in keys if key.endswith(f"/{name}"))
        return [value for value in values if value is not None]

    def clear(self) -> None:
        ray_compat.kv_delete(f"{self.prefix}/", del_by_prefix=True, namespace=_NAMESPACE)

"""Notes between the driver and a stage's workers. Ray's head keeps them, so they need no disk and no process."""

import json
from dataclasses import dataclass
from typing import Any

from ray.experimental import internal_kv

_NAMESPACE = "raytune-ft"


@dataclass(frozen=True)
class ControlChannel:
    address: str

    def below(self, name: str) -> "ControlChannel":
        return ControlChannel(f"{self.address}/{name}")

    def put(self, name: str, note: Any) -> None:
        internal_kv._internal_kv_put(f"{self.address}/{name}", json.dumps(note), namespace=_NAMESPACE)

    def get(self, name: str) -> Any:
        return _note_at(f"{self.address}/{name}")

    def all(self, name: str) -> list[Any]:
        """The notes of this name, in this box and in those below it."""
        keys = [key.decode() for key in internal_kv._internal_kv_list(f"{self.address}/", namespace=_NAMESPACE)]
        return [note for key in keys if key.endswith(f"/{name}") and (note := _note_at(key)) is not None]

    def clear(self) -> None:
        internal_kv._internal_kv_del(f"{self.address}/", del_by_prefix=True, namespace=_NAMESPACE)


def _note_at(key: str) -> Any:
    text = internal_kv._internal_kv_get(key, namespace=_NAMESPACE)
    return None if text is None else json.loads(text)

"""Pools of Ray actors that host simulators, scorers and tools."""

import logging
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import ray

from raytune_ft.config.job import Resources
from raytune_ft.core.errors import InputError, RunError
from raytune_ft.core.plugins import Parcel
from raytune_ft.core.pools import ActorLost, Pool
from raytune_ft.envs.service import Simulators
from raytune_ft.launch.placement import Placement
from raytune_ft.rewards.service import Scorers
from raytune_ft.tools.service import ToolHost

logger = logging.getLogger(__name__)
_ATTEMPTS = 3
_RESTART_SECONDS = 300
# Ray places an actor that asks for nothing at random, whatever its strategy, so each asks for a little memory.
_ACTOR_OPTIONS = {"num_cpus": 0, "memory": 1 << 20, "max_restarts": -1, "scheduling_strategy": "SPREAD"}
_calls = count()
_waiting = ThreadPoolExecutor(max_workers=64, thread_name_prefix="actor-pool")


class _Host:
    def __init__(self, make_service: Callable[[], Any]) -> None:
        self._service = make_service()

    def ready(self) -> None: ...

    def call(self, method: str, items: list[Any], plug_ins: Parcel | None = None) -> list[Any] | InputError | RunError:
        if plug_ins:
            plug_ins.unpack()
        try:
            return list(getattr(self._service, method)(items))
        except (InputError, RunError) as error:
            return error  # raised here, it would reach the user wrapped in Ray's traceback


@dataclass(frozen=True)
class ActorPool:
    """It can be sent to workers. The actors live until they are stopped, or their driver ends."""

    name: str
    actors: tuple[Any, ...]
    timeout: float

    @classmethod
    def start(
        cls, name: str, make_service: Callable[[], Any], size: int, timeout: float, **options: Any
    ) -> "ActorPool":
        host = ray.remote(**_ACTOR_OPTIONS | options)(_Host)
        return cls(name, tuple(host.remote(make_service) for _ in range(size)), timeout)

    @property
    def size(self) -> int:
        return len(self.actors)

    def submit_to(self, copy: int, method: str, items: Sequence[Any]) -> Future[list[Any]]:
        pending = self.actors[copy].call.remote(method, list(items), Parcel.unpacked)
        return _waiting.submit(self._answer, self.actors[copy], pending)

    def submit(self, method: str, items: Sequence[Any]) -> Future[list[Any]]:
        if not self.actors:
            raise RunError(f"this stage uses {self.name}, but doesn't list them in its `pools`")
        size = max(1, -(-len(items) // len(self.actors)))
        shares = [list(items[start : start + size]) for start in range(0, len(items), size)]
        first = next(_calls) % self.size  # so that small calls don't all queue at one actor
        pairs = zip(self.actors[first:] + self.actors[:first], shares, strict=False)
        calls = [(actor, share, actor.call.remote(method, share, Parcel.unpacked)) for actor, share in pairs]
        return _waiting.submit(lambda: [result for call in calls for result in self._collect(method, *call)])

    def _collect(self, method: str, actor: Any, items: list[Any], pending: Any) -> list[Any]:
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                return self._answer(actor, pending)
            except ActorLost as error:
                cause = str(error)
            logger.warning("%s; attempt %d of %d", cause, attempt, _ATTEMPTS)
            if attempt < _ATTEMPTS:
                pending = actor.call.remote(method, items, Parcel.unpacked)
        raise RunError(f"{cause}, {_ATTEMPTS} times on the same work")

    def _answer(self, actor: Any, pending: Any) -> list[Any]:
        """Raises ActorLost once the actor has been replaced."""
        try:
            answer = ray.get(pending, timeout=self.timeout)
        except ray.exceptions.GetTimeoutError:
            cause = f"gave no answer in {self.timeout:g} s (resources.actor_timeout)"
            ray.kill(actor, no_restart=False)
        except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError, ray.exceptions.ObjectLostError):
            cause = "died"
        else:
            if isinstance(answer, Exception):
                raise answer
            return list(answer)
        # While it restarts, a call fails at once; only a harmless one may be repeated without limit.
        with suppress(ray.exceptions.RayError):
            ray.get(actor.ready.options(max_task_retries=-1).remote(), timeout=_RESTART_SECONDS)
        raise ActorLost(f"one of the {self.name} {cause}")


@dataclass(frozen=True)
class Pools:
    simulators: ActorPool
    scorers: Pool
    tools: ActorPool
    actors: tuple[Any, ...] = ()  # all, the reward models' too

    @classmethod
    def start(cls, needed: Collection[str], resources: Resources, placement: Placement) -> "Pools":
        def pool(name: str, make_service: Callable[[], Any], size: int | None) -> ActorPool:
            size = (size or placement.actors) if name in needed else 0
            return ActorPool.start(name, make_service, size, resources.actor_timeout, runtime_env=placement.runtime_env)

        simulators = pool("simulators", Simulators, resources.simulators)
        scorers = pool("scorers", Scorers, resources.scorers)
        tools = replace(pool("tools", ToolHost, resources.tools), name="tool actors")
        return cls(simulators, scorers, tools, simulators.actors + scorers.actors + tools.actors)

    def stop(self) -> None:
        for actor in self.actors:
            ray.kill(actor)

"""Pools of Ray actors that host simulators, scorers and tools."""

import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, count
from typing import Any

import ray

from raytune_ft.config.job import Job
from raytune_ft.core.errors import RunError
from raytune_ft.core.plugins import Parcel
from raytune_ft.core.pools import ActorLost, Pool
from raytune_ft.core.stalls import POLL_SECONDS, TIMEOUT_ADVICE, Stopwatch, no_answer
from raytune_ft.envs.service import Simulators
from raytune_ft.launch.actor_host import Event, PoolActor, Report
from raytune_ft.launch.control_channel import ControlChannel
from raytune_ft.launch.dashboard import title_of, unique_name
from raytune_ft.launch.placement import Placement
from raytune_ft.rewards.service import Scorers
from raytune_ft.tools.service import ToolHost

_ATTEMPTS = 3
_RESTART_SECONDS = 300
_QUICK_CALL_SECONDS = 0.1
# Ray places an actor that asks for nothing at random, whatever its strategy, so each asks for a little memory.
_ACTOR_OPTIONS = {"num_cpus": 0, "memory": 1 << 20, "max_restarts": -1, "scheduling_strategy": "SPREAD"}
_DEATHS = (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError, ray.exceptions.ObjectLostError)
_calls = count()
_waiting = ThreadPoolExecutor(max_workers=256, thread_name_prefix="actor-pool")
_joining = ThreadPoolExecutor(max_workers=64, thread_name_prefix="actor-pool")


@dataclass(frozen=True)
class ActorPool:
    """It can be sent to workers. The actors live until they are stopped, or their driver ends."""

    name: str
    actors: tuple[Any, ...]
    timeout: float  # for an actor to finish some piece of its work, however long the whole call takes
    channel: ControlChannel

    @classmethod
    def start(
        cls,
        name: str,
        make_service: Callable[[], Any],
        size: int,
        timeout: float,
        channel: ControlChannel,
        title: str,
        **options: Any,
    ) -> "ActorPool":
        host = ray.remote(**_ACTOR_OPTIONS | options)(PoolActor)
        roles = [f"{name}-{copy}" for copy in range(size)]
        actors = [host.options(name=unique_name(title, role)).remote(role, make_service, channel) for role in roles]
        return cls(name, tuple(actors), timeout, channel)

    @property
    def size(self) -> int:
        return len(self.actors)

    def role(self, copy: int) -> str:
        return f"{self.name}-{copy}"

    def report(self, copy: int, process: str = "") -> Report:
        """The actor's newest, or the last of an earlier process."""
        newest = self.channel.get(self.role(copy)) or Report()
        return newest if process in ("", newest.process) else self.channel.get(f"ended/{process}") or newest

    def submit_to(self, copy: int, method: str, items: Sequence[Any]) -> Future[list[Any]]:
        return _waiting.submit(self._answer, copy, self._send(copy, method, list(items)))

    def submit(self, method: str, items: Sequence[Any]) -> Future[list[Any]]:
        if not self.actors:
            raise RunError(f"this stage uses {self.name}, but doesn't list them in its `pools`")
        size, places = max(1, -(-len(items) // self.size)), defaultdict(list)
        first = next(_calls)  # so that small calls don't all queue at one actor
        for place, item in enumerate(items):
            lane = getattr(item, "lane", None)
            places[(first + place // size if lane is None else lane) % self.size].append(place)
        calls = [(copy, method, [items[place] for place in own]) for copy, own in places.items()]
        shares = [_waiting.submit(self._collect, *call, self._send(*call)) for call in calls]

        def in_order() -> list[Any]:
            results = dict(zip(chain(*places.values()), chain(*(share.result() for share in shares)), strict=True))
            return [results[place] for place in range(len(items))]

        return _joining.submit(in_order)

    def _send(self, copy: int, method: str, items: list[Any]) -> Any:
        return self.actors[copy].call.remote(method, items, Parcel.unpacked)

    def _collect(self, copy: int, method: str, items: list[Any], pending: Any) -> list[Any]:
        for attempt in range(2, _ATTEMPTS + 1):
            with suppress(ActorLost):
                return self._answer(copy, pending, f"; trying again (attempt {attempt} of {_ATTEMPTS})")
            pending = self._send(copy, method, items)
        try:
            return self._answer(copy, pending)
        except ActorLost as error:
            raise RunError(f"the same work failed {_ATTEMPTS} times: {error}") from None

    def _answer(self, copy: int, pending: Any, what_follows: str = "") -> list[Any]:
        """Raises ActorLost once the actor has been replaced."""
        actor, advice, callee = self.actors[copy], "", self._wait(copy, pending)
        try:
            answer = ray.get(pending, timeout=POLL_SECONDS)
        except ray.exceptions.GetTimeoutError:
            report, advice = self.report(copy), f". {TIMEOUT_ADVICE}"
            stall = no_answer(report.running or "a call", self.timeout, report.line)
            cause = f"{stall}, so actor {self.role(copy)} was replaced"
            self.channel.put(f"causes/{report.process}", cause)  # for other callers, who only see it die
            ray.kill(actor, no_restart=False)
        except _DEATHS as error:
            report = self.report(copy, callee)
            cause = self.channel.get(f"causes/{report.process}") or report.death(self.role(copy), error)
        else:
            if isinstance(answer, Exception):
                raise answer
            return list(answer)
        Event(cause + what_follows, report.process, self.name).post(self.channel)
        # While it restarts, a call fails at once; only a harmless one may be repeated without limit.
        with suppress(ray.exceptions.RayError):
            ray.get(actor.ready.options(max_task_retries=-1).remote(), timeout=_RESTART_SECONDS)
        raise ActorLost(cause + advice)

    def _wait(self, copy: int, pending: Any) -> str:
        """Until the call has ended, or made no progress for too long. Returns the process that took it.

        That is noted early, since Ray may restart an actor before it tells the caller of its death.
        """
        stopwatch, callee, seconds = Stopwatch(), "", _QUICK_CALL_SECONDS
        while not ray.wait([pending], timeout=seconds)[0]:
            report, seconds = self.report(copy), POLL_SECONDS
            callee = callee or report.process
            if stopwatch.seconds_at((report.process, report.progress)) >= self.timeout:
                break
        return callee


@dataclass(frozen=True)
class Pools:
    simulators: ActorPool
    scorers: Pool
    tools: ActorPool
    in_use: tuple[ActorPool, ...]  # those that have actors, the reward models' too
    channel: ControlChannel

    @classmethod
    def for_stages(cls, job: Job, stages: Collection[str], placement: Placement) -> "Pools":
        resources, channel = job.resources, ControlChannel(f"actors/{uuid.uuid4().hex}")

        def pool(name: str, make_service: Callable[[], Any], size: int | None) -> ActorPool:
            served = [stage for stage in stages if name in job.stages[stage].pools]
            size, title = (size or placement.actors) if served else 0, title_of(job.name, served)
            return ActorPool.start(
                name, make_service, size, resources.actor_timeout, channel, title, runtime_env=placement.runtime_env
            )

        simulators = pool("simulators", Simulators, resources.simulators)
        scorers = pool("scorers", Scorers, resources.scorers)
        tools = pool("tools", ToolHost, resources.tools)
        in_use = tuple(each for each in (simulators, scorers, tools) if each.actors)
        return cls(simulators, scorers, tools, in_use, channel)

    def warn(self, message: str) -> None:
        """In the driver's terminal, from any process."""
        Event(message).post(self.channel)

    def metrics(self) -> dict[str, float]:
        """The actors' memory, as the driver last saw it."""
        return (self.in_use and self.channel.get("metrics")) or {}

    def stop(self) -> None:
        for pool in self.in_use:
            for actor in pool.actors:
                ray.kill(actor)
        self.channel.clear()

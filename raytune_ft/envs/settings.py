"""An environment in a job file: which one, as a source of rows, and as an evaluation."""

from typing import Any, ClassVar, Self

from pydantic import Field, PositiveInt, model_validator

from raytune_ft.core.digests import digest_of
from raytune_ft.core.errors import InputError, did_you_mean
from raytune_ft.core.registry import PACKAGE, Registry, entries
from raytune_ft.core.settings import Settings, error_at
from raytune_ft.envs.adapters.gymnasium_env import Gymnasium
from raytune_ft.envs.adapters.openenv_env import OpenEnv
from raytune_ft.envs.interface import EnvOptions
from raytune_ft.envs.options import Choice

ENVIRONMENTS = Registry("environments", {"gymnasium": Gymnasium, "openenv": OpenEnv})
ANSWER_TOKENS = 80


def default_environment() -> str:
    """For rewards that are tried without one: the first that this package's own recipes register."""
    for entry in entries("environments"):
        if not entry.is_third_party:
            return entry.name
    raise InputError(f"no environment is named, and this copy of {PACKAGE} has no entry points; install it again")


def declared(use: str, what: str) -> list[str]:
    """The `tasks` or `drivers` of a registered environment, where its class lists them."""
    names = getattr(ENVIRONMENTS.get(use), what, None)
    return list(names) if isinstance(names, list | tuple) else []


class EnvSpec(Choice):
    registry: ClassVar[Registry] = ENVIRONMENTS

    tasks: list[str] | None = Field(None, min_length=1)  # all of them if left out

    @staticmethod
    def options_class(thing: Any) -> type[EnvOptions] | None:
        options = getattr(thing, "Options", None)
        return options if isinstance(options, type) and issubclass(options, EnvOptions) else None

    @model_validator(mode="after")
    def _tasks_exist(self) -> Self:
        known = declared(self.use, "tasks")
        for task in self.tasks or ():
            if known and task not in known:
                raise error_at("tasks", f"{self.use} has no task '{task}'; {did_you_mean(task, known)}")
        self._traits.check_tasks(self.tasks)
        if self.tasks and len(set(self.tasks)) < len(self.tasks):
            raise error_at("tasks", "a task is listed twice")
        return self

    @property
    def _traits(self) -> EnvOptions:
        return self.checked or EnvOptions()

    @property
    def concurrency(self) -> int:
        return self._traits.episodes_at_once()

    @property
    def name(self) -> str:
        return self._traits.label() or self.use

    @property
    def is_known_to_replay(self) -> bool:
        return self._traits.is_known_to_replay()

    def fingerprint(self) -> str:
        revision = self._traits.revision
        return self._digest() if revision == 1 else self._digest(revision=revision)


class _OnEnv(Settings):
    env: EnvSpec
    driver: str | None = None  # the environment's first if left out

    @model_validator(mode="after")
    def _driver_exists(self) -> Self:
        known = declared(self.env.use, "drivers")
        if self.driver and known and self.driver not in known:
            hint = did_you_mean(self.driver, known)
            raise error_at("driver", f"{self.env.use} has no driver '{self.driver}'; {hint}")
        return self

    def fingerprint(self) -> str:
        return digest_of(self.model_dump(mode="json", exclude_defaults=True) | {"env": self.env.fingerprint()})


class EnvData(_OnEnv):
    episodes: PositiveInt = 60  # in all, spread over the tasks
    per_episode: PositiveInt = 12  # the most rows that one episode gives
    stray: float | None = Field(None, ge=0, le=1)  # the chance, at each step, of a few careless ones


class EnvEval(_OnEnv):
    episodes: PositiveInt = 10  # per task
    max_steps: PositiveInt | None = None
    max_answer_tokens: PositiveInt | None = None  # ANSWER_TOKENS, or what a grpo stage samples if that is more
    max_invalid: PositiveInt | None = 3  # answers in a row without an action
    patience: PositiveInt | None = 25  # steps in a row without progress
